"""Tests a node whose disk fills up. Its state directory is on a small file system of its own."""

import contextlib
import os
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs, NoCapacity, SandboxEnded, Unavailable
from support.disks import fill, node_on_a_small_disk
from support.nodes import aether_of, wait_until

DEBIAN = DSecContainerRunArgs("debian")


@pytest.fixture
def small(scratch, start_node):
    with node_on_a_small_disk(scratch(), start_node) as node:
        yield node


@pytest.mark.parametrize(
    "script",
    [
        "while head -c 10M /dev/zero >>/fill; do sleep .02; done",
        "exec 3>/SYSV; rm /SYSV; while head -c 10M /dev/zero >&3; do sleep .02; done",
        'python3 -c \'import os\nwhile 1: os.mkdir("d"); os.chdir("d")\'',
    ],
    ids=["a file", "a deleted file", "deep directories"],
)
def test_a_sandbox_that_fills_the_disk_is_ended_before_it_harms_others(small, script):
    hog, neighbour = small.client.create_many([DEBIAN] * 2)
    neighbour.run_shell("head -c 110M /dev/zero >/mine")
    with ThreadPoolExecutor() as pool:
        filling = pool.submit(hog.run_shell, script)
        while not filling.done():
            assert neighbour.run_shell("head -c 1M /dev/zero >$(mktemp); rm /tmp/*").exit_code == 0
    with pytest.raises(SandboxEnded, match="filled the node's disk .it held") as raised:
        filling.result()
    assert (raised.value.reason, raised.value.fault) == ("disk_full", "agent")
    assert not raised.value.retryable and neighbour.info().state == "running"
    small.wait_for_cleanup()
    small.client.run_container(DEBIAN)


def test_a_disk_that_something_else_fills_is_the_platforms_fault(small):
    sandbox = small.client.run_container(DEBIAN)
    sandbox.run_shell("head -c 110M /dev/zero >/mine")
    small.restart()
    sandbox = small.client.attach(sandbox.id)
    fill(small.disk / "other", leaving_mb=150)
    wait_until(lambda: isinstance(small.client.create_many([DEBIAN])[0], NoCapacity))
    assert sandbox.run_shell("false").exit_code == 1
    fill(small.disk / "rest")
    with pytest.raises(Unavailable, match="ran out of disk space") as raised:
        sandbox.run_shell("head -c 9M /dev/zero >/more")
    assert "No space" in raised.value.result.stderr
    with pytest.raises(Unavailable, match="ran out of disk space"):
        sandbox.write_file("/more", bytes(9 << 20))
    assert sandbox.info().state == "running"


def test_a_limit_that_the_disk_cannot_hold_is_refused(small):
    with pytest.raises(NoCapacity, match="disk_limit_mb"):
        small.client.run_container(DSecContainerRunArgs("debian", disk_limit_mb=700))


def test_the_records_outlast_a_full_disk(small):
    kept, *stopped = (each.id for each in small.client.create_many([DEBIAN] * 30))
    fill(small.disk / "other")
    small.restart()
    assert len(small.client.list()) == 30
    for number, sandbox_id in enumerate(stopped):
        small.client.attach(sandbox_id).stop()
        assert small.client.inspect(sandbox_id).reason == "stopped"
        if number == 0:  # that one took the space that is kept for it
            assert "cannot write the records" not in [each["event"] for each in small.events()]
            small.wait_for_cleanup()
            fill(small.disk / "rest")
    assert "cannot write the records" in [each["event"] for each in small.events()]
    (small.disk / "other").unlink()
    wait_until(lambda: not isinstance(small.client.create_many([DEBIAN])[0], Exception))
    small.restart()
    assert {small.client.inspect(each).reason for each in stopped} == {"stopped"}
    assert small.client.attach(kept).run_shell("echo fine").stdout == "fine\n"
    small.stop()
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        data = bytearray((small.disk / "state/records.db").read_bytes())
        data[18:20] = b"\1\1"  # out of WAL mode, which a database in memory lacks
        database.deserialize(data)
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_remains_are_cleared_from_a_disk_that_they_have_filled(small):
    sandbox = small.client.run_container(DEBIAN)
    pid = aether_of(small, sandbox)
    small.stop(signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/root/tmp"))
    fill(small.disk / f"state/containers/sandboxes/{sandbox.id}/upper/fill")
    small.start()
    assert small.client.inspect(sandbox.id).fault == "platform"
    wait_until(lambda: not isinstance(small.client.create_many([DEBIAN])[0], Exception))


def test_a_limit_is_a_project_quota_where_those_are_enforced(node, create):
    sandbox = create(disk_limit_mb=16)
    options = subprocess.check_output(["findmnt", "-no", "OPTIONS", "-T", node.state], text=True)
    image = node.state / f"containers/sandboxes/{sandbox.id}/disk.img"
    assert image.exists() == ("prjquota" not in options)
    assert sandbox.run_shell("head -c 17M /dev/zero >/fill").exit_code == 1
