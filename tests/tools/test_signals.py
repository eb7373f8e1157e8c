"""A signal ends a subcommand that runs an event loop with 128 + N, and with no traceback."""

import signal
import socket
import subprocess
import sys
import time

import pytest

from support.nodes import BIN, wait_until

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
SIGNALLED_IN_A_TASK = """
import signal, sys
import anyio
from dsec.tools.dsecctl import event_loop, signals

async def work():
    try:
        async with anyio.create_task_group():
            signal.raise_signal(int(sys.argv[1]))
            signal.raise_signal(signal.SIGHUP)
            await anyio.sleep(60)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.01)
        print("cleaned up")

signals.install()
event_loop.run(work())
"""


def start(*command):
    """Start a program that ignores none of the signals, whatever the test runner does."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(["env", "--default-signal", *command], **pipes)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_in_the_middle_of_a_task(number):
    with start(sys.executable, "-Ic", SIGNALLED_IN_A_TASK, str(number.value)) as process:
        assert process.communicate() == ("cleaned up\n", "")
    assert process.returncode == 128 + number


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_ends_port_forward(node, create, number):
    words = ["--address", node.address, "port-forward", create().id, ":8000"]
    with start(BIN / "dsecctl", *words) as process:
        assert "-> 8000" in process.stdout.readline()
        process.send_signal(number)
        assert process.communicate() == ("", "")
    assert process.returncode == 128 + number


def test_an_interrupted_replay_leaves_no_sandbox(node, client, create):
    original = create()
    original.run_shell(f"[ $(date +%s) -le {int(time.time()) + 2} ] || sleep 900", timeout=30)
    time.sleep(3)  # From now on, that command does not end.
    before = {each.id for each in client.list()}
    with start(BIN / "dsecctl", "--address", node.address, "replay", original.id) as process:
        wait_until(lambda: {each.id for each in client.list()} - before)
        process.send_signal(signal.SIGTERM)
        assert process.communicate() == ("", "")
    assert process.returncode == 143
    wait_until(lambda: {each.id for each in client.list()} <= before)


def test_a_signal_ends_image_sync_while_it_waits_for_a_store(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        store = f"s3://bucket/store?endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        words = ["image", "sync", "--from", store, "--to", tmp_path / "copy", "debian"]
        with start(BIN / "dsecctl", *words) as process, silent.accept()[0]:
            process.send_signal(signal.SIGTERM)
            _, said = process.communicate()
    assert process.returncode == 143 and "Traceback" not in said, said
