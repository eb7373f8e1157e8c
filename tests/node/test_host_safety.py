"""Tests that a daemon harms nothing that is not its own, and never waits for ever on the host."""

import contextlib
import errno
import os
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import pytest

from dsec.dsecd._native import mount, remove_tree, unmount
from support.nodes import BIN, aether_of, children, node_cgroups, wait_until


def copy_state(node, scratch):
    """Copy a node's state directory as a backup would, without its sockets."""
    copy = scratch() / "copy"
    copy.mkdir()
    for file in node.state.iterdir():
        if file.is_file():
            shutil.copy(file, copy)
    return copy


def assert_is_refused(node, copy):
    cgroups = node_cgroups(node.id)
    command = [BIN / "dsecd", "--config", node.config, "--state-dir", copy]
    command += ["--socket", copy / "socket"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "is a copy of another node's state directory" in done.stderr
    assert node_cgroups(node.id) == cgroups


@pytest.mark.parametrize("copied_while", ["running", "stopped"])
def test_a_copy_of_a_state_directory_cannot_take_the_originals_sandboxes(
    new_node, scratch, copied_while
):
    node = new_node()
    if copied_while == "stopped":
        node.stop()
        copy = copy_state(node, scratch)
        node.start()
    else:
        copy = copy_state(node, scratch)
    assert_is_refused(node, copy)  # its cgroups are still empty
    sandbox = node.run()
    sandbox.write_file("/kept", "kept")
    node.footprint()  # This removes what it has made ahead, which would go when it is killed.
    assert_is_refused(node, copy)
    node.stop(signal.SIGKILL)
    assert_is_refused(node, copy)
    node.start()
    assert node.client.attach(sandbox.id).run_shell("cat /kept").stdout == "kept"


@pytest.mark.parametrize("mount_point", [".", "a/b"])
def test_removing_a_directory_spares_what_is_mounted_in_it(scratch, mount_point):
    doomed, precious = scratch(), scratch()
    (precious / "file").write_text("kept")
    (doomed / mount_point).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "--bind", precious, doomed / mount_point], check=True)
    try:
        with pytest.raises(OSError) as raised:
            remove_tree(doomed)
    finally:
        subprocess.run(["umount", doomed / mount_point], check=True)
    assert (precious / "file").read_text() == "kept"
    assert raised.value.errno == errno.EXDEV
    remove_tree(doomed)
    assert not doomed.exists()


@contextlib.contextmanager
def unkillable_process(node, sandbox, directory):
    """Put a process in the sandbox that waits in the kernel until this block ends.

    It has asked a FUSE file system for a file, and the server, which is this test, never answers.
    """
    aether = aether_of(node, sandbox)
    [cgroup] = [
        each
        for each in map(Path, node_cgroups(node.id))
        if (each / "cgroup.kill").exists()
        and str(aether) in (each / "cgroup.procs").read_text().split()
    ]
    with contextlib.ExitStack() as stack:
        server = os.open("/dev/fuse", os.O_RDWR)
        options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % server
        mount(Path("stuck"), directory, "fuse", 0, options)
        stack.callback(unmount, directory)
        try:
            [request_id] = struct.unpack_from("<8xQ", os.read(server, 1 << 16))  # FUSE_INIT
            os.write(server, struct.pack("<IiQII56x", 80, 0, request_id, 7, 31))
            enter = ["nsenter", f"--pid=/proc/{aether}/ns/pid", "stat", directory / "file"]
            outside = stack.enter_context(subprocess.Popen(enter, stderr=subprocess.DEVNULL))
            os.read(server, 1 << 16)  # once a request has been read, no signal ends the wait
            [pid] = children(outside.pid)
            (cgroup / "cgroup.procs").write_text(str(pid))
            yield
        finally:
            os.close(server)


@pytest.mark.slow
def test_a_process_that_cannot_be_killed_blocks_no_stop_shutdown_or_start(new_node, scratch):
    serving, restarting = nodes = new_node(), new_node()
    launchers = serving.footprint()["children"]
    sandboxes = [node.run() for node in nodes]

    def remains():
        return [
            path
            for node, sandbox in zip(nodes, sandboxes, strict=True)
            for path in (*node_cgroups(node.id), *map(str, node.state.glob("containers/*/*")))
            if sandbox.id in path
        ]

    with (
        unkillable_process(serving, sandboxes[0], scratch()),
        unkillable_process(restarting, sandboxes[1], scratch()),
    ):
        restarting.process.terminate()
        sandboxes[0].stop()
        assert restarting.process.wait(60) == 0
        restarting.client.close()
        restarting.start()
        for node in nodes:
            assert "a sandbox's process cannot be killed" in node.log.read_text()
            with node.run() as other:
                assert other.run_shell("echo fine").stdout == "fine\n"
        assert all(any(each.id in path for path in remains()) for each in sandboxes)
    wait_until(lambda: not remains())
    assert serving.footprint()["children"] == launchers
