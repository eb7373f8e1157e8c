"""The case that runs the whole workload, from an empty node to the last reward."""

import asyncio
import contextlib
import dataclasses
import os
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from dsec.dsecd._native import remove_tree
from dsec.tools.bench import disk, eager
from dsec.tools.bench.eager import Shell
from dsec.tools.bench.remote import ARGS, IMAGE, Remote, run
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, run_rounds
from dsec.tools.harness import workload
from dsec.tools.harness.workload import Agent
from libdsec import DSecClient, Unavailable

_PEER = "pull, unpack, crun"
_SANDBOXES_A_CORE = 24

_Starter = Callable[[int, Agent], contextlib.AbstractAsyncContextManager[Shell]]


class _Image(NamedTuple):
    """One task's layer: its workload checksum, its name in DSec, and its digest in the registry."""

    checksum: str
    name: str
    digest: str


def _publish(remote: Remote, count: int) -> list[_Image]:
    """Put `count` tasks' layers both in DSec's store and in the registry."""
    images = []
    with remote.node() as client:
        for number in range(count):
            directory = remote.directory()
            checksum = workload.write_image(directory / "files", remote.root, number)
            run("tar", "-czf", directory / "layer", "-C", directory / "files", ".")
            name = client.build_layer(directory / "files", f"task-{number}").name
            images.append(_Image(checksum, name, eager.push_layer(remote, directory / "layer")))
            remove_tree(directory)
    return images


async def _play(agents: list[Agent], images: list[_Image], start: _Starter) -> list[float]:
    """Run all the agents, and return how long each waited for its start and its commands."""

    async def live(number: int, agent: Agent) -> float:
        await asyncio.sleep(agent.start_s)
        began = time.perf_counter()
        steps = [*agent.steps(images[agent.image].checksum)]
        async with start(number, agent) as shell:
            for step in steps:
                await asyncio.sleep(step.after_s)
                result = await shell(step.script)
                if result != (step.exit_code, step.output):
                    raise Unavailable(f"`{step.script}` gave the wrong result: {result}")
            return time.perf_counter() - began - sum(step.after_s for step in steps)

    async with asyncio.TaskGroup() as tasks:
        lives = [tasks.create_task(live(number, agent)) for number, agent in enumerate(agents)]
    return [each.result() for each in lives]


async def mixed(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Time the whole workload on DSec, and on a node that pulls and unpacks every layer."""
    agents = workload.agents(min(bench.count, _SANDBOXES_A_CORE * len(os.sched_getaffinity(0))))
    images = _publish(remote, agents[-1].image + 1)
    base = eager.base_layer(remote)
    figures = defaultdict[str, list[float]](list)
    waits = defaultdict[str, list[float]](list)

    async def timed(name: str, start: _Starter) -> float:
        disk.sync(remote.scratch)
        began = time.perf_counter()
        received = remote.link.received
        waits[name].append(statistics.mean(await _play(agents, images, start)))
        figures[f"{name}: MB fetched"].append((remote.link.received - received) / 1e6)
        return time.perf_counter() - began

    async def dsec() -> float:
        @contextlib.asynccontextmanager
        async def start(number: int, agent: Agent) -> AsyncIterator[Shell]:
            async def shell(script: str) -> tuple[int, str]:
                result = await sandbox.run_shell(script)
                return result.exit_code, result.stdout

            args = dataclasses.replace(ARGS, layers=[images[agent.image].name])
            async with await client.run_container(args) as sandbox:
                yield shell

        with remote.node() as owner:
            for each in images:
                owner.forget_prefetch(IMAGE, layers=[each.name])
            async with DSecClient(owner.address) as client:
                seconds = await timed("dsec", start)
                ended = time.perf_counter()
                await dataclasses.replace(bench, client=client).wait_for_teardown()
                return seconds + time.perf_counter() - ended

    async def peer() -> float:
        directory = remote.directory()
        node = eager.EagerNode(remote, directory)
        try:
            return await timed(
                _PEER, lambda n, agent: node.container(f"c{n}", [base, images[agent.image].digest])
            )
        finally:
            remove_tree(directory)

    samples = await run_rounds({"dsec": dsec, _PEER: peer}, bench.bursts, warm_up=0)
    description = (
        f"{len(agents)} agents on {len(images)} images over a base of "
        f"{remote.size_bytes / 1e9:.2f} GB, from an empty node to the last reward"
    )
    medians = {name: statistics.median(values) for name, values in sorted(figures.items())}
    thinking = (each.start_s + sum(step.after_s for step in each.steps("")) for each in agents)
    medians["seconds that it would take if starts and commands took none"] = max(thinking)
    waiting = "an agent's mean wait in that, for its start and its commands"
    return [
        summarise("mixed", description, _PEER, samples) | {"figures": medians},
        summarise("mixed, waiting", waiting, _PEER, dict(sorted(waits.items()))),
    ]
