"""Tests swap, reclaim, admission and KSM, on nodes that are given little memory."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.memory import ksm
from dsec.memory.cgroup import read_numbers
from libdsec import DSecContainerRunArgs, NoCapacity, Unsupported
from support.capacity import create_briefly
from support.nodes import BIN, wait_until, write_config

MIB = 1 << 20
# For each line of input, it says whether its heap is as it was.
HOLDER = """import os, sys, zlib
heap = [os.urandom(1 << 12) * 16 for _ in range(16 * int(sys.argv[1]))]
sums = [*map(zlib.crc32, heap)]
print(True, flush=True)
for _ in sys.stdin:
    print(sums == [*map(zlib.crc32, heap)], flush=True)"""
HOG = ["python3", "-c", "import sys; b'x' * (int(sys.argv[1]) << 20)"]
pytestmark = pytest.mark.timeout(600)


def start(node, timeout=None, **args):
    return node.client.run_container(DSecContainerRunArgs("debian", **args), timeout)


def hold(sandbox, megabytes):
    process = sandbox.spawn(["python3", "-c", HOLDER, str(megabytes)])
    assert process.stdout.readline() == b"True\n"
    return process


def is_intact(process):
    process.write("\n")
    return process.stdout.readline() == b"True\n"


def host_has_swap():
    return bool(read_numbers(Path("/proc/meminfo"))["SwapTotal"])


needs_no_swap = pytest.mark.skipif(host_has_swap(), reason="this host has a swap device")


def test_a_pause_frees_the_heap_and_a_restart_keeps_the_pause(new_node):
    node = new_node(swap_mb=256)
    sandbox = start(node)
    process = hold(sandbox, 100)
    timed = sandbox.spawn(["sleep", "900"], timeout=900)
    before = sandbox.stats().memory_bytes
    paused = sandbox.pause()
    assert paused.note is None and paused.freed_bytes > 0.9 * before > 90 * MIB
    assert sandbox.stats().swapped_bytes > 95 * MIB and node.client.node_load().swapped_bytes
    node.restart()
    sandbox = node.client.attach(sandbox.id)
    assert sandbox.info().state == "paused" and sandbox.stats().memory_bytes < 0.1 * before
    sandbox.resume()
    assert sandbox.stats().memory_bytes > 90 * MIB
    assert is_intact(sandbox.attach_process(process.id, stdout_offset=process.stdout.offset))
    assert timed.id in [each.id for each in sandbox.processes()]
    # The mounts of the daemon that turned it on have gone, so the kernel may omit the path's start.
    path_ending = f"/{node.state.parent.name}/state/swap"
    assert path_ending in Path("/proc/swaps").read_text()
    node.stop()
    assert path_ending not in Path("/proc/swaps").read_text()
    assert not (node.state / "swap").exists()


@needs_no_swap
def test_without_swap_a_pause_says_so(sandbox, dsecctl):
    process = hold(sandbox, 20)
    paused = sandbox.pause()
    assert "no free swap" in paused.note and paused.resident_bytes > 20 * MIB
    assert "no free swap" in dsecctl("pause", sandbox.id).stderr
    assert is_intact(process)


def test_swap_is_no_way_round_a_limit(new_node):
    sandbox = start(new_node(swap_mb=256), memory_limit_mb=64)
    sandbox.pause()
    assert sandbox.exec([*HOG, "100"]).outcome == "out_of_memory"


@pytest.mark.parametrize(
    "spared", [2, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.alone])]
)
def test_the_longest_idle_goes_first_and_none_is_frozen(new_node, spared):
    """On a busy disk, the first may give too slowly, so that the second has to give as well."""
    node = new_node(memory_mb=400, swap_mb=512)
    sandboxes = [start(node) for _ in range(4)]
    processes = [hold(sandbox, 91) for sandbox in sandboxes]
    wait_until(lambda: sandboxes[0].stats().swapped_bytes > 10 * MIB)
    assert sandboxes[0].stats().swapped_bytes > 2 * sandboxes[spared].stats().swapped_bytes
    assert {each.info().state for each in sandboxes} == {"running"}
    assert all(map(is_intact, processes))


@pytest.mark.slow
def test_heaps_of_twice_the_node_all_finish(new_node):
    node = new_node(memory_mb=200, swap_mb=768)
    processes = [hold(start(node, timeout=120), 50) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(is_intact, processes * 2))
    for process in processes:
        process.close_stdin()
    assert {(r.exit_code, r.oom_kills) for r in (each.wait() for each in processes)} == {(0, 0)}


@needs_no_swap
def test_a_full_node_queues_creates_and_admits_jobs_round_robin(new_node):
    node = new_node(memory_mb=200)
    holder = start(node)
    hold(holder, 165)
    wait_until(lambda: node.client.node_load().available_bytes < 32 * MIB)
    with pytest.raises(NoCapacity, match="short of memory"):
        create_briefly(node.client, DSecContainerRunArgs("debian"))
    with ThreadPoolExecutor() as pool:
        many = pool.submit(node.client.create_many, [DSecContainerRunArgs("debian", job="a")] * 20)
        wait_until(lambda: node.client.node_load().waiting == 20)
        one = pool.submit(start, node, job="b")
        wait_until(lambda: node.client.node_load().waiting == 21)
        holder.stop()
    assert len({each.id for each in [one.result(), *many.result()]}) == 21
    assert "b" in [each.job for each in node.client.list()[:12]]
    assert node.client.node_load().waiting == 0


def test_more_memory_than_there_is_is_refused(scratch):
    command = [BIN / "dsecd", "--config", write_config(directory := scratch(), memory_mb=1 << 30)]
    done = subprocess.run([*command, "--socket", directory / "s"], capture_output=True, timeout=120)
    assert b"memory_mb is more than" in done.stderr


def test_equal_pages_merge_only_where_asked(new_node, create):
    def settings():
        return [(ksm.DIRECTORY / name).read_text() for name in ("run", "pages_to_scan")]

    def merged(sandbox, process):
        shown = sandbox.exec(["grep", "KSM:", f"/proc/{process.pid}/smaps_rollup"]).stdout
        return int(shown.split()[1])

    with pytest.raises(Unsupported, match="ksm = true"):
        create(ksm=True)
    if [*map(int, re.findall(r"\d+", os.uname().release)[:2])] < [6, 7]:  # as on Debian 12
        with pytest.raises(AssertionError, match=r"ksm needs Linux 6\.7"):
            new_node(ksm=True)
        return
    before = settings()
    node = new_node(ksm=True)
    script = "import mmap, random; x = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE); random.seed(0)\n"
    script += "x.write(random.randbytes(8 << 20)); print(id(x), hash('a'))"
    argv = ["python3", "-uc", f"{script}; input()"]
    sandboxes = [start(node, ksm=True, ksm_fixed_layout=True) for _ in range(2)]
    sandboxes += [start(node, ksm=True), start(node)]
    processes = [sandbox.spawn(argv) for sandbox in sandboxes]
    first, second, *others = (each.stdout.readline() for each in processes)
    assert first == second and len({first, *others}) == 3
    wait_until(
        lambda: all(merged(*pair) > 7000 for pair in [*zip(sandboxes, processes, strict=True)][:3]),
        120,
    )
    assert merged(sandboxes[3], processes[3]) == 0
    assert node.client.node_load().merged_bytes > 14 * MIB
    joins = "import mmap; mmap.mmap(-1, 4096).madvise(mmap.MADV_MERGEABLE)"
    assert "Invalid argument" in sandboxes[3].exec(["python3", "-c", joins]).stderr
    joins = "import ctypes; print(ctypes.CDLL(None).prctl(67, 1, 0, 0, 0))"
    assert sandboxes[3].exec(["python3", "-c", joins]).stdout == "-1\n"
    node.restart()
    assert settings()[0] == "1\n"
    node.stop()
    assert settings() == before
