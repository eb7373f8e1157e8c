"""What every case has: the node, the peers' bundles, and taking turns."""

import asyncio
import random
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from dsec.tools.bench.baselines.peers import COMMAND, MEMORY_MB, Runtime
from libdsec import DSecClient, DSecContainerRunArgs, Result, Unavailable, sync

Contender = Callable[[], Awaitable[float]]
"""Does the work once, and returns the seconds that count."""

_WARM_UP = 3
SLEEP = ["/bin/sh", "-c", "sleep 3600"]


@dataclass(frozen=True)
class Bench:
    client: DSecClient
    blocking_client: sync.DSecClient
    args: DSecContainerRunArgs
    root: Path
    scratch: Path
    samples: int
    burst_size: int
    bursts: int
    file_mb: int
    task: str | None
    count: int

    def runtimes(
        self, use: str, argv: list[str] = COMMAND, memory_mb: int = MEMORY_MB
    ) -> dict[str, Runtime]:
        found = {name: shutil.which(name) for name in ("crun", "runc")}
        return {
            name: Runtime(program, self.root, self.scratch / f"{use}-{name}", argv, memory_mb)
            for name, program in found.items()
            if program
        }

    async def wait_for_teardown(self) -> None:
        while (await self.client.node_info()).cleaning:
            await asyncio.sleep(0.001)


def check(result: Result) -> None:
    if result.exit_code != 0:
        raise Unavailable(f"the benchmark's command failed: {result}")


def timed(work: Callable[[], object]) -> Contender:
    async def contender() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return contender


async def take_turns(
    contenders: dict[str, Contender], rounds: int, warm_up: int = _WARM_UP
) -> dict[str, list[float]]:
    """In a new order each round, so that none always inherits another's deferred work."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    chance = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in chance.sample([*contenders], len(contenders)):
            samples[name].append(await contenders[name]())
    return {name: times[warm_up:] for name, times in samples.items()}
