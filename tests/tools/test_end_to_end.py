"""The demo, and installs outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.nodes import BIN, write_config

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


def run(*command, config=None, **options):
    env = os.environ | ({"DSEC_CONFIG": str(config)} if config else {}) | options.pop("env", {})
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo_reports_exactly_the_broken_sandboxes(scratch):
    output = run(sys.executable, "-Pm", "dsec.tools.demo", config=write_config(scratch()))
    given = json.loads(re.search(r"Given a bug: (.*)", output)[1])
    failed = re.findall(r"sandbox +(\d+): exit code 1, FAILED", output)
    assert [*map(int, failed)] == given and len(given) == 8
    assert "Started 100 sandboxes" in output and "92 passed, 8 failed" in output


@pytest.fixture(scope="module")
def repository(scratch):
    """The working tree as it is now, committed to a repository of its own."""
    copy = scratch() / "dsec"
    shutil.copytree(
        CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "build", ".*_cache")
    )
    run("git", "init", "--quiet", cwd=copy)
    run("git", "add", "--all", cwd=copy)
    run(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qmx", cwd=copy
    )
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_an_install_outside_the_checkout(source, repository, scratch, node, embedded_config):
    directory = scratch()
    run(sys.executable, "-m", "venv", directory / "venv")
    pip, requirement = directory / "venv/bin/pip", f"git+file://{repository}"
    plain = {"PATH": os.environ["PATH"].replace(f"{BIN}:", "")}
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", directory, repository, env=plain)
        [requirement] = directory.glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            names = wheel.namelist()
        assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
            "dsec",
            "libdsec",
        }
        assert not [name for name in names if name.endswith((".pyc", ".c", ".h"))]
    run(pip, "install", requirement, env=plain)

    # The daemon too is the installed one: an embedded client starts it, and dsecctl uses it.
    script = """if True:
        import subprocess, sys
        from libdsec.sync import DSecClient
        with DSecClient.embedded() as client:
            dsecctl = [sys.argv[1], "--address", client.address]
            subprocess.run([*dsecctl, "run", "debian", "--", "echo", "hi"])
    """
    programs = directory / "venv/bin"
    assert (
        run(
            programs / "python",
            "-c",
            script,
            programs / "dsecctl",
            config=embedded_config,
            cwd=directory,
        )
        == "hi\n"
    )
