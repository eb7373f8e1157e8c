"""Tests what is particular to a node with several shards.

The option --shards runs any of the other tests on such nodes.
"""

import concurrent.futures
import contextlib
import json
import os
import signal
import socket

import pytest

from dsec.dsecd.config.node_config import Config
from libdsec import (
    AlreadyExists,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    InvalidArgument,
    NoCapacity,
    NotFound,
    SandboxEnded,
    Unavailable,
    _connection,
    wire,
)
from libdsec.protocol.shards import bucket_of
from libdsec.sync import DSecClient
from support.capacity import create_briefly
from support.nodes import aether_of, cgroups_of, children, free_address, text_or_nothing, wait_until
from support.signals import stopped

SHARDS = 3


@pytest.fixture(scope="module")
def node(start_node):
    with start_node(shards=SHARDS, metrics_address=free_address()) as node:
        yield node


@pytest.fixture
def trio_of_sandboxes(node):
    """Return one sandbox in each shard of the shared node, by the shard's number."""
    sandboxes = one_in_each_shard(node)
    yield sandboxes
    for each in sandboxes:
        each.stop()


def one_in_each_shard(node, **args):
    count = len(node.client.node_info().shard_pids)
    found = {}
    while len(found) < count:
        sandbox = node.run(**args)
        if found.setdefault(bucket_of(sandbox.id) % count, sandbox) is not sandbox:
            sandbox.stop()
    return [found[number] for number in range(count)]


def kill_shard(node, sandbox):
    """Kill the shard that owns a sandbox, and wait until it has gone."""
    pid = node.shard_pid(sandbox)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in children(node.pid))


def with_shards(node, count, number=signal.SIGKILL):
    """Restart a node with another number of shards."""
    node.stop(number)
    lines = [x for x in node.config.read_text().splitlines() if not x.startswith("shards")]
    node.config.write_text("\n".join([*lines, f"shards = {count}"]))
    node.start()


@pytest.mark.parametrize(("cores", "shards"), [(1, 1), (15, 1), (16, 2), (96, 12), (384, 32)])
def test_the_default_follows_the_cores(monkeypatch, cores, shards):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    assert Config().shard_count == shards


def test_one_shard_is_one_process(new_node):
    node = new_node(shards=1)
    assert [*node.client.node_info().shard_pids] == [node.pid]


def test_each_sandbox_is_the_child_of_its_own_shard(node, trio_of_sandboxes):
    assert len(node.pids()) == 1 + SHARDS
    for sandbox in trio_of_sandboxes:
        assert aether_of(node, sandbox) in children(node.shard_pid(sandbox))


def test_whole_lives_need_no_supervisor(node, trio_of_sandboxes):
    call = DSecFnCallArgs("debian", "print(6 * 7)")
    with stopped(node.pid):
        for sandbox in trio_of_sandboxes:
            assert sandbox.run_shell("echo fine").stdout == "fine\n"
        for _ in range(6):
            with node.run() as sandbox:
                assert sandbox.run_shell("exit 7").exit_code == 7
            assert node.client.run_fncall(call).stdout == "42\n"


def test_what_is_about_the_node_covers_all_shards(node):
    client = node.client
    sandboxes = one_in_each_shard(node, job="all")
    ids = {each.id for each in sandboxes}
    assert {each.id for each in client.list(job="all")} == ids
    assert client.node_info().sandboxes == node.metric("dsec_sandboxes") == SHARDS
    assert client.pause_job("all").sandboxes == client.node_load().paused == SHARDS
    assert client.resume_job("all") == SHARDS
    assert client.stop_job("all") == SHARDS
    assert ids <= {each.id for each in client.list(job="all", include_ended=True)}
    ended = [s for f in node.metric_families() for s in f.samples if "ended_total" in s.name]
    assert sum(each.value for each in ended) == len(client.list(include_ended=True))


def test_a_prefix_is_looked_for_in_all_shards(node):
    with contextlib.ExitStack() as stack:
        by_first_digit = {}
        while True:
            sandbox = stack.enter_context(node.run())
            assert node.client.attach(sandbox.id[:8]).id == sandbox.id
            other = by_first_digit.setdefault(sandbox.id[0], sandbox)
            if node.shard_pid(other) != node.shard_pid(sandbox):
                break
        with pytest.raises(InvalidArgument, match="several"):
            node.client.attach(sandbox.id[0])
    assert node.client.inspect(sandbox.id[:12]).state == "ended"
    with pytest.raises(NotFound):
        node.client.attach("0123456789ab")


def test_relatives_share_a_shard_and_keys_are_the_nodes(node):
    with node.run(key="k", job="relatives") as parent:
        forks = parent.fork(4)
        assert {bucket_of(each.id) for each in forks} == {bucket_of(parent.id)}
        assert node.run(key="k", job="relatives", replay=True).id == parent.id
        for group in "abcd":  # A group decides the shard, so some of these ask another.
            with pytest.raises(AlreadyExists, match="has the key"):
                node.run(key="k", job="relatives", group=group)
    node.client.stop_job("relatives")


def test_the_capacity_is_the_nodes(new_node):
    node = new_node(shards=SHARDS, max_sandboxes=4)
    args = DSecContainerRunArgs("debian")
    sandboxes = [node.run() for _ in range(4)]
    for _ in range(6):
        with pytest.raises(NoCapacity, match="holds its 4 sandboxes"):
            create_briefly(node.client, args)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(node.client.run_container, args, 60) for _ in range(4)]
        wait_until(lambda: node.client.node_load().waiting == 4)
        for each in sandboxes:
            each.stop()
        assert len({each.result().id for each in waiting}) == 4


def test_a_killed_shard_is_a_restart_for_its_own_sandboxes_only(new_node):
    node = new_node(shards=SHARDS)
    victim, *others = sandboxes = one_in_each_shard(node)
    before = node.footprint()
    pids = [node.shard_pid(each) for each in others]
    script = "touch /began; until [ -e /go ]; do sleep 0.02; done; echo ran >>/runs; cat /runs"
    with concurrent.futures.ThreadPoolExecutor(SHARDS) as pool:
        running = [pool.submit(each.run_shell, script) for each in sandboxes]
        for each in sandboxes:
            wait_until(lambda each=each: each.run_shell("test -e /began").exit_code == 0)
        kill_shard(node, victim)
        for each in sandboxes:
            each.write_file("/go", b"")
        assert [each.result().stdout for each in running] == ["ran\n"] * SHARDS
    assert [node.shard_pid(each) for each in others] == pids
    assert all(each.info().platform_faults == [] for each in sandboxes)
    assert node.footprint()["files"] == before["files"]
    assert [x["shard"] for x in node.events() if x["event"] == "a shard has died"] == [0]


@pytest.mark.slow
def test_a_new_shards_sweep_spares_what_the_others_are_making(new_node):
    node = new_node(shards=SHARDS)
    before = node.footprint()
    [victim, *_] = sandboxes = one_in_each_shard(node)
    is_done = False

    def churn():
        count = 0
        while not is_done:
            with node.run() as sandbox:
                assert sandbox.run_shell("sleep 0.05; echo fine").stdout == "fine\n"
            count += 1
        return count

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        churning = [pool.submit(churn) for _ in range(6)]
        try:
            for _ in range(4):
                kill_shard(node, victim)
                assert victim.run_shell("sleep 0.2").exit_code == 0
        finally:
            is_done = True
        assert all(each.result() for each in churning)
    for each in sandboxes:
        each.stop()
    assert {each.reason for each in node.client.list(include_ended=True)} == {"stopped"}
    after = node.footprint()
    assert (after["cgroups"], after["files"]) == (before["cgroups"], before["files"])


def test_a_shard_that_has_forks_can_be_replaced(new_node):
    node = new_node(shards=2)
    parent = node.run()
    parent.write_file("/kept", b"kept")
    [fork] = parent.fork(1)
    kill_shard(node, fork)
    [second] = fork.fork(1)
    assert second.read_file("/kept") == b"kept"
    for each in (second, fork):
        each.stop()
    wait_until(lambda: "shard-" not in node.footprint()["mounts"])
    assert [*node.state.glob("forks/*")] == []


def test_a_shard_that_cannot_start_is_reported_and_tried_again(new_node):
    node = new_node(shards=2)
    victim, other = one_in_each_shard(node)
    pid, lock = node.shard_pid(victim), node.state / "containers/shard-0.lock"
    lock.unlink()
    lock.symlink_to("/no/such/directory")
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(Unavailable, match="cannot start its shard 0"):
        wait_until(lambda: not node.client.node_info())
    assert other.run_shell("echo fine").stdout == "fine\n"
    lock.unlink()
    assert victim.run_shell("echo fine").stdout == "fine\n"


def test_the_shards_end_with_the_supervisor(new_node):
    node = new_node(shards=SHARDS)
    sandboxes = one_in_each_shard(node)
    pids = node.pids()
    node.stop(signal.SIGKILL)
    wait_until(lambda: not any(text_or_nothing(f"/proc/{pid}/cmdline") for pid in pids))
    assert all(cgroups_of(node, each) for each in sandboxes)


@pytest.mark.slow
def test_the_count_can_change_across_restarts(new_node):
    node = new_node(shards=1, stop_sandboxes_on_exit=False)
    live, ended = [], []
    for count in (SHARDS, 2, 5, 1):
        for _ in range(2):
            live.append(node.run().id)
            node.client.attach(live[-1]).write_file("/name", live[-1])
            with node.run() as sandbox:
                ended.append(sandbox.id)
        [fork] = node.client.attach(live[-1]).fork(1)
        fork.write_file("/name", fork.id)
        live.append(fork.id)
        earlier_client = DSecClient(node.address).open()

        with_shards(node, count, signal.SIGTERM if count % 2 else signal.SIGKILL)
        assert len(node.client.node_info().shard_pids) == count
        assert sorted(each.id for each in node.client.list()) == sorted(live)
        with earlier_client:
            for name in live:
                assert earlier_client.attach(name).run_shell("cat /name").stdout == name
        for name in ended:
            assert node.client.inspect(name).reason == "stopped"
            assert node.client.trajectory(name)[0].operation == "create"
        assert len([*node.state.glob("records*.db")]) == count


def test_the_releases_related_sandboxes_keep_a_node_to_one_shard(new_node):
    node = new_node(shards=1)
    parent = node.run()
    [fork] = parent.fork(1)
    file = node.state / "node.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1}))

    with_shards(node, SHARDS)
    assert len(node.pids()) == 1
    assert any("keeps to one shard" in each["event"] for each in node.events())
    node.client.attach(fork.id).stop()
    node.restart()
    assert len(node.pids()) == 1 + SHARDS
    assert node.client.attach(parent.id).run_shell("echo fine").stdout == "fine\n"


@pytest.fixture
def unaware_client(node, monkeypatch):
    """Return a client whose HELLO, like the release's, says nothing of shards."""
    encode = wire.encode

    def encode_without_shard(kind, number, body):
        return encode(kind, number, {"versions": body["versions"]} if kind == wire.HELLO else body)

    with DSecClient(node.address) as client, monkeypatch.context() as patch:
        client._async._transport.close()
        client._async._transport.is_open = True
        client._async._transport.shard_count = 1
        patch.setattr(wire, "encode", encode_without_shard)
        ignored = property(lambda self: 1, lambda self, count: None)
        patch.setattr(_connection.Connection, "shard_count", ignored, raising=False)
        yield client


def test_a_client_that_knows_nothing_of_shards_works(node, trio_of_sandboxes, unaware_client):
    client, data = unaware_client, os.urandom(20 << 20)
    for each in trio_of_sandboxes:
        sandbox = client.attach(each.id[:10])
        assert sandbox.exec(["cat"], stdin=data, max_output_bytes=len(data)).stdout_bytes == data
    made = client.create_many([DSecContainerRunArgs("debian", job="unaware")] * 9)
    assert [each.run_shell("exit 3").exit_code for each in made] == [3] * 9
    assert client.stop_job("unaware") == 9
    with pytest.raises(SandboxEnded):
        made[0].run_shell("true")
    assert any("dsecd.relay" in text_or_nothing(f"/proc/{x}/cmdline") for x in children(node.pid))


def test_such_a_clients_call_outlasts_its_shard(node, trio_of_sandboxes, unaware_client):
    sandbox = unaware_client.attach(trio_of_sandboxes[1].id)
    script = "touch /began; until [ -e /go ]; do sleep 0.02; done; echo ran >>/runs; cat /runs"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(sandbox.run_shell, script)
        wait_until(lambda: sandbox.run_shell("test -e /began").exit_code == 0)
        kill_shard(node, sandbox)
        sandbox.write_file("/go", b"")
        assert running.result().stdout == "ran\n"


def test_a_hello_may_come_in_pieces(node):
    hello = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION], "shard": 1})
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(node.socket))
        for at in range(0, len(hello), 3):
            client.sendall(hello[at : at + 3])
            node.client.node_info()
        [(kind, _, body)] = wire.FrameReader().feed(client.recv(4096))
    assert (kind, body["shards"]) == (wire.HELLO, SHARDS)
