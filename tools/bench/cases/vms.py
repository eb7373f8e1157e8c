"""The cases on microVMs. Their peers are microVMs too, with the feature in question off."""

import contextlib
import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsec.dsecd._native import lib
from dsec.dsecd.config import node_config
from dsec.isolation.vm.process import HANDED_BASE
from dsec.memory.cgroup import read_numbers
from dsec.tools.bench import disk
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, run_rounds
from dsec.tools.harness.nodes import daemon
from libdsec import DSecMicroVMRunArgs, Unavailable
from libdsec.sync import DSecClient, Process, Sandbox

MIB = 1 << 20
_COUNT = 8
_DATA_BYTES = 200_000_000
_HEAP_MB = 512
_IDLE_S = 60
_LAYER = "dsec-bench-data"
_SAVED = "dsec-bench-saved"
_READ = ["dd", "if=/data/noise", "of=/dev/null", "bs=1M"]
# A program with a random heap, by which a copy of a VM can be checked. It answers each line with
# the number of lines before it and a checksum, which covers the heap only if the line is "sum".
# The line "free" makes it drop the heap.
KEEPER = """import hashlib, random, sys
heap = [random.randbytes(1 << 20) for _ in range(int(sys.argv[1]))]
for count, line in enumerate(sys.stdin):
    if line == "free\\n":
        heap.clear()
    total = hashlib.md5()
    for part in heap if line == "sum\\n" else ():
        total.update(part)
    print(count, total.hexdigest(), flush=True)"""


def keeper(sandbox: Sandbox, megabytes: int) -> Process:
    """Start the program `KEEPER`, with a heap of this size."""
    return sandbox.spawn(["python3", "-c", KEEPER, str(megabytes)])


def ask(process: Process, line: str = "") -> tuple[int, bytes]:
    """Send `KEEPER` a line, and return its count of earlier lines and its checksum."""
    process.write(f"{line}\n")
    count, total = process.stdout.readline().split()
    return int(count), total


def copy_of(process_id: str, sandbox: Sandbox) -> Process:
    """Attach to `KEEPER` in a copy of its VM, and skip the one answer that it gave before."""
    process = sandbox.attach_process(process_id)
    process.stdout.readline()
    return process


def _require(condition: bool) -> None:
    if not condition:
        raise Unavailable("a copy of a VM did not go on as it should")


def _start(bench: Bench, client: DSecClient, **more: Any) -> Sandbox:
    args = DSecMicroVMRunArgs(bench.args.container_image, memory_limit_mb=1024, **more)
    return client.run_microvm(args)


def _figures(name: str, description: str, figures: dict[str, float]) -> list[dict[str, Any]]:
    """Return a case's result that has only figures, and no samples."""
    return [{"name": name, "description": description, "rows": [], "figures": figures}]


@contextlib.contextmanager
def _noise(bench: Bench, size: int) -> Iterator[list[str]]:
    """Store and cache a layer of `size` random bytes, and yield it as a list of layers."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
        Path(directory, "noise").write_bytes(os.urandom(size))
        digest = bench.blocking_client.build_layer(directory, _LAYER, at="/data").digest
    try:
        bench.blocking_client.fetch_image(digest)
        yield [digest]
    finally:
        bench.blocking_client.remove_image(_LAYER)


def _watch(work: Future[Any], measure: Callable[[], int]) -> list[float]:
    """Call `measure` ten times a second until `work` is done, and return the readings in MiB."""
    readings = [measure() / MIB]
    while not work.done():
        time.sleep(0.1)
        readings.append(measure() / MIB)
    work.result()
    return readings


async def start(bench: Bench) -> list[dict[str, Any]]:
    """Time a microVM's start from a template, beside a cold boot."""

    def starting(client: DSecClient) -> Sampler:
        async def sample() -> float:
            with _noise(bench, MIB) as layers:
                began = time.perf_counter()
                with _start(bench, client, layers=layers) as sandbox:
                    check(sandbox.exec(COMMAND))
                    return time.perf_counter() - began

        return sample

    with daemon(bench.scratch, vm_templates=False) as cold:
        clients = {"from a template": bench.blocking_client, "cold boot": cold.client}
        samplers = {name: starting(client) for name, client in clients.items()}
        samples = await run_rounds(samplers, max(1, bench.samples // 20), warm_up=1)
    description = "a microVM on a new stack of layers, until `sh -c true` has run"
    return [summarise("vm-start", description, "cold boot", samples)]


def _forget_cached_layers() -> None:
    """Drop the node's cached layers from the host's page cache."""
    cache = Path(node_config.with_storage(node_config.load(None), None).cache_dir or "")
    disk.sync(cache)
    for path in cache.glob("*.erofs"):
        # Another daemon that shares the cache may have evicted it.
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def dax(bench: Bench) -> list[dict[str, Any]]:
    """Measure the host memory that DAX saves over virtio-blk, when microVMs read the same layer."""

    def in_use() -> int:
        """Return the bytes in use, less a constant. Only differences are used."""
        return -read_numbers(Path("/proc/meminfo"))["MemFree"] << 10

    def read(device: str) -> Sandbox:
        sandbox = _start(bench, bench.blocking_client, layers=layers, layer_device=device)
        check(sandbox.exec(_READ))
        return sandbox

    peaks: dict[str, list[float]] = {"pmem": [], "blk": []}
    with _noise(bench, _DATA_BYTES) as layers, ThreadPoolExecutor(_COUNT + 1) as pool:
        read("pmem").stop()  # its template is there from now on
        for device in [*peaks] * bench.bursts:
            await bench.wait_for_teardown()
            _forget_cached_layers()
            time.sleep(2)
            work = pool.submit(lambda each: [*pool.map(read, [each] * _COUNT)], device)
            readings = _watch(work, in_use)
            peaks[device].append(max(readings) - readings[0])
            for each in work.result():
                each.stop()
    shared, copied = map(statistics.median, peaks.values())
    figures = {"MiB with DAX": shared, "MiB with virtio-blk": copied}
    description = f"the host's peak memory, cached files included, as {_COUNT} read the same 200 MB"
    return _figures("vm-dax", description, figures | {"% saved": 100 - 100 * shared / copied})


async def balloon(bench: Bench) -> list[dict[str, Any]]:
    """Measure a microVM's mean memory with no balloon, with one, and with DAMON too."""
    kinds: dict[str, dict[str, object]] = {
        "no balloon": {"vm_balloon": False},
        "the balloon alone": {"vm_reclaim_after_s": 86400},
        "the balloon and DAMON": {"vm_reclaim_after_s": 10},
    }

    def work(sandbox: Sandbox) -> None:
        check(sandbox.exec(_READ))
        check(sandbox.exec(["python3", "-c", f"b'x' * {_DATA_BYTES}"]))
        time.sleep(min(_IDLE_S, bench.samples))

    def mean(settings: dict[str, object]) -> float:
        with daemon(bench.scratch, **settings) as node, ThreadPoolExecutor() as pool:
            sandbox = _start(bench, node.client, layers=layers, layer_device="blk")
            measure = lambda: sandbox.stats(disk=False).memory_bytes  # noqa: E731
            return statistics.mean(_watch(pool.submit(work, sandbox), measure))

    with _noise(bench, _DATA_BYTES) as layers:
        # So that the host's own copy of the layer is charged to none of them.
        with _start(bench, bench.blocking_client, layers=layers) as first:
            check(first.exec(_READ))
        figures = {f"mean MiB with {name}": mean(settings) for name, settings in kinds.items()}
    without, _, with_both = figures.values()
    description = "a microVM reads 200 MB from virtio-blk, fills and frees 200 MB, and idles"
    return _figures(
        "vm-balloon", description, figures | {"% saved": 100 - 100 * with_both / without}
    )


def _qemu_of(sandbox: Sandbox) -> Path:
    """Return the directory in /proc of a VM's QEMU."""
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_qemu = (directory / "comm").read_text().startswith("qemu")
            if is_qemu and sandbox.id in (directory / "cgroup").read_text():
                return directory
    raise Unavailable("a VM has no QEMU")


async def fork(bench: Bench) -> list[dict[str, Any]]:
    """Measure forks of a running microVM, and check that none can change the memory they share."""

    def private_mib(sandbox: Sandbox) -> float:
        lines = (_qemu_of(sandbox) / "smaps_rollup").read_text().splitlines()
        return sum(int(line.split()[1]) for line in lines if line.startswith("Private_")) / 1024

    def shared_memory() -> bytes:
        with (_qemu_of(forks[0]) / f"fd/{lib.HANDOVER_FIRST_FD + HANDED_BASE}").open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with _start(bench, bench.blocking_client, job="forks") as parent, ThreadPoolExecutor() as pool:
        process = keeper(parent, 128)
        total = ask(process, "sum")[1]
        began = time.perf_counter()
        forks = parent.fork(_COUNT, processes=True)
        copies = [copy_of(process.id, each) for each in forks]
        _require([count for count, _ in pool.map(ask, copies)] == [1] * _COUNT)
        figures = {"ms until all have replied": 1000 * (time.perf_counter() - began)}
        figures["most private MiB at the first reply"] = max(map(private_mib, forks))
        before = shared_memory()
        _require({*pool.map(ask, copies, ["sum"] * _COUNT)} == {(2, total)})
        for each in copies[1:]:
            ask(each, "free")
        time.sleep(min(20, bench.samples))  # for their balloons to report it
        _require(shared_memory() == before and ask(copies[0], "sum") == (3, total))
        bench.blocking_client.stop_job("forks")
    return _figures("vm-fork", f"{_COUNT} forks of a program that holds 128 MiB", figures)


async def restore(bench: Bench) -> list[dict[str, Any]]:
    """Measure the save of a microVM, and its restore on nodes whose caches are empty."""
    with _start(bench, bench.blocking_client) as sandbox:
        process = keeper(sandbox, _HEAP_MB)
        total = ask(process, "sum")[1]
        began = time.perf_counter()
        sandbox.save(_SAVED)
        figures = {"seconds to save": time.perf_counter() - began}
    try:
        # The first restore records the prefetch list. It skips the checksum, which would put all
        # of the memory in that list. So a third restore, with no list, verifies the checksum.
        for name in ("the first", "the next, with its prefetch list", "one more, with none"):
            cache = tempfile.mkdtemp(dir=bench.scratch)
            with daemon(bench.scratch, cache_dir=cache, lazy_load=True) as node:
                if name.endswith("none"):
                    node.client.forget_prefetch(_SAVED)
                began = time.perf_counter()
                with node.client.restore(_SAVED) as copy:
                    again = copy_of(process.id, copy)
                    _require(ask(again)[0] == 1)
                    figures[f"{name}: ms until it replies"] = 1000 * (time.perf_counter() - began)
                    layers = node.client.inspect_image(_SAVED).layers
                    fetched = [each.cached_bytes / MIB for each in layers]
                    figures[f"{name}: MiB fetched by then"] = sum(fetched)
                    figures[f"{name}: of those, its memory and disks"] = fetched[-1]
                    if name != "the first":
                        _require(ask(again, "sum") == (2, total))
                time.sleep(2)  # for its list to be published
    finally:
        bench.blocking_client.remove_image(_SAVED)
    description = f"daemons with empty caches restore a microVM whose program holds {_HEAP_MB} MiB"
    return _figures("vm-restore", description, figures)
