"""Tests VMs under KVM. They run only when named, or by `tools/dev lab --kvm`."""

import os

import pytest

from dsec.tools.bench.cases.vms import ask, copy_of, keeper
from support.nodes import qemu_of, text_or_nothing, wait_until
from support.trees import shell

CLOCKS = "cat /sys/devices/system/clocksource/clocksource0/available_clocksource"


def assert_runs_under_kvm(sandbox):
    assert not sandbox.info().is_emulated
    assert "kvm-clock" in shell(sandbox, CLOCKS)


def test_doctor_starts_qemu_with_kvm(dsecctl):
    assert "VMs: QEMU starts with KVM" in dsecctl("doctor", timeout=600).stdout


def test_a_microvm_is_paused_forked_saved_and_restored(node, guest_kernel):
    with node.microvm(memory_limit_mb=256) as sandbox:
        assert_runs_under_kvm(sandbox)
        process = keeper(sandbox, 4)
        total = ask(process, "sum")[1]
        with sandbox.fork(1, processes=True)[0] as fork:
            assert ask(copy_of(process.id, fork), "sum") == (1, total)
        sandbox.pause()
        wait_until(lambda: qemu_of(node, sandbox) is None, 120)
        sandbox.save("under-kvm")
        assert ask(process, "sum") == (1, total)
    with node.client.restore("under-kvm") as restored:
        assert_runs_under_kvm(restored)
        assert ask(copy_of(process.id, restored), "sum") == (1, total)


def test_a_guest_reads_more_cold_layer_data_than_it_has_memory(node, guest_kernel, scratch):
    """QEMU's limit is 512 MiB above the guest's memory, so the layer is larger than that too."""
    directory = scratch()
    block = os.urandom(1 << 20)
    with (directory / "data").open("wb") as data:
        for _ in range(1024):
            data.write(block)
    node.client.build_layer(directory, "cold", at="/cold")
    (directory / "data").unlink()
    touch_each_page = """python3 -c 'import mmap
file = open("/cold/data", "rb")
data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print(sum(data[::4096]))'"""
    with node.microvm(memory_limit_mb=256, layers=["cold"]) as sandbox:
        assert_runs_under_kvm(sandbox)
        result = sandbox.run_shell(touch_each_page)
        assert (result.exit_code, result.stdout) == (0, f"{1024 * sum(block[::4096])}\n")
        status = text_or_nothing(f"/proc/{qemu_of(node, sandbox)}/status")
        assert int(status.split("RssAnon:")[1].split()[0]) < 400 << 10
        assert sandbox.info().platform_faults == []


@pytest.mark.timeout(2400)
def test_a_full_vm_boots(node, system_disk):
    with node.vm(memory_limit_mb=512) as system:
        assert_runs_under_kvm(system)
        assert shell(system, "cat /proc/1/comm") == "systemd\n"
