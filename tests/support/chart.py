"""The Helm chart, and the keys that `docs/kubernetes.md` has its user make for it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from dsec.cluster import bootstrap

CHART = Path(__file__).resolve().parents[2] / "packaging/helm/dsec"
NAMESPACE = "dsec"
COORDINATOR = f"dsec-coordinator.{NAMESPACE}.svc"


def program(name):
    """Return the path of a program that `tools/dev` gets from conda-forge, or skip the test."""
    beside_python = str(Path(sys.executable).parent)
    found = shutil.which(name, path=beside_python) or shutil.which(name)
    if not found:
        assert not os.environ.get("CI"), f"CI needs {name}"
        pytest.skip(f"{name} is not installed")
    return found


def helm(*words, values, env=None):
    """Run Helm on the chart with those values, and return the finished process."""
    command = [program("helm"), *words, "dsec", CHART, f"--namespace={NAMESPACE}", "--values=-"]
    return subprocess.run(
        command, input=json.dumps(values), env=env, capture_output=True, text=True
    )


def render(values):
    """Return the chart's objects, by kind and name."""
    done = helm("template", values=values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def etcd_hosts(count):
    return [f"dsec-etcd-{number}.dsec-etcd.{NAMESPACE}.svc" for number in range(count)]


def make_secrets(cluster_dir, etcd_members):
    """Make a cluster. Return the files of each Secret by its name, and a client's variables."""
    directories, variables = bootstrap.create_cluster(
        cluster_dir, [COORDINATOR], [], etcd_hosts(etcd_members), aliases=["localhost"]
    )
    secrets = {
        directory.name.partition(".")[0]: {
            file.name: file.read_text() for file in directory.iterdir()
        }
        for directory in directories
    }
    join_secret, _ = bootstrap.make_join_secret(cluster_dir, days=1)
    secrets["dsec-join-secret"] = {"join-secret": join_secret.as_text()}
    return secrets, variables
