"""What every case is given, and the loop that samples its contenders in interleaved rounds."""

import asyncio
import os
import random
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from dsec.tools.bench.peers import COMMAND, MEMORY_MB, Runtime
from dsec.tools.bench.results.summary import Times
from libdsec import DSecClient, DSecContainerRunArgs, Result, Unavailable, sync

Sampler = Callable[[], Awaitable[float]]
"""A function that does one contender's work once, and returns the seconds that count."""

_WARM_UP = 3
SLEEP = ["/bin/sh", "-c", "sleep 3600"]


@dataclass(frozen=True)
class Bench:
    """What a case works with: clients of the private daemon, an image, and the sizes to use."""

    client: DSecClient
    blocking_client: sync.DSecClient
    args: DSecContainerRunArgs
    """The run arguments of a sandbox with the case's image, and the same limits as the peers."""
    root: Path
    """The same image, unpacked for the peers."""
    scratch: Path
    samples: int
    """The number of rounds for quick work."""
    burst_size: int
    """How many sandboxes a burst asks for at once."""
    bursts: int
    """The number of rounds for slow work, such as a burst."""
    file_mb: int
    task: str | None
    """Shell text that replaces the task of the cases on cold starts and prefetch."""
    count: int
    """How many sandboxes the cases on density keep alive."""

    def runtimes(
        self, use: str, argv: list[str] = COMMAND, memory_mb: int = MEMORY_MB
    ) -> dict[str, Runtime]:
        """Return crun and runc, if installed, each with a new bundle that is named after `use`."""
        found = {name: shutil.which(name) for name in ("crun", "runc")}
        return {
            name: Runtime(program, self.root, self.scratch / f"{use}-{name}", argv, memory_mb)
            for name, program in found.items()
            if program
        }

    async def wait_for_teardown(self) -> None:
        await wait_until_settled(self.client)


async def wait_until_settled(client: DSecClient) -> None:
    """Wait until a daemon has removed all ended sandboxes, and has made what it makes ahead."""
    while (node := await client.node_info()).cleaning or node.preparing:
        await asyncio.sleep(0.001)


def busy_seconds() -> float:
    """Return the CPU time that the whole machine has used since it booted."""
    user, nice, system, _, _, irq, softirq = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, irq, softirq))) / os.sysconf("SC_CLK_TCK")


def cpu_seconds_of(pid: int) -> float:
    """Return the CPU time that all of a process's threads have used."""
    return time.clock_gettime(~pid << 3 | 2)  # This is the clock that clock_getcpuclockid gives.


def check(result: Result) -> None:
    """Fail the case unless the command has succeeded."""
    if result.exit_code != 0:
        raise Unavailable(f"the benchmark's command failed: {result}")


def timed(work: Callable[[], object]) -> Sampler:
    """Make a sampler that times one call of a blocking function."""

    async def sample() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return sample


async def run_rounds(
    samplers: dict[str, Sampler], rounds: int, warm_up: int = _WARM_UP
) -> dict[str, list[float]]:
    """Call each sampler once in each round, and return the times, without the warm-up rounds.

    The order is shuffled for each round, so that no contender always inherits the work that another
    has left to the kernel.
    """
    samples = {name: Times() for name in samplers}
    rng = random.Random(0)
    for number in range(warm_up + rounds):
        for name in rng.sample(list(samplers), len(samplers)):
            busy_s = busy_seconds()
            seconds = await samplers[name]()
            if number >= warm_up:
                samples[name].append(seconds)
                samples[name].machine_cpu_s += busy_seconds() - busy_s
    return {**samples}
