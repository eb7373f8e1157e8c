"""A client of an ssh:// address, through a real sshd on loopback."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import libdsec
from libdsec import DSecContainerRunArgs, DSecError, InvalidArgument, Unauthorized, Unavailable
from libdsec.sync import DSecClient
from support.nodes import children, text_or_nothing, wait_until
from support.sshd import TRAINER_ID, Sshd

DEBIAN = DSecContainerRunArgs("debian")
GATED = "echo ran >>/log; echo before; until [ -e /go ]; do sleep .02; done; echo after; exit 3"


@pytest.fixture(scope="module")
def running_sshd(scratch):
    with contextlib.closing(Sshd(scratch())) as sshd:
        yield sshd


@pytest.fixture(autouse=True)
def sshd(running_sshd, monkeypatch, scratch):
    """Put the tests' `ssh` on the PATH, and check afterwards that no tunnel is left."""
    temporary = scratch()
    monkeypatch.setenv("PATH", running_sshd.path)
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    yield running_sshd
    wait_until(lambda: not running_sshd.sessions() and not any(temporary.glob("dsec-ssh-*")))


@pytest.fixture(scope="module", params=[1, 3], ids=["alone", "sharded"])
def node(request, start_node):
    with start_node(shards=request.param, stop_sandboxes_on_exit=False) as node:
        yield node


@pytest.fixture
def address(node):
    return f"ssh://node{node.socket}"


@pytest.fixture
def remote(address):
    with DSecClient(address) as client:
        yield client


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def own_tunnels():
    """Return the pids of the `ssh` processes, each of which is the child of a shell of ours."""
    shells = [
        x for x in children(os.getpid()) if "dsec-ssh-" in text_or_nothing(f"/proc/{x}/cmdline")
    ]
    return [pid for shell in shells for pid in children(shell)]


@pytest.mark.parametrize("ends_meanwhile", [False, True])
def test_a_command_outlasts_a_cut_connection_and_runs_once(sshd, remote, sandbox, ends_meanwhile):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(remote.attach(sandbox.id).run_shell, GATED)
        wait_until(lambda: sandbox.run_shell("cat /log").stdout)
        sessions = sshd.sessions()
        sshd.close()
        send(signal.SIGKILL, sessions)
        try:
            if ends_meanwhile:
                sandbox.write_file("/go", "")
                wait_until(lambda: sandbox.stats().processes == 0)
        finally:
            sshd.start()
        wait_until(sshd.sessions)
        sandbox.write_file("/go", "")
        result = running.result()
    assert (result.exit_code, result.stdout) == (3, "before\nafter\n")
    assert sandbox.read_file("/log") == b"ran\n"


def test_a_stream_goes_on_while_the_server_has_not_noticed_the_cut(sshd, remote, sandbox):
    sandbox.run_shell("head -c 30M /dev/urandom >/data")
    pieces, stalled = [], []

    def keep(stream, data):
        pieces.append(data)
        if len(pieces) == 2:
            stalled.extend(sshd.sessions())
            send(signal.SIGSTOP, stalled)
            send(signal.SIGKILL, own_tunnels())  # as it ends when its keepalives go unanswered

    try:
        assert remote.attach(sandbox.id).run_shell("cat /data", on_output=keep).exit_code == 0
    finally:
        send(signal.SIGKILL, stalled)
    assert stalled and b"".join(pieces) == sandbox.read_file("/data")


def test_a_command_outlasts_a_restart_of_the_daemon(node, remote):
    with remote.run_container(DEBIAN) as sandbox, ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.run_shell, GATED)
        wait_until(lambda: sandbox.run_shell("cat /log").stdout)
        node.restart()
        sandbox.write_file("/go", "")
        assert running.result().exit_code == 3
        assert sandbox.read_file("/log") == b"ran\n"


def test_closing_the_client_ends_its_calls_at_once(address, sandbox):
    with ThreadPoolExecutor() as pool:
        with DSecClient(address) as remote:
            running = pool.submit(remote.attach(sandbox.id).run_shell, "sleep 900")
            wait_until(lambda: sandbox.stats().processes)
        with pytest.raises(DSecError, match="closed"):
            running.result()
    wait_until(lambda: sandbox.stats().processes == 0)


@pytest.mark.anyio
async def test_the_async_client_uses_one_login_for_many_calls(sshd, address):
    async with libdsec.DSecClient(address) as remote:
        sandboxes = await remote.create_many([DEBIAN] * 8)

        async def use(sandbox):
            async with sandbox:
                printed = (await sandbox.run_shell("hostname")).stdout
                assert printed == f"{(await sandbox.info()).hostname}\n"
                with anyio.move_on_after(0.2):
                    await sandbox.run_shell("sleep 900")
                assert (await sandbox.stats()).processes == 0

        async with anyio.create_task_group() as group:
            for each in sandboxes:
                group.start_soon(use, each)
        assert len(own_tunnels()) == 1


@pytest.mark.parametrize("closes", [False, True])
def test_a_copy_and_a_forked_child_log_in_for_themselves(remote, sandbox, closes):
    handle = remote.attach(sandbox.id)
    with pickle.loads(pickle.dumps(remote)) as copy:
        copy.attach(sandbox.id).run_shell("echo copy >>/log")

    def in_child():
        handle.run_shell("echo child >>/log")
        if closes:
            remote.close()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert handle.run_shell("cat /log").stdout == "copy\nchild\n"


def test_the_tunnel_outlasts_ctrl_c_but_not_its_client(sshd, address):
    script = """
import os, signal, sys, time
from libdsec.sync import DSecClient
client = DSecClient(sys.argv[1], reconnect_timeout=0).open()
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
time.sleep(0.3)
client.node_info()
os.kill(os.getpid(), signal.SIGKILL)
"""
    logins = (sshd.directory / "log").read_text().count("Accepted")
    command = [sys.executable, "-Pc", script, address]
    env = os.environ | {"TMPDIR": tempfile.gettempdir()}
    ended = subprocess.run(command, env=env, start_new_session=True, capture_output=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGKILL, b"")
    assert (sshd.directory / "log").read_text().count("Accepted") == logins + 1


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancel_that_is_lost_with_the_tunnel_is_made_up_for(sshd, address, sandbox):
    async with libdsec.DSecClient(address) as remote:
        handle = await remote.attach(sandbox.id)
        async with anyio.create_task_group() as group:
            group.start_soon(handle.run_shell, "sleep 900")
            await anyio.to_thread.run_sync(wait_until, lambda: sandbox.stats().processes)
            send(signal.SIGSTOP, stalled := sshd.sessions())
            group.cancel_scope.cancel()
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(handle.run_shell, "true")  # It first goes into the dead tunnel.
                await anyio.sleep(0.2)
                send(signal.SIGKILL, own_tunnels())
            wait_until(lambda: sandbox.stats().processes == 0)
        finally:
            send(signal.SIGKILL, stalled)


@pytest.mark.anyio
async def test_a_login_that_hangs_can_be_cancelled():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        with anyio.move_on_after(0.5):
            await libdsec.DSecClient(f"ssh://127.0.0.1:{silent.getsockname()[1]}").open()
        assert time.monotonic() - began < 15  # ssh itself would wait for 20 s
        assert own_tunnels() == []


def test_threads_share_the_logins_that_fail(sshd, address):
    with DSecClient(address, reconnect_timeout=1) as remote, ThreadPoolExecutor(10) as pool:
        sessions = sshd.sessions()
        sshd.close()
        try:
            send(signal.SIGKILL, sessions)
            before = sshd.attempts()
            calls = [pool.submit(remote.node_info) for _ in range(10)]
            assert {type(each.exception()) for each in calls} == {Unavailable}
            assert sshd.attempts() - before < 10
        finally:
            sshd.start()


def test_dsecctl_takes_such_an_address(dsecctl, address, sandbox):
    assert sandbox.id[:12] in dsecctl("ps", address=address).stdout


def test_a_user_without_root_needs_the_nodes_group(sshd, new_node):
    shut, shared = new_node(), new_node(group=TRAINER_ID)
    login = f"ssh://trainer@127.0.0.1:{sshd.port}"
    with pytest.raises(Unavailable, match=r"cannot reach dsecd at .* on 127.0.0.1.* group"):
        DSecClient(f"{login}{shut.socket}").open()
    with DSecClient(f"{login}{shared.socket}") as remote, remote.run_container(DEBIAN) as sandbox:
        assert sandbox.run_shell("echo hello").stdout == "hello\n"


def test_a_failed_login_says_why(sshd):
    with pytest.raises(Unauthorized, match="Permission denied"):
        DSecClient("ssh://stranger@node").open()
    sshd.close()
    try:
        with pytest.raises(Unavailable, match=r"cannot log in to node .*Connection refused"):
            DSecClient("ssh://node").open()
    finally:
        sshd.start()


@pytest.mark.parametrize(
    "rest",
    ["", "-oProxyCommand=false", "-l@node", "node:0", "node:99999", "node/a:b", "node/%d", "a b"],
)
def test_a_bad_address_is_refused_before_ssh_runs(rest):
    with pytest.raises(InvalidArgument, match=r"is not ssh://\[USER@\]HOST"):
        DSecClient(f"ssh://{rest}").open()
