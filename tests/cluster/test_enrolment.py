"""Nodes that enrol themselves with a join secret, and that an autoscaler removes again."""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dsec.cluster import bootstrap, certificates, single_request
from dsec.cluster.join_secret import JoinSecret
from libdsec import (
    DSecContainerRunArgs,
    InvalidArgument,
    SandboxLost,
    Unauthorized,
    sockets,
    tls,
)
from support.clusters import HUB, Cluster
from support.nodes import BIN, Node, wait_until

pytestmark = pytest.mark.timeout(240)
COORDINATOR = f"{HUB}:7440"
_HOSTS = (f"10.77.0.{number}" for number in itertools.count(100))


def dsecctl(*words, code=0, on=()):
    """Run a subcommand of `cluster`, and return the finished process."""
    done = subprocess.run([*on, BIN / "dsecctl", "cluster", *words], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def new_secret(cluster, file):
    file.write_text(bootstrap.make_join_secret(cluster.authority, days=1)[0].as_text())
    return file


class Host:
    """A machine that an autoscaler has started, which knows nothing but a join secret."""

    def __init__(self, cluster, stack, directory, storage):
        self.address = next(_HOSTS)
        self.keys = directory / "keys"
        self.prefix = cluster.add_host(stack, self.address)
        self._stack = stack
        self._directory = directory
        self._storage = storage

    def enroll(self, secret, *options, code=0):
        places = ["--to", self.keys, "--config", self._directory / "enrolled.toml"]
        return dsecctl("enroll", *places, *options, secret, code=code, on=self.prefix)

    def start_node(self, name="node", **settings):
        node = Node(
            self._directory / name,
            command=[*self.prefix, BIN / "dsecd"],
            cluster=self.keys,
            labels={"host": self.address},
            **self._storage | settings,
        )
        return self._stack.enter_context(contextlib.closing(node))


@pytest.fixture(scope="module")
def shared_cluster(scratch, storage, importer):
    """Return a cluster with one node that has a directory from the operator."""
    with contextlib.ExitStack() as stack:
        yield Cluster(scratch(), stack, [storage], 1, serve_options=["--forget-after=1"])


@pytest.fixture
def new_host(cluster, scratch, storage):
    with contextlib.ExitStack() as stack:
        yield lambda: Host(cluster, stack, scratch(), storage)


@pytest.fixture
def client(cluster):
    """Return an admin's client. The tests' sandboxes end with the nodes that the tests start."""
    with cluster.client() as client:
        yield client


@pytest.fixture
def secret(cluster, tmp_path):
    return new_secret(cluster, tmp_path / "secret")


def await_state(cluster, node, state):
    """Wait until the node has that state. With None, wait until it is no longer listed."""
    wait_until(lambda: (states := cluster.states()) and states.get(node.id) == state)


def ask(cluster, key_file, operation, arguments):
    context = tls.context(cluster.authority / "ca.pem", key_file)
    with single_request.connect(COORDINATOR, context) as connection:
        return connection.ask(operation, arguments)


@pytest.mark.slow
def test_a_host_enrols_and_is_revoked_alone_or_with_its_secret(cluster, create, new_host, tmp_path):
    first = tmp_path / "first"
    first.write_text(dsecctl("secret", cluster.authority).stdout)
    host = new_host()
    assert f"Enrolled as {host.address}:7441" in host.enroll(first).stdout
    assert sorted(os.listdir(host.keys)) == ["ca.pem", "node.json", "node.pem", "revocations.json"]
    assert (host.keys / "node.pem").stat().st_mode & 0o777 == 0o600
    assert (host.keys.parent / "enrolled.toml").read_text() == f'cluster = "{host.keys}"\n'
    node = host.start_node(shards=2)
    await_state(cluster, node, "up")
    sandbox = create(node_labels={"host": host.address})
    assert (sandbox.info().node, sandbox.run_shell("echo hi").stdout) == (node.id, "hi\n")

    assert "--enrolled" in dsecctl("revoke", host.address, cluster.authority, code=125).stderr
    refusal = dsecctl("revoke", "--enrolled", node.id, cluster.authority, code=125).stderr
    assert "none was cut off" in refusal
    dsecctl("revoke", "--enrolled", f"{host.address}:7441", cluster.authority)
    await_state(cluster, node, "down")
    assert "only a newer join secret" in host.enroll(first, code=125).stderr

    second = new_secret(cluster, tmp_path / "second")
    host.enroll(second)
    node.restart()
    await_state(cluster, node, "up")
    dsecctl("revoke", JoinSecret.load(first).name, cluster.authority)
    assert "has been revoked" in host.enroll(first, "--advertise=other", code=125).stderr
    assert sandbox.run_shell("echo on").stdout == "on\n"
    sandbox.stop()

    dsecctl("revoke", JoinSecret.load(second).name, cluster.authority)
    await_state(cluster, node, "down")
    assert cluster.states()[cluster.nodes[0].id] == "up"


def test_only_a_nodes_rights_come_from_a_secret_or_the_authority_for_nodes(
    cluster, secret, tmp_path
):
    key_file = tmp_path / "key.pem"
    token = {"hash": "0" * 64}
    announcement = {"node": cluster.nodes[0].id, "address": "10.77.0.10:1"}
    key_file.write_text(JoinSecret.load(secret).certificate_and_key)
    for operation, arguments in (("issue_admin_token", token), ("announce", announcement)):
        with pytest.raises(Unauthorized, match="only for enrolling"):
            ask(cluster, key_file, operation, arguments)
    with pytest.raises(InvalidArgument, match="public_key must be"):
        ask(cluster, key_file, "enroll", {"host": "a", "public_key": "none"})
    with pytest.raises(InvalidArgument, match="not a host's name"):
        ask(cluster, key_file, "enroll", {"host": "a,OU=operator", "public_key": "none"})

    def certify(role, name):
        pair = certificates.certify(cluster.installed / HUB / "node-ca.pem", role, name)
        key_file.write_bytes(b"".join(pair))
        return key_file

    for role in (tls.OPERATOR, tls.JOIN_SECRET):
        with pytest.raises(Unauthorized, match="needs a token"):
            ask(cluster, certify(role, "a"), "issue_admin_token", token)
    with pytest.raises(Unauthorized, match="has the id"):
        ask(cluster, certify(tls.NODE, "10.77.0.10"), "announce", announcement)

    context = tls.context(cluster.authority / "ca.pem", certify(tls.COORDINATOR, HUB))
    connected, cipher = tls.dial(("10.77.0.10", 7441), context)
    with connected, pytest.raises(OSError, match="UNKNOWN_CA"):
        cipher.open(connected.recv(4096))


@pytest.mark.slow
def test_a_node_that_vanishes_is_forgotten_and_may_return(cluster, client, new_host, secret):
    host = new_host()
    host.enroll(secret)
    old = host.start_node("old")
    await_state(cluster, old, "up")
    args = DSecContainerRunArgs("debian", key="episode", node_labels={"host": host.address})
    lost = client.run_container(args)
    old.stop()

    # Another machine gets the address.
    host.enroll(secret)
    node = host.start_node("new")
    await_state(cluster, old, None)
    with pytest.raises(SandboxLost, match="left the cluster"):
        lost.info()
    sandbox = client.run_container(args)
    assert sandbox.info().node == node.id

    # That one dies. The node that the operator added is never forgotten by itself.
    client.reserve_node(node.id, "default")
    permanent = cluster.nodes[0]
    permanent.stop()
    node.stop(9)
    for each in (permanent, node):
        await_state(cluster, each, "down")
        cluster.end_lease(each)
    await_state(cluster, node, None)
    assert cluster.states()[permanent.id] == "down"
    permanent.start()

    # Knowing its id is not enough to take its place.
    claim = {"node": node.id, "address": f"{host.address}:7441", "proof": "0" * 64}
    with pytest.raises(Unauthorized, match="has the id"):
        ask(cluster, host.keys / "node.pem", "announce", claim)

    host.enroll(secret, f"--advertise={host.address}:7500")
    node.start()
    await_state(cluster, node, "up")
    assert {each.id: each.reserved_for for each in client.list_nodes()}[node.id] == "default"
    assert sandbox.run_shell("echo back").stdout == "back\n"


def test_a_node_that_the_operator_has_added_can_enrol(cluster, new_host, secret):
    host = new_host()
    [directory] = bootstrap.add_hosts(cluster.authority, [], [host.address])
    shutil.copytree(directory, host.keys)
    node = host.start_node()
    await_state(cluster, node, "up")
    node.stop()
    await_state(cluster, node, "down")
    host.enroll(secret)
    node.start()
    await_state(cluster, node, "up")


@pytest.mark.slow
def test_a_node_changes_its_address_and_leaves_by_a_drain(cluster, new_host, secret):
    first, second = new_host(), new_host()
    first.enroll(secret)
    second.enroll(secret)
    before = first.start_node()
    await_state(cluster, before, "up")
    before.stop()
    node = second.start_node(state_dir=before.state)
    wait_until(lambda: "has the id" in node.log.read_text())
    cluster.end_lease(before)
    await_state(cluster, node, "up")

    node.client.drain()
    await_state(cluster, node, "draining")
    node.stop()
    wait_until(lambda: "it was drained" in cluster.coordinators[0].log.read_text())
    assert node.id not in cluster.states()


@pytest.mark.slow
def test_a_cluster_of_the_first_release_gets_an_authority_for_nodes(scratch, storage, importer):
    saved = json.loads((Path(__file__).parent / "assets/first_release.json").read_text())
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage, storage], saved=saved)
        stack.enter_context(cluster.entered())

        def reinstall_coordinator():
            coordinator = cluster.coordinators[0]
            coordinator.kill()
            for name in ("node-ca.pem", "node-ca.key", "coordinator.pem"):
                shutil.copy(cluster.authority / "hosts" / HUB / name, cluster.installed / HUB)
            coordinator.start()
            cluster.await_nodes()

        printed = dsecctl("secret", cluster.authority)
        assert f"First install {cluster.authority}/hosts/{HUB} " in printed.stderr
        (secret := scratch() / "secret").write_text(printed.stdout)
        host = Host(cluster, stack, scratch(), storage)
        assert "cannot enroll nodes" in host.enroll(secret, "--timeout=0", code=125).stderr
        reinstall_coordinator()
        host.enroll(secret)
        await_state(cluster, host.start_node(), "up")


def test_revoking_a_coordinator_replaces_the_authority_for_nodes(tmp_path):
    bootstrap.create_cluster(tmp_path, ["a", "b"], [], ["c"])
    keys = [tmp_path / "hosts/b/node-ca.key", tmp_path / "hosts/a/node-ca.key"]
    stolen = keys[0].read_text()
    bootstrap.revoke_host(tmp_path, "c")
    assert [each.read_text() for each in keys] == [stolen, stolen]
    bootstrap.revoke_host(tmp_path, "a")
    assert keys[0].read_text() == keys[1].read_text() != stolen


def test_a_secret_that_cannot_work_says_why(cluster, secret, tmp_path):
    def refusal(text):
        (file := tmp_path / "bad").write_text(text)
        places = ["--to", tmp_path / "keys", "--config", tmp_path / "config"]
        return dsecctl("enroll", "--timeout=0", *places, file, code=125).stderr

    good = JoinSecret.load(secret)
    assert "is not what `dsecctl cluster secret` prints" in refusal(good.as_text()[:100])
    assert "newer release" in refusal(json.dumps({"format": 2}))
    elsewhere = dataclasses.replace(good, coordinators=[sockets.address_of((HUB, 1))])
    assert "Connection refused" in refusal(elsewhere.as_text())
    pair = certificates.certify(cluster.authority / "ca.pem", tls.JOIN_SECRET, good.name, days=0)
    expired = dataclasses.replace(good, certificate_and_key=b"".join(pair).decode())
    assert "expired on" in refusal(expired.as_text())
    assert sorted(os.listdir(tmp_path)) == ["bad", "secret"]
