"""The cases on making, using and stopping containers."""

import asyncio
import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dsec.tools.bench import machine_time, peers
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.compare import BLOCKS
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import (
    SLEEP,
    Bench,
    Sampler,
    check,
    cpu_seconds_of,
    run_rounds,
    timed,
    wait_until_settled,
)
from dsec.tools.harness.nodes import daemon
from libdsec import DSecClient, DSecError, Sandbox

_WORKERS_PER_CORE = (1, 2, 4, 8)
_TRIAL_RUNS_PER_CORE = 100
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
    with daemon(bench.scratch, ready_made=False) as other:
        async with DSecClient(other.client.address) as plain:
            return await lives(bench, {"dsec": bench.client, "dsec, ready_made = false": plain})


async def lives(bench: Bench, clients: dict[str, DSecClient]) -> list[dict[str, Any]]:
    """Time a container's whole life on each of these daemons, and under the peers."""

    def life(client: DSecClient) -> Sampler:
        async def sample() -> float:
            started = time.perf_counter()
            async with await client.run_container(bench.args) as sandbox:
                check(await sandbox.exec(COMMAND))
            elapsed = time.perf_counter() - started
            await wait_until_settled(client)
            return elapsed

        return sample

    samplers = {name: life(client) for name, client in clients.items()}
    samplers |= {f"{name} run": timed(r.run) for name, r in bench.runtimes("life").items()}
    if bubblewrap := peers.bubblewrap(bench.root):
        samplers["bubblewrap"] = timed(lambda: peers.spawn(bubblewrap))
    samples = await run_rounds(samplers, bench.samples)
    figures = await machine_time.costs(samplers, bench.samples // 2 + 1)
    case = summarise("lifecycle", "create, run `sh -c true`, stop", "crun run", samples)
    return [case | {"figures": figures}]


@contextlib.asynccontextmanager
async def _commands_in_one(bench: Bench) -> AsyncIterator[dict[str, Sampler]]:
    """Yield samplers of a command in one new sandbox, and of a bare spawn."""
    async with await bench.client.run_container(bench.args) as sandbox:
        same = bench.blocking_client.attach(sandbox.id)

        async def dsec() -> float:
            started = time.perf_counter()
            check(await sandbox.exec(COMMAND))
            return time.perf_counter() - started

        yield {
            "dsec": dsec,
            "dsec, blocking client": timed(lambda: check(same.exec(COMMAND))),
            "posix_spawn": timed(lambda: peers.spawn(COMMAND)),
        }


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
            async with _commands_in_one(bench) as quick:
                block = await run_rounds(quick, 5 * rounds)
            await bench.wait_for_teardown()
            for name, times in (block | await run_rounds(slow, rounds)).items():
                samples[name] += times
        figures = await machine_time.costs(slow, bench.samples // 2 + 1)
    async with _commands_in_one(bench) as quick:
        figures = await machine_time.costs(quick, 5 * bench.samples) | figures
        pids = (await bench.client.node_info()).shard_pids
        used_s = sum(map(cpu_seconds_of, pids))
        for _ in range(5 * bench.samples):
            await quick["dsec"]()
        used_s = sum(map(cpu_seconds_of, pids)) - used_s
        figures["dsec: the daemon's CPU ms for each"] = 1e3 * used_s / (5 * bench.samples)
    case = summarise("exec", "`sh -c true` in a live sandbox", "posix_spawn", samples)
    return [case | {"figures": figures}]


def _share_out(jobs: list[Callable[[], None]], count: int) -> None:
    """Do some work `count` times in all, in one thread for each of the equal `jobs`."""
    tickets = itertools.count()

    def work(job: Callable[[], None]) -> None:
        while next(tickets) < count:
            job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(work, jobs))


def _fastest_workers(
    jobs: list[Callable[[], None]], cores: int, burst_size: int, meter: machine_time.Meter
) -> list[Callable[[], None]]:
    """Return as many of a peer's jobs as get through a short trial burst soonest.

    A peer spends part of each run waiting, so one worker for each core leaves the machine idle.
    """
    count = min(burst_size, _TRIAL_RUNS_PER_CORE * cores)
    times = {}
    for workers in {min(each * cores, burst_size) for each in _WORKERS_PER_CORE}:
        started = time.perf_counter()
        _share_out(jobs[:workers], count)
        times[workers] = meter.wait_until_idle() - started
    return jobs[: min(times, key=times.__getitem__)]


async def burst(bench: Bench) -> list[dict[str, Any]]:
    """Time many containers' lives, all asked for at once, until the machine is idle again."""
    ready: list[float] = []
    meter = machine_time.Meter(timeout_s=15)
    node = await bench.client.node_info()
    processes = {"the daemon": {node.pid, *node.shard_pids}, "the client": {os.getpid()}}
    costs: dict[str, list[float]] = {name: [] for name in processes}

    async def use(sandbox: Sandbox | DSecError) -> None:
        if isinstance(sandbox, DSecError):
            raise sandbox
        async with sandbox:
            check(await sandbox.exec(COMMAND))

    async def create_and_use() -> None:
        await use(await bench.client.run_container(bench.args))

    async def each_when_ready() -> float:
        before = {name: sum(map(cpu_seconds_of, pids)) for name, pids in processes.items()}
        started = time.perf_counter()
        await asyncio.gather(*(create_and_use() for _ in range(bench.burst_size)))
        await bench.wait_for_teardown()
        for name, pids in processes.items():
            costs[name].append((sum(map(cpu_seconds_of, pids)) - before[name]) / bench.burst_size)
        return time.perf_counter() - started

    async def all_alive() -> float:
        started = time.perf_counter()
        sandboxes = await bench.client.create_many([bench.args] * bench.burst_size)
        ready.append(time.perf_counter() - started)
        await asyncio.gather(*map(use, sandboxes))
        await bench.wait_for_teardown()
        return time.perf_counter() - started

    cores = len(os.sched_getaffinity(0))
    most_workers = min(max(_WORKERS_PER_CORE) * cores, bench.burst_size)
    runtimes = [bench.runtimes(f"burst{number}") for number in range(most_workers)]
    jobs = {f"{name} run": [each[name].run for each in runtimes] for name in runtimes[0]}
    if bubblewrap := peers.bubblewrap(bench.root):
        jobs["bubblewrap"] = [lambda: peers.spawn(bubblewrap)] * most_workers
    meter.wait_until_idle()
    bursts: dict[str, Sampler] = {"dsec": each_when_ready, "dsec, all alive first": all_alive}
    workers = []
    for name, all_jobs in jobs.items():
        chosen = _fastest_workers(all_jobs, cores, bench.burst_size, meter)
        bursts[name] = timed(functools.partial(_share_out, chosen, bench.burst_size))
        workers.append(f"{len(chosen)} for {name}")

    samplers = {name: meter.until_idle(name, x, bench.burst_size) for name, x in bursts.items()}
    samples = await run_rounds(samplers, bench.bursts, warm_up=0)
    samples["dsec, only until all are ready"] = ready
    description = (
        f"{bench.burst_size} sandboxes are asked for at once, run `sh -c true` and are torn down; "
        f"each peer has the number of workers that was fastest in a trial: {', '.join(workers)}"
    )
    if meter.was_never_idle:
        description += ". NOT VALID: the machine was busy with other work"
    case = summarise("burst", description, "crun run", samples, bench.burst_size)
    figures = {f"{k}: CPU ms for each": 1e3 * statistics.median(v) for k, v in costs.items()}
    return [case | {"is_valid": not meter.was_never_idle, "figures": meter.figures() | figures}]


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
