"""Tests the parts that are made ahead of time or used again, and above all that they are clean."""

import os
import signal
from pathlib import Path

import pytest

from libdsec import InvalidArgument
from support.nodes import (
    aether_of,
    cgroup_name,
    children,
    node_cgroups,
    text_or_nothing,
    wait_until,
)

LITTER = """
import ctypes, os, socket, subprocess
for directory in ("/", "/tmp", "/dev", "/dev/shm", "/dev/mqueue", "/etc"):
    open(f"{directory}/litter", "w").close()
open("/etc/hosts", "a").write("10.1.2.3 litter\\n")
libc = ctypes.CDLL(None)
assert libc.shmget(4711, 4096, 0o1600) >= 0 and libc.msgget(4711, 0o1600) >= 0
os.openpty()
one, other = socket.socketpair()  # Each is in flight on the other, so they outlast this process.
one.bind("\\0litter")
socket.send_fds(one, [b"x"], [one.fileno(), other.fileno()])
subprocess.Popen(["sleep", "900"])
"""
NETWORK_USES = {
    "a closed connection": (
        "server = socket.create_server(('127.0.0.1', 4711)); "
        "socket.create_connection(('127.0.0.1', 4711)).close()"
    ),
    "a datagram": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'litter', ('127.0.0.1', 9))",
    "a refused connection": "socket.socket().connect_ex(('127.0.0.1', 9))",
    "a ping": (
        "socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP)"
        ".sendto(bytes([8]) + bytes(7), ('127.0.0.1', 0))"
    ),
    "a socket that is only made": "socket.socket()",
}
LOOK = """
cd /; ls -A / /tmp /dev /dev/shm /dev/mqueue /dev/pts /etc
cat /etc/hosts /etc/hostname /etc/resolv.conf /proc/sys/kernel/hostname /proc/sysvipc/*
cat /proc/net/{tcp,udp,icmp,snmp,netstat,dev,arp,route} /proc/self/{limits,oom_score_adj}
grep -E '^(Cap|Seccomp|NoNew|Sig[IB]|Umask)' /proc/self/status
cut -d ' ' -f 5,6 /proc/self/mountinfo | sort; env | sort
stat -c '%n %a %u %g' / /dev /dev/shm /etc/hosts /etc/hostname; df /dev/shm; nproc
set -- /proc/[0-9]*; echo $#; wc -l </proc/net/unix; cat /sys/fs/cgroup/{,pids/}pids.max 2>/dev/null
"""


@pytest.fixture
def node(new_node):
    return new_node(shards=1)


def waiting(node):
    """Return the names of the containers that wait for a create."""
    node.wait_until_settled()
    return {each.name for each in node.state.glob("containers/sandboxes/ready-*")}


def view(sandbox):
    """Return all that a new sandbox can see of itself, with its own name left out."""
    return sandbox.run_shell(LOOK).stdout.replace(sandbox.info().hostname, "NAME")


def network_of(sandbox):
    return sandbox.run_shell("readlink /proc/self/ns/net").stdout


def test_a_ready_made_sandbox_is_like_any_other_and_has_nothing_of_the_last(node):
    with node.run() as first:
        assert cgroup_name(node, first) == first.id
        expected = view(first)
    for _ in range(4):  # The first of these comes from a blank, and the others are spares.
        ready = waiting(node)
        with node.run() as sandbox:
            assert cgroup_name(node, sandbox) in ready
            assert view(sandbox) == expected
            assert sandbox.exec(["python3", "-c", LITTER]).exit_code == 0
            assert view(sandbox) != expected


def test_a_spare_takes_its_creates_own_name_variables_and_limits(node):
    for number in range(4):
        node.wait_until_settled()
        name, pids = f"host-{number}", 50 + number // 3
        with node.run(hostname=name, env={"N": str(number)}, pids_limit=pids) as sandbox:
            script = "hostname; cat /etc/hostname /sys/fs/cgroup/{,pids/}pids.max; echo $N"
            assert sandbox.run_shell(script).stdout.split() == [name, name, str(pids), str(number)]
            assert sandbox.exec(["getent", "hosts", name]).exit_code == 0


def test_a_network_namespace_that_was_never_used_is_used_again(new_node):
    node = new_node(shards=1, ready_made=False)
    with node.run() as first:
        name = network_of(first)
    node.wait_until_settled()
    with node.run() as second, node.run() as third:
        assert network_of(second) == name != network_of(third)


@pytest.mark.parametrize("use", NETWORK_USES.values(), ids=NETWORK_USES)
def test_one_that_was_used_is_not(new_node, use):
    node = new_node(shards=1, ready_made=False)
    with node.run() as first:
        expected = view(first)
        # Its number cannot go to a new namespace while it is held open.
        held = open(f"/proc/{aether_of(node, first)}/ns/net")  # noqa: SIM115
        name = network_of(first)
        assert first.exec(["python3", "-c", f"import socket; {use}"]).exit_code == 0
    node.wait_until_settled()
    with held, node.run() as second:
        assert network_of(second) != name
        assert view(second) == expected


def test_what_waits_is_bounded_and_goes_when_the_node_drains(node):
    node.run().stop()
    before = node.footprint()
    for pids in range(100, 112):
        for _ in range(2):
            node.run(pids_limit=pids).stop()
    assert len(waiting(node)) == 18
    assert node.footprint() == before


def test_nothing_is_made_ahead_if_that_is_turned_off(new_node):
    node = new_node(ready_made=False)
    for _ in range(3):
        node.run().stop()
    assert waiting(node) == set()


def test_a_create_passes_over_containers_that_have_died_waiting(node):
    for _ in range(2):
        node.run().stop()
    names = waiting(node)
    cgroups = [each for each in node_cgroups(node.id) if Path(each).name in names]
    pids = {pid for each in cgroups for pid in text_or_nothing(f"{each}/cgroup.procs").split()}
    assert len(pids) == len(names) == 4
    for pid in pids:
        os.kill(int(pid), signal.SIGKILL)
    wait_until(lambda: all("State:\tZ" in text_or_nothing(f"/proc/{pid}/status") for pid in pids))
    for sandbox in [node.run() for _ in range(5)]:
        assert sandbox.run_shell("echo fine").stdout == "fine\n"


def test_a_create_that_cannot_work_fails_in_the_same_way_each_time(node):
    node.run().stop()
    for _ in range(3):
        node.wait_until_settled()
        with pytest.raises(InvalidArgument, match="nobody-such"):
            node.run(init_user="nobody-such")


def test_a_layer_that_was_replaced_is_not_served_from_a_spare(node, tmp_path):
    for text in ("old", "new"):
        (tmp_path / "version").write_text(text)
        node.client.build_layer(tmp_path, "replaced")
        for _ in range(3):
            node.wait_until_settled()
            with node.run(layers=["replaced"]) as sandbox:
                assert sandbox.read_file("/version") == text.encode()
    node.client.remove_image("replaced")


def test_a_restart_adopts_the_ones_in_use_and_removes_the_others(node):
    for _ in range(2):
        node.run().stop()
    before = node.footprint()
    node.run().stop()
    names = waiting(node)
    sandbox = node.run()
    assert cgroup_name(node, sandbox) in names
    sandbox.write_file("/kept", b"kept")
    assert waiting(node)

    node.restart()
    assert waiting(node) == set()
    with node.client.attach(sandbox.id) as adopted:
        assert adopted.read_file("/kept") == b"kept"
        adopted.run_shell("sleep 900 &")
        assert adopted.stats().processes == 1
    after = node.footprint()
    assert (after["cgroups"], after["files"]) == (before["cgroups"], before["files"])


def test_a_waiting_container_does_not_hide_its_launchers_death(node):
    launchers = children(node.pid)
    node.run().stop()
    assert len(waiting(node)) == 2
    for pid in launchers:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(text_or_nothing(f"/proc/{pid}/cmdline") for pid in launchers))
    for _ in launchers:
        node.run(qos="latency_sensitive").stop()
