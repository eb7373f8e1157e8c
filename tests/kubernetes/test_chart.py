"""Helm installs the chart in a real kube-apiserver, which runs in a network namespace of its own.

There is no kubelet and no controller, so nothing is started. `test_pods.py` runs the pods.
"""

import contextlib
import json
import secrets
import ssl
import subprocess

import httpx
import pytest

from dsec.dsecd.config import node_config
from dsec.isolation.network import namespaces
from support import chart
from support.certificates import self_signed
from support.clusters import Service
from support.nodes import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
VALUES = {"image": "dsec:test", "node": {"store": "s3://bucket/dsec"}}
_URL = "https://127.0.0.1:6443"
_APPS = f"/apis/apps/v1/namespaces/{chart.NAMESPACE}"


class ApiServer:
    """A kube-apiserver and its etcd, on the loopback of the caller's network namespace."""

    def __init__(self, directory, stack):
        cert, key = self_signed(directory)
        token = secrets.token_hex(16)
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        command = [chart.program("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379"]
        command += ["--bind-address=127.0.0.1", "--advertise-address=10.79.0.1"]
        command += [f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"]
        command += ["--token-auth-file=tokens.csv", "--service-cluster-ip-range=10.79.1.0/24"]
        command += [f"--service-account-key-file={cert}", f"--service-account-issuer={_URL}"]
        command += [f"--service-account-signing-key-file={key}", "--allow-privileged"]
        # No controller is there to make each namespace's service account.
        command += ["--disable-admission-plugins=ServiceAccount"]
        stack.callback(Service(["etcd"], directory, directory / "etcd.log").kill)
        self._service = Service(command, directory, directory / "apiserver.log")
        stack.callback(self._service.kill)
        client = httpx.Client(
            base_url=_URL,
            verify=ssl.create_default_context(cafile=cert),
            headers={"Authorization": f"Bearer {token}"},
            trust_env=False,
            timeout=60,
        )
        self.http = stack.enter_context(client)
        config = {
            "clusters": [{"name": "a", "cluster": {"server": _URL, "certificate-authority": cert}}],
            "users": [{"name": "a", "user": {"token": token}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        self._env = {"KUBECONFIG": str(directory / "kubeconfig"), "HOME": str(directory)}
        wait_until(self._is_ready, 120)

    def _is_ready(self):
        assert self._service.process.poll() is None, self._service.log.read_text()
        with contextlib.suppress(httpx.HTTPError):
            return self.http.get("/readyz").is_success
        return False

    def helm(self, *words, values):
        return chart.helm(*words, values=values, env=self._env)

    def post(self, path, body, **parameters):
        return self.http.post(path, json=body, params={"fieldValidation": "Strict", **parameters})

    def add_namespace(self, name, security_level):
        labels = {"pod-security.kubernetes.io/enforce": security_level}
        body = {"metadata": {"name": name, "labels": labels}}
        self.post("/api/v1/namespaces", body).raise_for_status()

    def workloads(self):
        """Return the workloads in the chart's namespace, by name."""
        kinds = ("daemonsets", "deployments", "statefulsets")
        lists = (self.http.get(f"{_APPS}/{kind}").json()["items"] for kind in kinds)
        return {each["metadata"]["name"]: each for items in lists for each in items}

    def try_pod(self, workload, namespace):
        """Submit the pod that a workload's controller would, without storing it."""
        template = workload["spec"]["template"]
        claims = [
            {"name": each["metadata"]["name"], "persistentVolumeClaim": {"claimName": "claim"}}
            for each in workload["spec"].get("volumeClaimTemplates", ())
        ]
        pod = {
            "metadata": template["metadata"] | {"name": "pod"},
            "spec": template["spec"] | {"volumes": template["spec"]["volumes"] + claims},
        }
        return self.post(f"/api/v1/namespaces/{namespace}/pods", pod, dryRun="All")


@pytest.fixture
def server(tmp_path):
    with namespaces.inside(None), contextlib.ExitStack() as stack:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        yield ApiServer(tmp_path, stack)


def test_the_chart_is_installed_and_upgraded(server, tmp_path):
    server.add_namespace(chart.NAMESPACE, "privileged")
    server.add_namespace("restricted", "restricted")
    for name, files in chart.make_secrets(tmp_path / "cluster", etcd_members=3)[0].items():
        secret = {"metadata": {"name": name}, "stringData": files}
        server.post(f"/api/v1/namespaces/{chart.NAMESPACE}/secrets", secret).raise_for_status()
    done = server.helm("install", values=VALUES)
    assert (done.returncode, done.stderr) == (0, "")

    workloads = server.workloads()
    assert sorted(workloads) == ["dsec-coordinator", "dsec-etcd", "dsec-node", "dsec-sandboxes"]
    for name, workload in workloads.items():
        answer = server.try_pod(workload, chart.NAMESPACE)
        assert answer.is_success, answer.text
        answer = server.try_pod(workload, "restricted")
        assert answer.is_success == (name in ("dsec-coordinator", "dsec-etcd")), answer.text

    node = VALUES["node"] | {
        "config": "max_sandboxes = 100\n[labels]\nrack = 'a'",
        "env": [{"name": "AWS_REGION", "value": "here"}],
        "envFrom": [{"secretRef": {"name": "store"}}],
        "volumes": [{"name": "store", "persistentVolumeClaim": {"claimName": "store"}}],
        "volumeMounts": [{"name": "store", "mountPath": "/store"}],
    }
    done = server.helm("upgrade", values=VALUES | {"node": node, "etcd": {"members": 0}})
    assert (done.returncode, done.stderr) == (0, "")
    workloads = server.workloads()
    generations = {name: each["metadata"]["generation"] for name, each in workloads.items()}
    assert generations == {"dsec-coordinator": 1, "dsec-node": 2, "dsec-sandboxes": 1}
    assert workloads["dsec-sandboxes"]["spec"]["updateStrategy"]["type"] == "OnDelete"
    assert server.try_pod(workloads["dsec-node"], chart.NAMESPACE).is_success
    settings = server.http.get(f"/api/v1/namespaces/{chart.NAMESPACE}/configmaps/dsec-node").json()
    config = node_config.parse(settings["data"]["dsecd.toml"].encode())
    assert (config.store, config.labels) == ("s3://bucket/dsec", {"rack": "a"})

    # The server does check the fields: it refuses one that it does not know.
    done = server.helm("upgrade", values=VALUES | {"sandboxes": {"resources": {"limit": 1}}})
    assert done.returncode != 0 and "resources.limit" in done.stderr, done.stderr


@pytest.mark.parametrize(("name", "cause"), [("image", "set image"), ("node", "set node.store")])
def test_a_missing_value_is_named(name, cause):
    done = chart.helm("template", values={key: VALUES[key] for key in VALUES.keys() - {name}})
    assert done.returncode != 0 and cause in done.stderr
