"""Revoking tokens and hosts, in a cluster that the first release set up."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.cluster import authority, certificates, identity
from dsec.tools.harness.local_cluster import etcd_command
from libdsec import DSecContainerRunArgs, DSecError, InvalidArgument, Unauthorized, tls, wire
from libdsec.revocations import Revocation
from support.clusters import HUB, Cluster
from support.nodes import BIN, wait_until

pytestmark = pytest.mark.timeout(240)
SAVED = json.loads((Path(__file__).parent / "assets/first_release.json").read_text())
HELLO = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]})


@pytest.fixture
def cluster(scratch, storage, importer):
    settings = [storage | {"labels": {"rack": name}} for name in "ab"]
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, settings, saved=SAVED)
        stack.enter_context(cluster.entered())
        yield cluster


def dsecctl(*words, code=0, **variables):
    env = os.environ | variables
    done = subprocess.run([BIN / "dsecctl", *words], env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout.strip()


def is_valid(cluster, token, through=0):
    with contextlib.suppress(Unauthorized), cluster.client(token, through) as client:
        return bool(client.node_info())
    return False


def await_refusal(cluster, token):
    wait_until(lambda: not is_valid(cluster, token, 0) and not is_valid(cluster, token, 1))


def say_hello(cluster, host_and_port, key_file):
    """Exchange HELLOs with that certificate. Return the connection, or None if it is refused."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        connected, cipher = tls.dial(
            host_and_port, tls.context(cluster.authority / "ca.pem", key_file)
        )
        on_failure.enter_context(connected).settimeout(60)
        connected.sendall(cipher.seal([HELLO]))
        if cipher.open(connected.recv(4096)):
            on_failure.pop_all()
            return connected
    return None


def install(cluster, directory):
    """Install a host's new directory, as docs/cluster.md says to."""
    to = cluster.installed / Path(directory).name
    dsecctl("cluster", "join", "--to", to, "--config", to / "unused.toml", directory)


@pytest.mark.slow
def test_the_first_token_is_replaced_and_the_last_admin_token_is_recovered(cluster):
    first = cluster.variables["DSEC_TOKEN"]
    team = SAVED["team_token"]
    replace = ("cluster", "token", "--replace")
    assert "no token" in dsecctl(*replace, "0" * 16, cluster.authority, code=125)
    assert "at most" in dsecctl("cluster", "token", "--ttl=1e9", cluster.authority, code=125)
    second = dsecctl(*replace, identity.id_of(first), cluster.authority)
    await_refusal(cluster, first)
    with cluster.client(second) as admin:
        listed = {each.id: each for each in admin.list_tokens()}
        assert listed.keys() == {identity.id_of(second), identity.id_of(team)}
        assert listed[identity.id_of(second)].expires_at < time.time() + 30 * 86400
        made_by_a_thief = admin.issue_token("default", permissions=["admin"]).secret

    variables = cluster.variables | {"DSEC_TOKEN": second}
    dsecctl("project", "revoke", identity.id_of(second), **variables)
    await_refusal(cluster, second)
    await_refusal(cluster, made_by_a_thief)
    cluster.coordinators[0].kill()
    cluster.coordinators[0].start()  # Its directory still has the record of the first token.
    cluster.variables["DSEC_TOKEN"] = dsecctl("cluster", "token", cluster.authority)
    cluster.await_nodes()
    assert not is_valid(cluster, first)
    with cluster.client(team) as user, user.run_container(DSecContainerRunArgs("debian")) as own:
        assert own.run_shell("echo on").stdout == "on\n"
        assert user.list_projects()[0].quotas == {"sandboxes": 50}


def test_the_first_token_is_revoked_with_all_that_it_made(cluster):
    first = cluster.variables["DSEC_TOKEN"]
    with ThreadPoolExecutor() as pool, cluster.client(SAVED["team_token"]) as user:
        sandbox = user.run_container(DSecContainerRunArgs("debian"))
        running = pool.submit(sandbox.exec, ["sleep", "900"])
        wait_until(lambda: sandbox.stats().processes)
        dsecctl("project", "revoke", identity.id_of(first), **cluster.variables)
        with pytest.raises(Unauthorized, match="revoked"):
            running.result()
    await_refusal(cluster, first)


def test_a_revoked_node_is_cut_off_until_it_has_its_new_keys(cluster, client, create, tmp_path):
    node = cluster.nodes[1]
    host = "10.77.0.11"
    sandbox = create(node_labels={"rack": "b"})
    stolen = shutil.copy(cluster.installed / host / "node.pem", tmp_path)
    with say_hello(cluster, ("10.77.0.2", 7440), stolen) as open_connection:
        [directory] = dsecctl("cluster", "revoke", host, cluster.authority).split()
        assert open_connection.recv(1) == b""
    for number, address in enumerate((HUB, "10.77.0.2")):
        wait_until(lambda number=number: cluster.states(number)[node.id] == "down")
        assert not say_hello(cluster, (address, 7440), stolen)
    assert {cluster.node_of(create()) for _ in range(4)} == {cluster.nodes[0]}

    install(cluster, directory)
    node.restart()
    cluster.await_nodes()
    assert sandbox.run_shell("echo on").stdout == "on\n"
    assert not say_hello(cluster, (HUB, 7440), stolen)

    other_key = certificates.key_of(cluster.authority / "etcd-ca.pem")
    with pytest.raises(InvalidArgument, match="not signed"):
        authority.publish(cluster.authority, Revocation.signed(other_key, host, 1 << 60))
    assert set(cluster.states().values()) == {"up"}


@pytest.mark.slow
def test_a_revoked_coordinator_loses_the_nodes_and_etcd(cluster, client, create, tmp_path):
    host = "10.77.0.2"
    node_address = ("10.77.0.10", 7441)
    stolen = shutil.copytree(cluster.installed / host, tmp_path / "stolen")

    def opens_etcd(key_file):
        command = ["curl", "-fsk", "--noproxy", "*", "--cert", key_file, "-o", os.devnull]
        return not subprocess.run([*command, f"https://{HUB}:2379/version"]).returncode

    sandbox = create()
    with (
        ThreadPoolExecutor() as pool,
        cluster.client() as user,
        say_hello(cluster, node_address, stolen / "coordinator.pem") as open_connection,
    ):
        user._async._transport.close()
        # It starts with the revoked one.
        user._async._transport.endpoint._places.sort(reverse=True)
        script = "echo >>/n; until [ -e /go ]; do sleep .1; done; wc -l </n"
        running = pool.submit(user.attach(sandbox.id).run_shell, script)
        wait_until(lambda: sandbox.exec(["test", "-e", "/n"]).exit_code == 0)
        directories = dsecctl("cluster", "revoke", host, cluster.authority).split()
        sandbox.write_file("/go", "")
        assert open_connection.recv(1) == b""
        assert running.result().stdout == "1\n"
    with pytest.raises(DSecError), cluster.client(through=1, reconnect_timeout=0) as refused:
        refused.node_info()

    assert opens_etcd(stolen / "etcd-client.pem")
    for service in (cluster.etcd, *cluster.coordinators):
        service.kill()
    cluster.nodes[0].restart()  # It has to remember, since no coordinator can tell it.
    assert not say_hello(cluster, node_address, stolen / "coordinator.pem")
    assert [Path(each).name for each in directories] == [HUB, host]
    for directory in directories:
        install(cluster, directory)
    etcd_command(cluster.installed / HUB, cluster.installed.parent / "etcd")
    for service in (cluster.etcd, *cluster.coordinators):
        service.start()
    cluster.await_nodes()
    wait_until(lambda: opens_etcd(cluster.installed / host / "etcd-client.pem"))
    assert not opens_etcd(stolen / "etcd-client.pem")
    with cluster.client(through=1) as admin:
        assert admin.create_project("later").name == "later"
        assert admin.attach(sandbox.id).read_file("/n") == b"\n"
