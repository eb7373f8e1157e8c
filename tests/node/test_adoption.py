"""Tests that a new daemon takes over from a killed or stopped one, and that calls span the gap."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import pytest

import libdsec
from libdsec import DSecContainerRunArgs, SandboxEnded, SandboxLost, Unavailable
from libdsec.sync import DSecClient
from support.capacity import create_briefly
from support.nodes import (
    SLOWNESS,
    aether_of,
    cgroups_of,
    children,
    node_cgroups,
    text_or_nothing,
    wait_until,
)

DEBIAN = DSecContainerRunArgs("debian")
GATE = "until [ -e /go ]; do sleep .02; done"


@pytest.fixture
def node(new_node):
    return new_node(stop_sandboxes_on_exit=False)


@pytest.fixture
def client(node):
    with DSecClient(node.address, reconnect_timeout=60 * SLOWNESS) as client:
        yield client


def is_alive(pid):
    return "\nState:\tZ" not in (text_or_nothing(f"/proc/{pid}/status") or "\nState:\tZ")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_all_that_a_sandbox_holds_is_taken_over(node, client, create, number):
    sandbox = create(env={"A": "1"}, shell_init="B=2", job="kept", disk_limit_mb=64)
    before, session = sandbox.info(), sandbox.session()
    session.run_shell("cd /tmp; C=3")
    process = sandbox.spawn(["sh", "-c", "echo unread; cat; exit 5"])
    with ThreadPoolExecutor() as pool:
        script = f"echo $A$B$C | tee -a /log; {GATE}; exit 3"
        command = pool.submit(sandbox.run_shell, script)
        in_session = pool.submit(session.run_shell, f"({script})")
        waiting = pool.submit(process.wait)
        wait_until(lambda: sandbox.run_shell("wc -l </log").stdout == "2\n")
        assert node.stop(number) == (0 if number == signal.SIGTERM else -number)
        meanwhile = pool.submit(sandbox.write_file, "/go", "")
        node.start()
        meanwhile.result()
        process.write("more")
        process.close_stdin()
    results = [each.result() for each in (command, in_session, waiting)]
    assert [(each.exit_code, each.stdout) for each in results] == [
        (3, "12\n"),
        (3, "123\n"),
        (5, "unread\nmore"),
    ]
    assert session.run_shell("sort ../log").stdout == "12\n123\n"
    assert client.list(job="kept") == [before] and sandbox.stats().processes == 1
    assert sandbox.run_shell("head -c 65M /dev/zero >/fill").exit_code == 1
    pid = aether_of(node, sandbox)
    sandbox.stop()
    assert (
        not is_alive(pid) and not node.footprint()["files"] and not node.footprint()["loop devices"]
    )


@pytest.mark.slow
def test_streams_go_on_from_where_they_were(node, sandbox, tmp_path):
    data, pieces = os.urandom(60 << 20), []
    (tmp_path / "file").write_bytes(data)

    def on_output(stream, piece):
        pieces.append(piece)
        if len(pieces) in (3, 20):
            node.restart()

    assert sandbox.run_shell("cat", stdin=data, on_output=on_output).exit_code == 0
    assert len(pieces) > 20 and b"".join(pieces) == data

    def copy_until_stopped():
        while not stop:
            sandbox.upload(tmp_path / "file", "/file")
            sandbox.download("/file", tmp_path / "copy")
            assert (tmp_path / "copy").read_bytes() == data
            assert sandbox.exec(["head", "-c9M", "/file"]).stdout_bytes == data[: 9 << 20]

    with ThreadPoolExecutor() as pool:
        stop = False
        copying = pool.submit(copy_until_stopped)
        for step in range(6):
            time.sleep(0.3 + step * 0.04)
            node.restart()
        stop = True
    copying.result()


def test_a_connection_to_a_port_goes_on(node, create):
    sandbox = create(command="python3 -m http.server 80", healthcheck=": </dev/tcp/localhost/80")
    with sandbox.connect(80) as connection:
        connection.write("HEAD / HT")
        node.restart()
        connection.write("TP/1.0\r\n\r\n")
        assert connection.read(12) == b"HTTP/1.0 200"


def test_the_idle_time_goes_on(node, create):
    long, short = create(ttl_running_stop=600), create(ttl_running_stop=8)
    time.sleep(4)
    restarted = time.time()
    node.restart()
    ready = time.time()
    wait_until(lambda: short.info().state == "ended")
    ended = short.info()
    assert (ended.reason, long.info().state) == ("ttl", "running")
    assert max(ended.created_at + 8, restarted) <= ended.ended_at < ready + 7


@pytest.mark.anyio
async def test_creates_that_span_a_kill_make_one_sandbox_each(node):
    async def kill_during_the_burst():
        while len(os.listdir(node.state / "containers/sandboxes")) < 20:
            await anyio.sleep(0)
        node.restart()

    args = DSecContainerRunArgs("debian", command="echo once >>/log", healthcheck="test -s /log")
    async with libdsec.DSecClient(node.address) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(kill_during_the_burst)
        sandboxes = await client.create_many([args] * 100)
        assert [each for each in sandboxes if isinstance(each, Exception)] == []
        assert {await each.read_file("/log") for each in sandboxes} == {b"once\n"}
    ids = sorted(each.id for each in sandboxes)
    assert sorted(info.id for info in node.client.list(include_ended=True)) == ids
    assert [path.name for path in node.footprint()["files"]] == ids


def test_what_was_half_made_is_cleared(node):
    empty = node.footprint()
    with DSecClient(node.address, reconnect_timeout=0) as client, ThreadPoolExecutor() as pool:
        burst = pool.submit(
            client.create_many, [DSecContainerRunArgs("debian", disk_limit_mb=8)] * 100
        )
        wait_until(lambda: len(os.listdir(node.state / "containers/sandboxes")) > 10)
        node.restart()
    assert any(isinstance(each, Unavailable) for each in burst.result())
    for info in node.client.list():
        with node.client.attach(info.id) as sandbox:
            assert sandbox.exec(["true"]).exit_code == 0
    for part in ("cgroups", "files", "loop devices"):
        wait_until(lambda part=part: node.footprint()[part] == empty[part])


def test_after_a_simulated_reboot_the_remains_are_cleared(node, sandbox):
    pid, own = aether_of(node, sandbox), cgroups_of(node, sandbox)
    empty = [path for path in node.footprint()["cgroups"] if path not in own]
    node.stop(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    record = node.state / "cgroups.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"boot_id": "an earlier one"}))
    node.start()
    with pytest.raises(SandboxLost, match="host was restarted") as raised:
        sandbox.run_shell("true")
    assert (raised.value.reason, raised.value.retryable) == ("node_restarted", True)
    assert (node.footprint()["files"], node_cgroups(node.id)) == ([], empty)


def test_the_death_of_aether_is_reported_with_its_cause(node, create):
    adopted, unseen = create(), create()
    pid = aether_of(node, unseen)
    node.stop(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    node.start()
    own = create()
    for sandbox in (own, adopted):
        os.kill(aether_of(node, sandbox), signal.SIGKILL)
    for sandbox, cause in ((own, "signal 9"), (adopted, "earlier daemon"), (unseen, "no daemon")):
        with pytest.raises(SandboxLost, match=f"aether died .*{cause}"):
            sandbox.run_shell("true")
        assert (sandbox.info().reason, sandbox.info().fault) == ("aether_died", "platform")


def test_an_ending_is_remembered(node, sandbox):
    sandbox.stop()
    node.restart()
    with pytest.raises(SandboxEnded) as raised:
        sandbox.run_shell("true")
    assert (raised.value.reason, raised.value.retryable) == ("stopped", False)


def test_a_client_gives_up_on_a_node_that_stays_away(node):
    with DSecClient(node.address, reconnect_timeout=0.3) as client:
        sandbox = client.run_container(DEBIAN)
        node.stop()
        with pytest.raises(Unavailable, match="cannot reach"):
            sandbox.info()
        node.start()
        assert sandbox.run_shell("echo back").stdout == "back\n"


def test_adopted_sandboxes_count_against_the_capacity(node, client):
    sandboxes = client.create_many([DEBIAN] * 3)
    node.config.write_text(node.config.read_text() + "max_sandboxes = 2\n")
    node.restart()
    sandboxes.pop().stop()
    with pytest.raises(libdsec.NoCapacity):
        create_briefly(client, DEBIAN)
    sandboxes.pop().stop()
    client.run_container(DEBIAN, timeout=30)


def test_the_sandboxes_of_an_embedded_daemon_end_if_it_is_killed(embedded_config):
    with DSecClient.embedded(config=embedded_config) as client:
        sandbox, info = client.run_container(DEBIAN), client.node_info()
        pid = aether_of(
            SimpleNamespace(
                id=info.node_id, visible_state=embedded_config.parent / "state/embedded/0"
            ),
            sandbox,
        )
        os.kill(info.pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
    with DSecClient.embedded(config=embedded_config) as client:
        assert client.list(include_ended=True) == []
    assert node_cgroups(info.node_id) == []


def test_a_write_that_was_taken_while_no_daemon_ran_has_succeeded(node, sandbox):
    process = sandbox.spawn(["sh", "-c", "head -c1 >/first; sleep 1; head -c 99999 | wc -c"])
    pid = aether_of(node, sandbox)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(process.write, bytes(100_000))
        wait_until(lambda: sandbox.run_shell("test -s /first").exit_code == 0)
        node.stop(signal.SIGKILL)
        wait_until(lambda: not children(pid))
        node.start()
    assert (writing.result(), process.wait().stdout) == (None, "99999\n")


@pytest.mark.anyio
async def test_a_call_that_is_cancelled_while_no_daemon_runs_is_ended_later(node, sandbox):
    async with libdsec.DSecClient(node.address) as client:
        session = await (await client.attach(sandbox.id)).session()
        with anyio.CancelScope() as scope:

            def on_output(*_):
                node.stop(signal.SIGKILL)
                scope.deadline = anyio.current_time() + 0.2

            await session.run_shell("echo; sleep 900", on_output=on_output)
        node.start()
        with anyio.fail_after(30):
            assert (await session.run_shell("pgrep -c sleep")).stdout == "0\n"


@pytest.mark.parametrize("offset", [0, 4096])
def test_damaged_records_are_set_aside(node, client, offset):
    sandbox = client.run_container(DEBIAN)
    node.client.drain(stop=True)
    node.stop()
    for path in node.state.glob("records*.db"):
        with path.open("r+b") as records:
            records.seek(offset)
            records.write(bytes(4096))
    node.start()
    assert (node.state / "records.damaged").exists()
    with pytest.raises(SandboxLost, match="no longer has a record"):
        sandbox.run_shell("true")
