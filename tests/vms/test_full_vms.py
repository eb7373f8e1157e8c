"""A full VM boots a whole Debian from its own disk."""

import struct

import pytest

from dsec.tools.bench.cases.vms import ask, copy_of, keeper
from libdsec import InvalidArgument, NotFound, Unsupported
from support.nodes import wait_until
from support.trees import shell

pytestmark = [pytest.mark.timeout(600), pytest.mark.slow]
POINTER = """
import re, struct
name = re.search(r"(?s)Virtio Tablet.*?(event\\d+)", open("/proc/bus/input/devices").read())[1]
with open(f"/dev/input/{name}", "rb", 0) as device:
    print(flush=True)
    while True:
        print(*struct.unpack("16xHHi", device.read(24)), flush=True)
"""


@pytest.fixture
def system(node, system_disk):
    with node.vm() as sandbox:
        yield sandbox


def test_a_full_vm_boots_with_systemd_and_writes_only_to_its_own_disk(node, system):
    assert shell(system, "cat /proc/1/comm; systemctl is-active getty@tty1; touch /mine") == (
        "systemd\nactive\n"
    )
    with node.vm() as other:
        assert other.exec(["test", "-e", "/mine"]).exit_code == 1


@pytest.mark.thorough
def test_keys_pointer_and_screen(system):
    before = system.screenshot()
    assert before.startswith(b"\x89PNG") and min(struct.unpack(">II", before[16:24])) >= 400
    wait_until(lambda: system.run_shell("pgrep -t tty1 -x bash").stdout)
    system.type_text("mistake")
    system.press_keys("ctrl", "u")
    system.type_text("echo 'Ab_1 $#|~' >/typed\n")
    assert wait_until(lambda: system.run_shell("cat /typed").stdout) == "Ab_1 $#|~\n"
    assert system.screenshot() != before

    events = system.spawn(["python3", "-c", POINTER]).stdout
    events.readline()
    system.point(0.5, 1, "click", "right")
    wanted = {b"3 0 16384\n", b"3 1 32767\n", b"1 273 1\n", b"1 273 0\n"}
    while wanted:
        wanted.discard(events.readline())
    for call in (
        lambda: system.type_text("€"),
        lambda: system.press_keys("hyper"),
        lambda: system.point(2, 0),
    ):
        with pytest.raises(InvalidArgument):
            call()


@pytest.mark.thorough
def test_a_fork_and_a_saved_copy_have_its_processes(client, system):
    process = keeper(system, 4)
    total = ask(process, "sum")[1]
    system.save("whole")
    restored = client.restore("whole")
    for copy in (restored, *restored.fork(1, processes=True), *system.fork(1, processes=True)):
        with copy:
            assert ask(copy_of(process.id, copy), "sum") == (1, total)


@pytest.mark.thorough
def test_without_aether_and_by_uefi_it_has_its_console_and_ports(node, system_disk):
    with node.vm(aether=False, firmware="uefi", memory_limit_mb=512) as sandbox:
        wait_until(lambda: b"root@" in sandbox.read_console(), 400)
        sandbox.write_console("python3 -m http.server -d /sys/firmware 8000\n")
        wait_until(lambda: b"Serving HTTP" in sandbox.read_console(), 100)
        sandbox.pause()
        assert b"efi/" in sandbox.http("GET", 8000).body
        assert sandbox.screenshot().startswith(b"\x89PNG")
        with pytest.raises(Unsupported, match="no aether"):
            sandbox.run_shell("true")


def test_what_a_full_vm_cannot_do_is_refused(node, system):
    for call in (
        lambda: system.pack_diff("x"),
        lambda: system.verify("true", paths=["/srv"]),
        lambda: node.vm(layers=["debian"]),
        lambda: node.vm(aether=False, env={"A": "b"}),
    ):
        with pytest.raises(Unsupported):
            call()
    with pytest.raises(InvalidArgument, match="disk.qcow2"):
        node.vm("debian")
    with pytest.raises(NotFound):
        node.vm("none")
