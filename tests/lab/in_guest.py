"""Tests that need the lab's devices, or its pure cgroup v2. They run only when named."""

import contextlib
import ctypes
import re
import signal
import statistics
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import CONTROLLERS, Cgroup, Delegation, remove_cgroups
from libdsec import DSecFnCallArgs
from support import starter
from support.crashes import CHANGE_THE_LIMIT

STATX_ATTR_DAX = 0x200000


def is_dax(path):
    """Return whether the kernel maps a file directly from its device, with no page cache."""
    answer = ctypes.create_string_buffer(256)
    assert ctypes.CDLL(None).statx(0, bytes(path), 0, 0, answer) == 0
    return bool(struct.unpack_from("<Q", answer, 8)[0] & STATX_ATTR_DAX)


def test_a_layer_is_mapped_through_pmem(tmp_path):
    mount = ["mount", "-t", "erofs", "-o", "ro,dax=always", "/dev/pmem0", tmp_path]
    subprocess.run(mount, check=True)
    assert is_dax(tmp_path / "usr/bin/bash")
    assert subprocess.check_output(["chroot", tmp_path, "bash", "-c", "echo $((6 * 7))"]) == b"42\n"
    compared = 0
    with tarfile.open(starter.tarball()) as archive:
        while compared < 200:
            if (entry := archive.next()).isreg():
                assert (tmp_path / entry.name).read_bytes() == archive.extractfile(entry).read()
                compared += 1
    subprocess.run(["umount", tmp_path], check=True)


@pytest.fixture
def shared_cgroup():
    """Return a cgroup that has a process in it, as a login's has, and may use any controller."""
    (directory := Path("/sys/fs/cgroup/shared")).mkdir()
    with subprocess.Popen(["sleep", "900"]) as process:
        (directory / "cgroup.procs").write_text(str(process.pid))
        yield directory
        process.kill()
    remove_cgroups([directory])


def test_the_last_daemon_turns_off_the_controllers_that_the_first_turned_on(shared_cgroup):
    cgroup = Cgroup(shared_cgroup)
    processes = cgroup.procs
    first, second = Delegation(shared_cgroup), Delegation(shared_cgroup)
    assert first.add("cpuset")
    first.undo()
    assert {*cgroup.subtree_control.split()} == {*CONTROLLERS, "cpuset"}
    second.undo()
    assert (cgroup.subtree_control.split(), cgroup.procs) == ([], processes)
    assert not any(each.is_dir() for each in shared_cgroup.iterdir())


def test_controllers_that_others_turned_on_stay_on(shared_cgroup):
    cgroup = Cgroup(shared_cgroup)
    delegation = Delegation(shared_cgroup)
    cgroup.enable(["cpuset"])
    assert delegation.add("cpuset")
    delegation.undo()
    assert cgroup.subtree_control.split() == ["cpuset"]


@contextlib.contextmanager
def kernel_setting(name, value):
    file = Path("/proc/sys/kernel", name)
    before = file.read_text()
    file.write_text(value)
    try:
        yield
    finally:
        file.write_text(before)


def test_the_hosts_core_handler_is_out_of_reach(node, sandbox, tmp_path):
    is_in_the_lab = "host / 9p " in Path("/proc/mounts").read_text()
    assert is_in_the_lab, "this test changes settings of the whole kernel"
    handler, crashes = Path("/var/tmp/core-handler"), tmp_path / "crashes"
    handler.write_text(f"#!/bin/sh\necho $1 >>{crashes}\n")
    handler.chmod(0o755)
    crash = "os.kill(os.getpid(), 11)"
    # With a limit on pipes, a process is gone only when its handler is.
    with kernel_setting("core_pattern", f"|{handler} %P"), kernel_setting("core_pipe_limit", "9"):
        with subprocess.Popen(["sh", "-c", "ulimit -c 0; kill -SEGV $$"]) as on_the_host:
            pass
        assert crashes.read_text() == f"{on_the_host.pid}\n"
        for program in (f"import os; {crash}", CHANGE_THE_LIMIT + crash):
            assert sandbox.exec(["python3", "-c", program]).exit_code == 128 + signal.SIGSEGV
            call = DSecFnCallArgs("debian", program, timeout=300)
            assert node.client.run_fncall(call).exit_code == 128 + signal.SIGSEGV
    assert crashes.read_text() == f"{on_the_host.pid}\n"


def test_kernel_memory_grows_little_with_the_square_of_the_sandboxes(new_node):
    """Each memory cgroup has 16 bytes for each superblock of the host, in blocks of kmalloc-1k."""

    def used_kib():
        Path("/sys/kernel/slab/kmalloc-1k/shrink").write_text("1")  # or caches count as in use
        [line] = re.findall(r"^kmalloc-1k .*", Path("/proc/slabinfo").read_text(), re.MULTILINE)
        return int(line.split()[1])

    node = new_node()
    node.run().stop()
    before, grown = used_kib(), {}
    with contextlib.ExitStack() as stack:
        for count in range(1, 201):
            sandbox = stack.enter_context(node.run(memory_limit_mb=64))
            assert sandbox.exec(["true"]).exit_code == 0
            if count >= 20:
                grown[count] = used_kib() - before

    # The counts are symmetric about their mean, so this is the least-squares factor of N * N.
    middle = statistics.mean(grown)
    squares = [(count - middle) ** 2 for count in grown]
    factor = statistics.linear_regression(squares, [*grown.values()]).slope
    print(f"kmalloc-1k grew by {[grown[n] for n in (50, 100, 200)]} KiB at 50, 100 and 200")
    print(f"and by {factor:.3f} KiB for each N * N")
    assert factor < 0.09
