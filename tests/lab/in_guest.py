"""Tests that need the lab's devices, or its pure cgroup v2. They run only when named."""

import ctypes
import struct
import subprocess
import tarfile
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import CONTROLLERS, Cgroup, Delegation, remove_cgroups
from support import starter

STATX_ATTR_DAX = 0x200000


def is_dax(path):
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
    """A cgroup that has a process in it, as a login's has, and may use any controller."""
    (folder := Path("/sys/fs/cgroup/shared")).mkdir()
    with subprocess.Popen(["sleep", "900"]) as process:
        (folder / "cgroup.procs").write_text(str(process.pid))
        yield folder
        process.kill()
    remove_cgroups([folder])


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
