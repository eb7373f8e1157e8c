"""Clusters on an etcd that someone else has set up, and that others use too."""

import base64
import contextlib
import json
import os
import subprocess

import httpx
import pytest

from dsec.cluster import bootstrap
from dsec.tools.harness import local_cluster
from libdsec import DSecError, Unauthorized, tls
from support.certificates import self_signed
from support.clusters import Service
from support.nodes import BIN, wait_until


def dsecctl(*words, code=0):
    done = subprocess.run([BIN / "dsecctl", "cluster", *words], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


class ForeignEtcd:
    """An etcd on loopback whose certificates DSec has not made."""

    def __init__(self, directory, stack):
        [self.address] = local_cluster.free_addresses(1)
        self.ca, server_key = self_signed(directory, "etcd")
        self.cert, self.key = self_signed(directory, "client")
        with open(authorities := directory / "trusted.pem", "wb") as file:
            subprocess.run(["cat", self.ca, self.cert], stdout=file, check=True)
        url = f"https://{self.address}"
        host, _, port = self.address.partition(":")
        command = ["etcd", f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command += [f"--listen-peer-urls=http://{host}:{int(port) + 1}", "--client-cert-auth"]
        command += [f"--cert-file={self.ca}", f"--key-file={server_key}"]
        command += [f"--trusted-ca-file={authorities}"]
        stack.callback(Service(command, directory, directory / "etcd.log").kill)
        context = tls.context(self.ca)
        context.load_cert_chain(self.cert, self.key)
        client = httpx.Client(base_url=f"{url}/v3/kv/", verify=context, trust_env=False)
        self._http = stack.enter_context(client)
        wait_until(self._answers)

    def _answers(self):
        with contextlib.suppress(httpx.HTTPError):
            return self.ask("range", key="AA==")
        return False

    def ask(self, route, **body):
        return self._http.post(route, json=body).raise_for_status().json()

    def put(self, key, value):
        """Store a value, and return the revision of that change."""
        key, value = (base64.b64encode(each.encode()).decode() for each in (key, value))
        return self.ask("put", key=key, value=value)["header"]["revision"]

    def all_keys(self):
        pairs = self.ask("range", key="AA==", range_end="AA==")["kvs"]
        return [base64.b64decode(each["key"]).decode() for each in pairs]

    def options(self):
        files = [f"--etcd-ca={self.ca}", f"--etcd-cert={self.cert}", f"--etcd-key={self.key}"]
        return [f"--etcd={self.address}", *files]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def etcd(own_loopback, tmp_path, stack):
    return ForeignEtcd(tmp_path, stack)


def start_cluster(etcd, stack, directory, prefix):
    """Make a cluster with no nodes, start its coordinator, and return a client's variables."""
    [address] = local_cluster.free_addresses(1)
    options = [f"--coordinator={address}", "--alias=localhost", f"--etcd-prefix={prefix}"]
    [own] = dsecctl("init", *options, *etcd.options(), directory).stdout.split()
    assert "etcd.yaml" not in os.listdir(own)
    command = [BIN / "dsecctl", "cluster", "serve", "--workers=1", own]
    coordinator = Service(command, own, directory / "log")
    stack.callback(coordinator.kill)
    wait_until(lambda: '"ready"' in coordinator.log.read_text() or coordinator.process.poll())
    return dict(line.split("=", 1) for line in (directory / "client.env").read_text().splitlines())


def projects(variables):
    with contextlib.suppress(DSecError), local_cluster.client_of(variables) as client:
        return [each.name for each in client.list_projects()]
    return None


def test_two_clusters_share_an_etcd_with_another_program(etcd, stack, tmp_path):
    etcd.put("/dsec-a", "not JSON")
    etcd.put("/registry/pods/one", "not JSON")
    a = start_cluster(etcd, stack, tmp_path / "a", "/dsec-a/")
    b = start_cluster(etcd, stack, tmp_path / "b", "/teams/b/")
    with local_cluster.client_of(a) as client:
        client.create_project("first")
        # The other program discards the history, as Kubernetes does every few minutes.
        etcd.ask("compaction", revision=etcd.put("/registry/pods/two", "not JSON"))
        client.create_project("second")
    assert (projects(a), projects(b)) == (["default", "first", "second"], ["default"])
    with pytest.raises(Unauthorized):
        local_cluster.client_of(b | {"DSEC_TOKEN": a["DSEC_TOKEN"]}).open()
    others = [key for key in etcd.all_keys() if not key.startswith(("/dsec-a/", "/teams/b/"))]
    assert others == ["/dsec-a", "/registry/pods/one", "/registry/pods/two"]

    via = "--via=localhost:" + a["DSEC_ADDRESS"].rpartition(":")[2]
    token = dsecctl("token", via, tmp_path / "a").stdout.strip()
    assert projects(a | {"DSEC_TOKEN": token}) == projects(a)
    assert "etcd's operator" in dsecctl("revoke", "127.0.0.1", tmp_path / "a").stderr
    assert projects(b) == ["default"]

    # The first release would ignore the prefix, so it has to refuse these files.
    for file in (tmp_path / "a/cluster.json", *tmp_path.glob("a/hosts/*/coordinator.json")):
        assert json.loads(file.read_text())["format"] == 2

    start_cluster(etcd, stack, tmp_path / "c", "/registry/")
    assert "'/registry/pods/one' is not DSec's" in (tmp_path / "c/log").read_text()


def test_bad_settings_for_etcd_are_refused_before_anything_is_written(tmp_path):
    cert, key = self_signed(tmp_path, "client")
    _, other_key = self_signed(tmp_path, "other")
    directory = tmp_path / "cluster"
    alone = dsecctl("init", "--coordinator=a", "--etcd-prefix=/a/", directory, code=125)
    assert "needs --etcd, --etcd-ca" in alone.stderr
    for settings, cause in [
        ((cert, cert, key, "/dsec"), "must be like /dsec/"),
        ((cert, cert, key, "/"), "must be like /dsec/"),
        ((cert, cert, other_key, "/dsec/"), "not a certificate and its unencrypted key"),
        ((key, cert, key, "/dsec/"), "cannot load the certificates"),
    ]:
        existing = bootstrap.ExistingEtcd(*settings)
        with pytest.raises(DSecError, match=cause):
            bootstrap.create_cluster(directory, ["a"], [], ["b"], existing_etcd=existing)
    assert not directory.exists()
