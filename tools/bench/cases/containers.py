"""The cases on making, using and stopping containers."""

import asyncio
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsec.tools.bench import peers
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.compare import BLOCKS
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import SLEEP, Bench, Sampler, check, run_rounds, timed
from libdsec import DSecError, Sandbox

_WRITER = """
import sys, time
end = time.monotonic() + 600
while time.monotonic() < end:
    with open(sys.argv[1], "wb") as file:
        for _ in range(512):
            file.write(bytes(1 << 20))
"""


async def lifecycle(bench: Bench) -> list[dict[str, Any]]:
    """Time a container's whole life: a create, one command and a stop."""

    async def dsec() -> float:
        started = time.perf_counter()
        async with await bench.client.run_container(bench.args) as sandbox:
            check(await sandbox.exec(COMMAND))
        elapsed = time.perf_counter() - started
        await bench.wait_for_teardown()
        return elapsed

    samplers: dict[str, Sampler] = {"dsec": dsec}
    samplers |= {f"{name} run": timed(r.run) for name, r in bench.runtimes("life").items()}
    if bubblewrap := peers.bubblewrap(bench.root):
        samplers["bubblewrap"] = timed(lambda: peers.spawn(bubblewrap))
    samples = await run_rounds(samplers, bench.samples)
    return [summarise("lifecycle", "create, run `sh -c true`, stop", "crun run", samples)]


async def _execute_in_one(bench: Bench, rounds: int) -> dict[str, list[float]]:
    """Sample commands in one new sandbox, beside a bare spawn."""
    async with await bench.client.run_container(bench.args) as sandbox:
        same = bench.blocking_client.attach(sandbox.id)

        async def dsec() -> float:
            started = time.perf_counter()
            check(await sandbox.exec(COMMAND))
            return time.perf_counter() - started

        samplers: dict[str, Sampler] = {
            "dsec": dsec,
            "dsec, blocking client": timed(lambda: check(same.exec(COMMAND))),
            "posix_spawn": timed(lambda: peers.spawn(COMMAND)),
        }
        return await run_rounds(samplers, rounds)


async def execute(bench: Bench) -> list[dict[str, Any]]:
    """Time a command in a live sandbox.

    The samples are taken in blocks that lie apart in time, each in a new sandbox, so that no single
    moment decides the case.
    """
    samples = defaultdict[str, list[float]](list)
    blocks = min(BLOCKS, bench.samples)
    with contextlib.ExitStack() as stack:
        # These are many times slower and disturb what follows them, so they get their own rounds.
        slow = {}
        for name, runtime in bench.runtimes("exec", SLEEP).items():
            runtime.start()
            stack.callback(runtime.delete)
            slow[f"{name} exec"] = timed(runtime.exec)
        for first in range(blocks):
            rounds = len(range(first, bench.samples, blocks))
            block = await _execute_in_one(bench, 5 * rounds)
            await bench.wait_for_teardown()
            for name, times in (block | await run_rounds(slow, rounds)).items():
                samples[name] += times
    return [summarise("exec", "`sh -c true` in a live sandbox", "posix_spawn", samples)]


def _busy_seconds() -> float:
    """Return the CPU time that the whole machine has used since it booted."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def _main_thread_cpu_seconds(pid: int) -> float:
    times = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")


class _IdleDetector:
    """Finds when the kernel has finished the teardown that it defers after containers end."""

    was_never_idle = False

    def wait(self) -> float:
        """Wait for the first nearly idle 0.1 s, and return the time at which it began.

        If there is none in 15 s, return the time of the call, and never wait again.
        """
        called = time.perf_counter()
        if self.was_never_idle:
            return called
        for _ in range(150):
            moment = time.perf_counter()
            busy = _busy_seconds()
            time.sleep(0.1)
            if _busy_seconds() - busy <= 0.025:
                return moment
        self.was_never_idle = True
        return called


async def burst(bench: Bench) -> list[dict[str, Any]]:
    """Time many containers' lives, all asked for at once, until the machine is idle again."""
    ready: list[float] = []
    idle = _IdleDetector()
    daemon = (await bench.client.node_info()).pid
    threads = {"the daemon's main thread": daemon, "the client": os.getpid()}
    costs: dict[str, list[float]] = {name: [] for name in threads}

    async def use(sandbox: Sandbox | DSecError) -> None:
        if isinstance(sandbox, DSecError):
            raise sandbox
        async with sandbox:
            check(await sandbox.exec(COMMAND))

    async def create_and_use() -> None:
        await use(await bench.client.run_container(bench.args))

    async def each_when_ready() -> float:
        before = {name: _main_thread_cpu_seconds(pid) for name, pid in threads.items()}
        started = time.perf_counter()
        await asyncio.gather(*(create_and_use() for _ in range(bench.burst_size)))
        await bench.wait_for_teardown()
        for name, pid in threads.items():
            costs[name].append((_main_thread_cpu_seconds(pid) - before[name]) / bench.burst_size)
        return idle.wait() - started

    async def all_alive() -> float:
        started = time.perf_counter()
        sandboxes = await bench.client.create_many([bench.args] * bench.burst_size)
        ready.append(time.perf_counter() - started)
        await asyncio.gather(*map(use, sandboxes))
        await bench.wait_for_teardown()
        return idle.wait() - started

    def by_workers(jobs: list[Callable[[], None]]) -> Sampler:
        """Make a sampler that shares a burst out among threads, with one for each job."""

        async def sample() -> float:
            tickets = itertools.count()

            def work(job: Callable[[], None]) -> None:
                while next(tickets) < bench.burst_size:
                    job()

            started = time.perf_counter()
            with ThreadPoolExecutor(len(jobs)) as pool:
                list(pool.map(work, jobs))
            return idle.wait() - started

        return sample

    workers = [bench.runtimes(f"burst{number}") for number in range(len(os.sched_getaffinity(0)))]
    samplers: dict[str, Sampler] = {"dsec": each_when_ready, "dsec, all alive first": all_alive}
    for name in workers[0]:
        samplers[f"{name} run"] = by_workers([worker[name].run for worker in workers])
    if bubblewrap := peers.bubblewrap(bench.root):
        samplers["bubblewrap"] = by_workers([lambda: peers.spawn(bubblewrap)] * len(workers))
    idle.wait()
    samples = await run_rounds(samplers, bench.bursts, warm_up=0)
    samples["dsec, only until all are ready"] = ready
    description = (
        f"{bench.burst_size} sandboxes are asked for at once, run `sh -c true` and are torn down; "
        f"the peers use {len(workers)} workers"
    )
    if idle.was_never_idle:
        description += ". NOT VALID: the machine was busy with other work"
    case = summarise("burst", description, "crun run", samples, bench.burst_size)
    figures = {f"{k}: CPU ms for each": 1e3 * statistics.median(v) for k, v in costs.items()}
    return [case | {"is_valid": not idle.was_never_idle, "figures": figures}]


async def stop(bench: Bench) -> list[dict[str, Any]]:
    """Time the stop of a live container, on an idle disk and then beside a heavy writer."""
    crun = bench.runtimes("stop", SLEEP)["crun"]

    async def dsec() -> float:
        sandbox = await bench.client.run_container(bench.args)
        await sandbox.write_file("/tmp/changed", b"x")
        started = time.perf_counter()
        await sandbox.stop()
        elapsed = time.perf_counter() - started
        await bench.wait_for_teardown()
        return elapsed

    async def delete() -> float:
        crun.start()
        return await timed(crun.delete)()

    samplers: dict[str, Sampler] = {"dsec": dsec, "crun delete": delete}
    rounds = max(1, bench.samples // 4)
    idle = await run_rounds(samplers, rounds)
    with subprocess.Popen([sys.executable, "-c", _WRITER, bench.scratch / "written"]) as writer:
        try:
            await asyncio.sleep(1)
            busy = await run_rounds(samplers, rounds)
        finally:
            writer.kill()
    beside = "the same, while another process rewrites 512 MiB on the same disk without pause"
    return [
        summarise("stop", "stop a live sandbox that has changed a file", "crun delete", idle),
        summarise("stop beside a writer", beside, "crun delete", busy),
    ]
