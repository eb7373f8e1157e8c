"""What every case is given, and the loop that samples its contenders in interleaved rounds."""

import asyncio
import random
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from dsec.tools.bench.peers import COMMAND, MEMORY_MB, Runtime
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
        """Wait until the daemon has cleaned up after every sandbox that has ended."""
        while (await self.client.node_info()).cleaning:
            await asyncio.sleep(0.001)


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
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    rng = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in rng.sample(list(samplers), len(samplers)):
            samples[name].append(await samplers[name]())
    return {name: times[warm_up:] for name, times in samples.items()}
