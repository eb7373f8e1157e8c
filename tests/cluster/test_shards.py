"""Tests a cluster whose node has several shards, each of which coordinators reach directly."""

import concurrent.futures
import contextlib
import os
import signal

import pytest

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, QuotaExceeded
from support.clusters import Cluster
from support.nodes import children, wait_until

ARGS = DSecContainerRunArgs("debian", job="sharded")


@pytest.fixture(scope="module")
def shared_cluster(scratch, storage, importer):
    with contextlib.ExitStack() as stack:
        yield Cluster(scratch(), stack, [storage | {"shards": 3}], coordinators=1)


def one_in_each_shard(node, client):
    found = {}
    while len(found) < 3:
        sandbox = client.run_container(ARGS)
        found[node.shard_pid(sandbox)] = sandbox
    return [*found.values()]


def test_commands_do_not_pass_through_the_supervisor(cluster, client):
    [node] = cluster.nodes
    sandboxes = one_in_each_shard(node, client)
    os.kill(node.pid, signal.SIGSTOP)
    try:
        assert [each.run_shell("exit 5").exit_code for each in sandboxes] == [5] * 3
    finally:
        os.kill(node.pid, signal.SIGCONT)
    assert [client.attach(each.id[:9]).id for each in sandboxes] == [x.id for x in sandboxes]
    assert client.run_fncall(DSecFnCallArgs("debian", "print(6 * 7)")).stdout == "42\n"
    assert len(client.list()) == client.stop_job("sharded") >= 3


def test_a_killed_shard_takes_neither_its_node_nor_its_calls_with_it(cluster, client):
    [node] = cluster.nodes
    sandboxes = one_in_each_shard(node, client)
    log = cluster.coordinators[0].log
    downs = log.read_text().count("node is down")
    script = "touch /began; until [ -e /go ]; do sleep 0.02; done; echo ran >>/runs; cat /runs"
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        running = [pool.submit(each.run_shell, script) for each in sandboxes]
        for each in sandboxes:
            wait_until(lambda each=each: each.run_shell("test -e /began").exit_code == 0)
        os.kill(pid := node.shard_pid(sandboxes[0]), signal.SIGKILL)
        wait_until(lambda: pid not in children(node.pid))
        for each in sandboxes:
            each.write_file("/go", b"")
        assert [each.result().stdout for each in running] == ["ran\n"] * 3
    assert log.read_text().count("node is down") == downs


def test_a_quota_counts_the_sandboxes_of_all_shards(project_client):
    limited = project_client("limited", sandboxes=6)
    for _ in range(6):
        limited.run_container(ARGS)
    with pytest.raises(QuotaExceeded):
        limited.run_container(ARGS)
