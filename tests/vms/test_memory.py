"""Guests give memory back."""

from pathlib import Path

import pytest

from support.nodes import qemu_of, wait_until
from support.trees import shell

MIB = 1 << 20
CACHE = "head -c {}M /dev/zero >/file; sync"


@pytest.mark.thorough
def test_damon_gives_up_cached_files_that_go_unused(new_node):
    sandbox = new_node(vm_reclaim_after_s=2).microvm(memory_limit_mb=512)
    shell(sandbox, CACHE.format(200))
    wait_until(lambda: int(shell(sandbox, "grep ^Cached: /proc/meminfo").split()[1]) < 60_000, 90)
    assert shell(sandbox, "cmp -n 200M /file /dev/zero") == ""


@pytest.mark.timeout(240)
@pytest.mark.thorough
def test_a_node_that_is_short_takes_an_idle_guests_cache(new_node):
    node = new_node(memory_mb=1024)
    idle = node.microvm(memory_limit_mb=512)
    shell(idle, CACHE.format(400))
    assert idle.stats().memory_bytes > 400 * MIB
    grow = "import time\nheap = []\nfor _ in range(70): heap += [b'x' * 10**7]; time.sleep(.15)"
    assert node.run().exec(["python3", "-c", grow]).exit_code == 0
    assert shell(idle, "cmp -n 20M /file /dev/zero") == ""


@pytest.mark.thorough
def test_only_the_vms_that_ask_are_merged(new_node):
    def merged(sandbox):
        return int(Path(f"/proc/{qemu_of(node, sandbox)}/ksm_merging_pages").read_text()) << 12

    node = new_node(ksm=True)
    asked, other = (node.microvm(memory_limit_mb=512, ksm=each) for each in (True, False))
    for each in (asked, other):
        shell(each, "tr '\\0' x </dev/zero | head -c 40M >/dev/shm/same")
    wait_until(lambda: merged(asked) > 35 * MIB, 90)
    assert merged(other) == 0
