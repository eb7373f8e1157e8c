"""One client, three nodes: placement, and the calls that span them."""

import asyncio
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import libdsec
from libdsec import (
    AlreadyExists,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecRolloutArgs,
    NoCapacity,
    NotFound,
    Unsupported,
)
from libdsec._blocking_transport import run as run_blocking
from support import images
from support.capacity import create_briefly
from support.nodes import wait_until


def test_a_job_is_spread_and_is_one_job(cluster, client):
    client.list_nodes()  # Until the nodes report, the sandboxes of earlier tests count as load.
    made = client.create_many([DSecContainerRunArgs("debian", job="wide")] * 30)
    counts = Counter(each.node for each in client.list(job="wide"))
    assert counts.keys() == {node.id for node in cluster.nodes}
    assert max(counts.values()) <= 12
    assert client.attach(made[0].id[:10]).id == made[0].id
    assert client.pause_job("wide").sandboxes == client.node_load().paused == 30
    assert (client.resume_job("wide"), client.stop_job("wide")) == (30, 30)
    assert client.trajectory(made[7].id)[0].operation == "create"
    for unknown in ("0" * 32, "zz"):
        with pytest.raises(NotFound):
            client.attach(unknown)


def test_labels_hardware_and_groups_choose_the_node(cluster, create):
    assert cluster.node_of(create(node_labels={"rack": "b"})) is cluster.nodes[1]
    for args in ({"node_labels": {"rack": "z"}}, {"gpus": 64}):
        with pytest.raises(Unsupported, match="no node"):
            create(**args)
    with ThreadPoolExecutor(6) as pool:
        assert len({*pool.map(lambda _: create(group="g").info().node, range(6))}) == 1


def test_a_node_that_has_the_layer_is_preferred(cluster, client, create, tmp_path):
    layer = client.import_image(_tarball(tmp_path), "only-on-c").name
    args = DSecContainerRunArgs(layer, node_labels={"rack": "c"})
    client.run_container(args).stop()
    for _ in range(5):
        client.list_nodes()  # This makes the nodes report.
        with client.run_container(DSecContainerRunArgs(layer)) as sandbox:
            assert cluster.node_of(sandbox) is cluster.nodes[2]


def _tarball(directory):
    path = directory / "root.tar"
    path.write_bytes(images.tar(images.file("note", b"x")))
    return path


def test_a_refusal_goes_to_another_node_and_a_full_cluster_queues(cluster, client, create):
    client.list_nodes()
    for node in cluster.nodes[:2]:
        node.client.drain()  # No coordinator knows of this yet.
    try:
        made = client.create_many([DSecContainerRunArgs("debian")] * 40)
        assert {cluster.node_of(each).id for each in made} == {cluster.nodes[2].id}
        with pytest.raises(NoCapacity):
            create_briefly(client, DSecContainerRunArgs("debian"))
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(create)
            try:
                wait_until(lambda: client.node_load().waiting or waiting.done())
            finally:
                made[0].stop()
        assert waiting.result().info().state == "running"
    finally:
        for node in cluster.nodes[:2]:
            client.drain_node(node.id, False)
        cluster.await_nodes()


def test_a_create_that_is_sent_through_both_coordinators_makes_one_sandbox(cluster, client):
    def send(through, request_id, resumed):
        with cluster.client(through=through) as own:
            args = {"backend": "container", "args": {"container_image": "debian", "job": "once"}}
            connection = own._async._transport.acquire()
            call = connection.begin("create", request_id, args, *resumed)
            run_blocking(connection.flush())
            reply = run_blocking(connection.receive(call))[1]
            own._async._transport.release(connection)
            return reply

    for _ in range(12):
        request_id = os.urandom(16)
        assert send(0, request_id, []) == send(1, request_id, [[0, 0, 0]])
    assert len(client.list(job="once")) == 12


def test_a_key_is_one_sandbox_in_the_whole_cluster(cluster):
    def run(through, number, replay=True):
        with cluster.client(through=through) as own:
            args = DSecContainerRunArgs("debian", job="keys", key=str(number), replay=replay)
            sandbox = own.run_container(args)
            return sandbox.id, sandbox.run_shell("echo ran >>/n; cat /n").stdout

    with ThreadPoolExecutor(4) as pool:
        first = [*pool.map(run, [0] * 8, range(8))]
    assert [run(1, number) for number in range(8)] == first
    assert {output for _, output in first} == {"ran\n"}
    with pytest.raises(AlreadyExists):
        run(1, 0, replay=False)
    with cluster.client() as own:
        assert own.stop_job("keys") == 8


def test_rollouts_and_function_calls(cluster, client):
    loop = (
        "import os; from libdsec.sync import DSecClient\n"
        "print(DSecClient().open().attach(os.environ['DSEC_SANDBOX_ID']).exec(['id', '-u']).stdout)"
    )
    part = DSecContainerRunArgs("debian")
    args = DSecRolloutArgs(part, ["python3", "-c", loop], part, key="a", replay=True)
    rollout = client.start_rollout(args)
    with cluster.client(through=1) as other:
        assert other.start_rollout(args).id == other.attach_rollout(rollout.id[:9]).id == rollout.id
        assert [each.id for each in other.list_rollouts()] == [rollout.id]
    assert rollout.collect().log.strip() == "0"

    async def calls():
        async with cluster.client(kind=libdsec.DSecClient) as own:
            each = (own.run_fncall(DSecFnCallArgs("debian", f"print({n})")) for n in range(40))
            return [int(result.stdout) for result in await asyncio.gather(*each)]

    assert asyncio.run(calls()) == [*range(40)]


def test_no_create_or_command_writes_to_etcd(cluster, create):
    create(key="first")  # A small cluster notes once which nodes have its keys' claims.
    wait_until(lambda: cluster.sole_holders() == [{node.id for node in cluster.nodes}])
    before = cluster.etcd_records()["header"]["revision"]
    assert create(key="quiet").run_shell("true").exit_code == 0
    assert cluster.etcd_records()["header"]["revision"] == before
