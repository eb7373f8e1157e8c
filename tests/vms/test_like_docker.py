"""What programs take for granted under Docker holds in a microVM too."""

import pytest

from dsec.dsecd.backends.vm.sizing import count_cpus
from support.trees import shell


def test_files_keep_their_identity(sandbox):
    script = """
        mkdir -p /app/directory; echo text >/app/file
        identify() { stat -c %d:%i /app/directory /app/file /usr/bin /usr/bin/env; }
        before=$(identify); sync; echo 2 >/proc/sys/vm/drop_caches
        [ "$before" = "$(identify)" ] && echo same
        stat -c %d / /app/file /usr/bin/env | sort -u | wc -l
    """
    assert shell(sandbox, script).split() == ["same", "1"]


def test_the_memory_limit_is_wherever_a_runtime_looks_for_it(sandbox):
    """Some read the root of the mount. Others add their path from /proc/self/cgroup to it."""
    script = """
        cat /sys/fs/cgroup{,$(cut -d: -f3 /proc/self/cgroup)}/memory.max
        grep ' /sys/fs/cgroup ' /proc/self/mountinfo | cut -d' ' -f4
    """
    limit = str(sandbox.info().memory_limit_mb << 20)
    with sandbox.session() as session:  # it holds one cgroup, so the other command gets a second
        assert shell(session, script).split() == [limit, limit, "/"]
        assert shell(sandbox, script).split() == [limit, limit, "/"]


def test_commands_go_on_after_a_program_has_rearranged_the_cgroups(sandbox):
    own = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)"
    nest = "mkdir leaf; echo 0 >leaf/cgroup.procs; echo +pids >cgroup.subtree_control"
    shell(sandbox, f"set -e; {own}; mkdir ../c{{1..9}}; {nest}")
    with sandbox.session() as session:
        spare = shell(sandbox, f"{own}; pwd")
        shell(session, f"rmdir {spare}")
        assert shell(sandbox, "echo still here") == "still here\n"


def test_any_group_may_ping(sandbox):
    ping = """import os, socket
os.setgroups([]); os.setgid(2_000_000_000); os.setuid(1000)
socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)"""
    done = sandbox.exec(["python3", "-Sc", ping])
    assert done.exit_code == 0, done.stderr


@pytest.mark.parametrize(
    ("cores_limit", "memory_mb", "host_cpus", "uses_kvm", "expected"),
    [
        (None, 256, 384, True, 1),
        (None, 4096, 384, True, 4),
        (None, 16384, 384, True, 16),
        (None, 16384, 2, True, 2),
        (None, 512 << 10, 384, True, 128),
        (2.5, 256, 384, True, 3),
        (None, 16384, 384, False, 1),
        (2, 256, 384, False, 2),
    ],
)
def test_the_cpus_follow_the_limit_or_else_the_memory(
    cores_limit, memory_mb, host_cpus, uses_kvm, expected
):
    assert count_cpus(cores_limit, memory_mb, host_cpus, uses_kvm=uses_kvm) == expected
