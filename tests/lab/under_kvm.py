"""Tests VMs under KVM. They run only when named, or by `tools/dev lab --kvm`."""

import pytest

from dsec.isolation.vm.qemu import Hardware
from dsec.tools.bench.cases.vms import ask, copy_of, keeper
from lab.stores import COLD_MB
from support.nodes import qemu_of, text_or_nothing, wait_until
from support.trees import shell

CLOCKS = "cat /sys/devices/system/clocksource/clocksource0/available_clocksource"


@pytest.fixture(scope="module")
def node(start_node):
    """Return a node that has its layers whole, as one with a store of its own has by default."""
    with start_node() as node:
        yield node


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


def test_a_guest_reads_more_cold_layer_data_than_it_has_memory(node, guest_kernel):
    """The layer has not been read since the lab booted, and is larger than QEMU's limit too."""
    touch_each_page = """python3 -c 'import mmap
file = open("/cold/data", "rb")
print(sum(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[::4096]))'"""
    assert Hardware(192 << 20, 1, True, "kernel").max_host_bytes < COLD_MB << 20
    with node.microvm(memory_limit_mb=192, layers=["cold"]) as sandbox:
        assert_runs_under_kvm(sandbox)
        assert shell(sandbox, touch_each_page) == shell(sandbox, "cat /cold/sum")
        status = text_or_nothing(f"/proc/{qemu_of(node, sandbox)}/status")
        assert int(status.split("RssAnon:")[1].split()[0]) < 256 << 10
        assert sandbox.info().platform_faults == []


@pytest.mark.timeout(2400)
def test_a_full_vm_boots(node, system_disk):
    with node.vm(memory_limit_mb=512) as system:
        assert_runs_under_kvm(system)
        assert shell(system, "cat /proc/1/comm") == "systemd\n"
