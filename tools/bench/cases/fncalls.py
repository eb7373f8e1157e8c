"""The cases on function calls. Their peer is the image's own Python, with no sandbox."""

import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from dsec.tools.bench import host
from dsec.tools.bench.results.summary import CPU_FIGURE, summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, run_rounds
from libdsec import DSecFnCallArgs, Unavailable

_PEER = "python3"
_CALLS_IN_A_BURST = 10  # for each sandbox of --burst-size
# This program times the peer. It enters the image's root once, so that no start pays for that. Each
# line of its input gives a number of starts, a number of threads, and the code to run.
_STARTER = """import os, sys, time
from concurrent.futures import ThreadPoolExecutor
os.chroot(sys.argv[1])
os.chdir("/")
os.environ["PATH"] = "/usr/local/bin:/usr/bin:/bin"
def start(code):
    assert not os.waitpid(os.posix_spawnp("python3", ["python3", "-c", code], {}), 0)[1]
for line in sys.stdin:
    count, workers, code = line.split(" ", 2)
    began = time.perf_counter()
    if count == "1":
        start(code)
    else:
        with ThreadPoolExecutor(int(workers)) as pool:
            list(pool.map(start, [code] * int(count)))
    print(time.perf_counter() - began, flush=True)"""


@asynccontextmanager
async def _bare(
    bench: Bench, code: str, count: int = 1, workers: int = 1
) -> AsyncIterator[Sampler]:
    """Yield a sampler that starts the image's Python `count` times on `code`, with no sandbox."""
    command = [sys.executable, "-c", _STARTER, str(bench.root)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        async def sample() -> float:
            assert peer.stdin and peer.stdout
            print(count, workers, code, file=peer.stdin, flush=True)
            answer = peer.stdout.readline()
            if not answer:
                raise Unavailable(f"the image's python3 cannot run `{code}`")
            return float(answer)

        yield sample


async def _latency(bench: Bench, name: str, code: str, preload: list[str]) -> dict[str, Any]:
    """Time function calls that run `code`, singly and ten in a row."""
    args = DSecFnCallArgs(bench.args.container_image, code, preload=preload)

    def calling(count: int) -> Sampler:
        async def sample() -> float:
            began = time.perf_counter()
            for _ in range(count):
                check(await bench.client.run_fncall(args))
            elapsed = time.perf_counter() - began
            await asyncio.sleep(0.01)  # or the peer would pay for the next call's fork
            return elapsed / count

        return sample

    async with _bare(bench, code) as bare:
        samplers = {"dsec": calling(1), "dsec, ten on end": calling(10), _PEER: bare}
        samples = await run_rounds(samplers, bench.samples)
    case = summarise(name, f"`{code}`", _PEER, samples)
    case["costs"][CPU_FIGURE.format("dsec, ten on end")] /= 10
    return case


async def fncall(bench: Bench) -> list[dict[str, Any]]:
    """Time an empty function call, and one that uses a preloaded NumPy if the image has it."""
    cases = [await _latency(bench, "fncall", "pass", [])]
    probe = DSecFnCallArgs(bench.args.container_image, "import numpy")
    if (await bench.client.run_fncall(probe)).exit_code == 0:
        cases.append(await _latency(bench, "fncall, numpy", "import numpy", ["numpy"]))
    return cases


async def burst(bench: Bench) -> list[dict[str, Any]]:
    """Time many function calls that are sent at once, and check each one's output."""
    count = bench.burst_size * _CALLS_IN_A_BURST
    calls = [DSecFnCallArgs(bench.args.container_image, f"print({n} * 2)") for n in range(count)]

    async def dsec() -> float:
        began = time.perf_counter()
        results = await asyncio.gather(*map(bench.client.run_fncall, calls))
        elapsed = time.perf_counter() - began
        expected = [(0, f"{n * 2}\n") for n in range(count)]
        if [(each.exit_code, each.stdout) for each in results] != expected:
            raise Unavailable("a call gave a wrong result")
        return elapsed

    trials = {}
    for workers in (each * host.cores() for each in (1, 2, 4)):
        async with _bare(bench, "pass", bench.burst_size, workers) as bare:
            trials[workers] = await bare()
    workers = min(trials, key=trials.__getitem__)
    async with _bare(bench, "pass", count, workers) as bare:
        samples = await run_rounds({"dsec": dsec, _PEER: bare}, bench.bursts, warm_up=0)
    description = (
        f"{count} calls are sent at once, and checked; the peer runs `pass` with {workers} "
        "workers, which was fastest in a trial"
    )
    return [summarise("fncall burst", description, _PEER, samples, count)]
