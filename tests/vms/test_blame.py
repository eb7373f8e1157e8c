"""What a guest's root can do to its own VM is its own fault, and nothing else is."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from dsec.memory.cgroup import MemoryCgroup
from libdsec import SandboxEnded, SandboxLost
from support.nodes import node_cgroups, qemu_of
from support.small_hosts import MIB, SmallHost
from support.trees import shell

ENDS = {
    "a panic": ("echo c >/proc/sysrq-trigger", "guest_crashed"),
    "a restart": ("echo b >/proc/sysrq-trigger", "guest_crashed"),
    "killing every process": ("echo i >/proc/sysrq-trigger", "guest_broken"),
    "spoiling aether": ("python3 -c '{}'", "guest_broken"),
}
OVERWRITE = """
start, end = (int(x, 16) for line in open("/proc/1/maps") if "r-x" in line and "aether" in line
              for x in line.split()[0].split("-"))
with open("/proc/1/mem", "wb", 0) as memory:
    memory.seek(start)
    memory.write(bytes([0xF4]) * (end - start))
"""


@pytest.mark.parametrize(("script", "reason"), ENDS.values(), ids=ENDS)
def test_a_guest_that_ends_itself_earns_no_retry(create, script, reason):
    sandbox, neighbour = create(), create()
    with pytest.raises(SandboxEnded) as caught:
        sandbox.run_shell(script.format(OVERWRITE) + "; sleep 9")
    error = caught.value
    assert (error.reason, error.fault, error.retryable) == (reason, "agent", False)
    assert shell(neighbour, "echo fine") == "fine\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGBUS])
def test_a_qemu_that_the_host_ends_is_the_platforms_fault(node, sandbox, number):
    waiting = sandbox.spawn(["sleep", "900"])
    os.kill(qemu_of(node, sandbox), number)
    with pytest.raises(SandboxLost) as caught:
        waiting.wait()
    assert (caught.value.reason, caught.value.retryable) == ("vm_lost", True)


def qemus_cgroup(node, sandbox):
    version = node.client.node_info().cgroup_version
    [directory] = [
        Path(each)
        for each in node_cgroups(node.id)
        if each.endswith(sandbox.id + ("/work" if version == 2 else ""))
        and os.path.exists(f"{each}/memory.stat")
    ]
    return MemoryCgroup(directory, version)


@pytest.mark.slow
def test_a_qemu_that_outgrows_its_allowance_is_the_platforms_fault(node, create):
    """A lower limit stands for a QEMU that has used up its allowance for its own needs."""
    sandbox = create(memory_limit_mb=512)
    cgroup = qemus_cgroup(node, sandbox)
    cgroup.set_limit(cgroup.used() + 30 * MIB)
    with pytest.raises(SandboxLost) as caught:
        sandbox.run_shell("head -c 200M /dev/zero >/dev/shm/within-its-limit")
    assert (caught.value.reason, caught.value.retryable) == ("vm_lost", True)


def test_a_guest_cannot_make_qemu_hold_more_than_its_ram(node, create):
    sandbox = create(memory_limit_mb=512)
    cgroup = qemus_cgroup(node, sandbox)
    before = cgroup.footprint()
    written = shell(sandbox, "dd if=/dev/zero of=/dev/pmem0 bs=1M count=100 oflag=direct 2>&1")
    assert "100+0 records out" in written and cgroup.footprint() < before + 50 * MIB


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["microvm", pytest.param("vm", marks=pytest.mark.thorough)])
def test_a_qemu_that_is_killed_for_the_hosts_memory_is_lost(request, start_node, backend):
    if backend == "vm":
        request.getfixturevalue("system_disk")
    with (
        contextlib.closing(SmallHost(1500)) as host,
        start_node(command=host.dsecd, memory_mb=None) as node,
    ):
        sandbox = getattr(node, backend)(memory_limit_mb=256)
        shell(sandbox, "head -c 100M /dev/zero >/dev/shm/kept")
        waiting = sandbox.spawn(["sleep", "900"])
        # While a slow host fills, the node takes back the guest's free memory with its balloon.
        # The excess has to be more than that can give.
        with host.filled(overdrawn_mb=120), pytest.raises(SandboxLost) as caught:
            waiting.wait(timeout=120)
    assert (caught.value.reason, caught.value.retryable) == ("vm_lost", True)


@pytest.mark.parametrize("name", ["memory", "state"])
@pytest.mark.thorough
def test_a_pause_that_cannot_be_undone_is_the_platforms_fault(node, sandbox, name):
    sandbox.pause()
    os.truncate(node.state / "containers/sandboxes" / sandbox.id / "asleep" / name, 5000)
    with pytest.raises(SandboxLost):
        sandbox.run_shell("true")


@pytest.mark.thorough
@pytest.mark.timeout(300)
def test_a_guest_that_stops_answering_is_ended(sandbox):
    # One of aether's descriptors is the commands' cgroup, and the one above that holds aether too.
    freeze = "for fd in /proc/1/fd/*; do [ -e $fd/../init ] && echo 1 >$fd/../cgroup.freeze; done"
    with pytest.raises(SandboxEnded, match="not answered") as caught:
        sandbox.run_shell(freeze)
    assert (caught.value.reason, caught.value.retryable) == ("guest_broken", False)
