"""What a guest's root can do to its own VM is its own fault, and nothing else is."""

import os
import signal

import pytest

from libdsec import SandboxEnded, SandboxLost
from support.nodes import qemu_of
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
    freeze = "mkdir /all; python3 -c '{}'; echo 1 >/all/sandbox/cgroup.freeze"
    mount = """import ctypes, os
libc = ctypes.CDLL(None)
libc.setns(os.open("/proc/1/ns/cgroup", 0), 0)
libc.mount(b"none", b"/all", b"cgroup2", 0, None)"""
    with pytest.raises(SandboxEnded, match="not answered") as caught:
        sandbox.run_shell(freeze.format(mount))
    assert (caught.value.reason, caught.value.retryable) == ("guest_broken", False)
