"""Tests replay, by which a restarted trainer gets its recorded results and then goes on live."""

import dataclasses
import hashlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import libdsec
from libdsec import (
    AlreadyExists,
    DSecContainerRunArgs,
    InvalidArgument,
    SandboxEnded,
    TrajectoryDiverged,
)
from libdsec.sync import DSecClient
from support.nodes import wait_until

UNIQUE = "echo ran >> /tmp/count; cat /proc/sys/kernel/random/uuid"
BLOCKED = (
    "echo ran >> /tmp/count; echo before; until [ -e /tmp/go ]; do sleep 0.02; done; echo after"
)


def outside(client, sandbox, text):
    """Run shell text through a separate handle, outside the replay, and return its output."""
    return client.attach(sandbox.id).run_shell(text).stdout


def everything(sandbox, directory):
    """Make calls of every kind, and return their results.

    The local files are made anew each time, as a restarted trainer would make them.
    """
    directory.mkdir()
    for name in random.sample("abcdef", 6):
        (directory / name).write_bytes(name.encode() * 100_000)
    seen = [
        sandbox.upload(directory, "/srv/tree"),
        sandbox.run_shell(UNIQUE),
        sandbox.run_shell(UNIQUE),
    ]
    seen.append(sandbox.run_shell("cat; head -c 5M /dev/urandom", stdin=bytes(3 << 20)))
    with sandbox.session() as shell:
        seen += [shell.id, shell.run_shell("x=$RANDOM"), shell.run_shell("echo $x")]
    server = sandbox.spawn(["python3", "-um", "http.server", "80"], merge_stderr=True)
    seen += [server.stdout.readline(), sandbox.http("GET", 80, "/tmp/count")]
    with sandbox.connect(80) as connection:
        connection.write("HEAD / HTTP/1.0\r\n\r\n")
        seen.append(b"".join(connection))
    server.kill()
    seen += [server.wait(), sandbox.list_dir("/tmp"), sandbox.pause()]
    for fork in sandbox.fork(2):
        with fork:
            seen += [fork.id, fork.run_shell(UNIQUE), fork.read_file("/tmp/count")]
    sandbox.download("/srv/tree", directory / "back")
    with pytest.raises(FileNotFoundError) as missing:
        sandbox.read_file("/missing")
    return [*seen, sorted(os.listdir(directory / "back")), missing.value.filename]


def test_a_replay_gets_the_recorded_results_and_goes_on_live(keyed, tmp_path):
    first = keyed()
    seen = everything(first, tmp_path / "1")
    second = keyed()
    assert second.id == first.id and everything(second, tmp_path / "2") == seen
    assert second.info().state == "running"
    assert second.run_shell("cat /tmp/count").stdout == "ran\nran\n"
    second.stop()
    third = keyed()
    assert everything(third, tmp_path / "3") == seen
    third.run_shell("cat /tmp/count")
    with pytest.raises(SandboxEnded, match="stopped"):
        third.run_shell("true")


def test_a_key_is_unique_in_its_job(keyed, client, name):
    with ThreadPoolExecutor() as pool:
        assert len({each.id for each in pool.map(lambda _: keyed(), range(6))}) == 1
    assert keyed().info().on_idle == "pause"
    with pytest.raises(AlreadyExists, match="replay=True"):
        keyed(replay=False)
    with pytest.raises(AlreadyExists, match="another env, pids_limit"):
        keyed(env={"A": "b"}, pids_limit=9)
    with pytest.raises(InvalidArgument, match="needs a key"):
        keyed(key=None)
    with pytest.raises(SandboxEnded, match="never became ready"):
        keyed(key="free", command=["/missing"])
    with keyed(job=f"{name}-other") as other:
        assert len({other.id, keyed().id, keyed(key="free", replay=False).id}) == 3


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("echo other", {}, "step 2 .* was run `echo 2`, and not run `echo other`"),
        ("echo 3", {}, "step 2 .* and not run `echo 3`"),
        ("echo 2", {"stdin": "x"}, "other options or input"),
    ],
)
def test_a_different_operation_diverges(keyed, text, options, said):
    first = keyed()
    results = [first.run_shell(f"echo {number}") for number in (1, 2, 3)]
    again = keyed()
    again.run_shell("echo 1")
    with pytest.raises(TrajectoryDiverged, match=said) as raised:
        again.run_shell(text, **options)
    assert raised.value.step == 2 and not raised.value.retryable
    assert again.run_shell("echo 2") == results[1]


def test_streamed_input_counts(keyed):
    keyed().write_file("/tmp/a", bytes(1 << 20))
    with pytest.raises(TrajectoryDiverged):
        keyed().write_file("/tmp/a", bytes((1 << 20) - 1) + b"x")


def test_concurrent_calls_are_matched_by_content_and_occurrence(new_node):
    node = new_node(replay_patience_s=30)  # One thread's call may have to wait for a late thread.

    def script(sandbox, order):
        def task(number):
            return [sandbox.run_shell(f"{UNIQUE} # {number % 3} {tag}").stdout for tag in "ab"]

        with ThreadPoolExecutor(6) as pool:
            found = dict(zip(order, pool.map(task, order), strict=True))
        return [sorted(found[number] + found[number + 3]) for number in range(3)]

    first = node.run(key="k", replay=True)
    assert script(first, range(6)) == script(node.run(key="k", replay=True), range(5, -1, -1))
    assert outside(node.client, first, "wc -l < /tmp/count") == "12\n"


@pytest.mark.anyio
@pytest.mark.parametrize("in_session", [False, True])
async def test_cancelling_detaches_and_a_replay_joins(node, name, in_session):
    args = DSecContainerRunArgs("debian", job=name, key="k", replay=True)

    async def script(client, on_output):
        async with await client.run_container(args) as sandbox, await sandbox.session() as shell:
            result = await (shell if in_session else sandbox).run_shell(
                BLOCKED, on_output=on_output
            )
            return result.exit_code, await sandbox.read_file("/tmp/count")

    async with libdsec.DSecClient(node.address) as client:
        with anyio.CancelScope() as scope:
            await script(client, lambda *_: scope.cancel())
    [info] = node.client.list(job=name)
    pieces = []

    def on_output(stream, data):
        pieces.append(data)
        node.client.attach(info.id).write_file("/tmp/go", "")

    async with libdsec.DSecClient(node.address) as client:
        assert await script(client, on_output) == (0, b"ran\n")
    assert b"".join(pieces) == b"before\nafter\n"
    assert node.client.inspect(info.id).reason == "stopped"


@pytest.mark.parametrize(
    ("error", "state"),
    [(SystemExit, "running"), (KeyboardInterrupt, "running"), (OSError, "ended")],
)
def test_what_leaving_the_block_does(keyed, create, client, error, state):
    for sandbox in (keyed(), client.attach(keyed(key="other").id)):
        with pytest.raises(error), sandbox:
            raise error
        assert sandbox.info().state == state
    with pytest.raises(error), create() as plain:
        raise error
    assert plain.info().state == "ended"
    with keyed(key="detached") as detached:
        detached.detach()
    assert detached.info().state == "running"


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_command_that_nobody_awaits_is_paused_and_only_joining_resumes_it(keyed, client):
    first = keyed(ttl_running_stop=0.5)
    result = first.run_shell(UNIQUE)
    slow = "echo before; sleep 1.5; echo after"
    with pytest.raises(KeyboardInterrupt):
        first.run_shell(slow, on_output=interrupt)
    wait_until(lambda: first.info().state == "paused")
    again = keyed(ttl_running_stop=0.5)
    assert again.run_shell(UNIQUE) == result and again.info().state == "paused"
    pieces = []
    again.run_shell(slow, on_output=lambda _, data: pieces.append(data))
    assert b"".join(pieces) == b"before\nafter\n"


def test_a_detached_command_is_adopted_by_the_next_daemon(new_node):
    node = new_node()
    args = DSecContainerRunArgs("debian", key="k", replay=True, secrets=["secret"])
    text, data = f"{BLOCKED}; md5sum # secret", random.randbytes(6 << 20)
    sandbox = node.client.run_container(args)
    with pytest.raises(KeyboardInterrupt):
        sandbox.run_shell(text, stdin=data, on_output=interrupt)
    node.restart()
    outside(node.client, sandbox, "touch /tmp/go")
    wait_until(lambda: node.client.trajectory(sandbox.id)[1].result)
    assert not os.listdir(node.state / "trajectories/inputs")
    node.restart()
    pieces = []
    again = node.client.run_container(args)
    again.run_shell(text, stdin=data, on_output=lambda _, piece: pieces.append(piece))
    assert b"".join(pieces).decode() == f"before\nafter\n{hashlib.md5(data).hexdigest()}  -\n"
    assert again.read_file("/tmp/count") == b"ran\n"


def test_runs_that_span_restarts_run_nothing_twice(new_node):
    node = new_node()
    args = DSecContainerRunArgs("debian", key="k", replay=True)

    def script(client, key, steps):
        sandbox = client.run_container(dataclasses.replace(args, key=key))
        text = "wc -c >> /tmp/count; head -c 200K /dev/urandom"
        return [sandbox.run_shell(text, stdin=bytes(400_000)) for _ in range(steps)], sandbox

    def trainer(key):
        with DSecClient(node.address) as client:
            seen = []
            started.wait()
            while not done:
                results, sandbox = script(client, key, len(seen) + 3)
                assert results[: len(seen)] == seen
                seen = results
            assert sandbox.read_file("/tmp/count") == b"400000\n" * len(seen)

    done, started = [], threading.Barrier(4)
    with ThreadPoolExecutor() as pool:
        trainers = [pool.submit(trainer, key) for key in "abc"]
        try:
            started.wait()
            for _ in range(4):
                time.sleep(random.uniform(0.3, 0.6))
                node.restart()
        finally:
            done.append(True)
    for each in trainers:
        each.result()


@pytest.mark.alone  # The pause has to come within the wait's 1.5 s.
def test_a_pause_stops_the_clock_of_a_scripts_wait(client, keyed, name):
    process = keyed().spawn(["sh", "-c", "until [ -e /tmp/go ]; do sleep 0.02; done"])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(process.wait, 1.5)
        [info] = client.list(job=name)
        wait_until(lambda: client.trajectory(info.id)[-1].operation == "wait")
        client.pause_job(name)
        time.sleep(2)
        client.attach(info.id).write_file("/tmp/go", "")
        assert waiting.result().exit_code == 0


def test_a_connections_id_may_end_as_a_secret_begins(keyed):
    def script():
        sandbox = keyed(secrets=[f"{digit:x}-secret" for digit in range(16)])
        sandbox.spawn(["python3", "-um", "http.server", "80"]).stdout.readline()
        with sandbox.connect(80) as connection:
            connection.write("HEAD / HTTP/1.0\r\n\r\n")
            return b"".join(connection)

    assert script() == script()
