"""Runs groups of rollouts on SWE-bench. Each rollout is a fork, and `verify` grades it.

It needs a running dsecd, and `pip install swebench==4.1.0`. The node pulls each instance's official
image on first use. Agents and graders have no network.
"""

import argparse
import asyncio
import contextlib
import json
import pkgutil
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from instances import Instance, Unusable, prepare
from swebench.harness.utils import load_swebench_dataset

from libdsec import CommandFailed, DSecClient, DSecError, Sandbox, SandboxEnded, Verdict

Agent = Callable[[Sandbox, Instance], Awaitable[None]]
OFFICIAL_IMAGES = "swebench/sweb.eval.x86_64.{id}"
SCRIPTED_AGENTS = ["agents:gold", "agents:nothing", "agents:hook"]


async def attempt(fork: Sandbox, agent: Agent, instance: Instance) -> Verdict | None:
    """Let the agent work, and grade it. There is no verdict if it has ended a sandbox itself."""
    try:
        with contextlib.suppress(CommandFailed):  # What it has done until then is graded.
            await agent(fork, instance)
        return await instance.grade(fork)
    except SandboxEnded as error:
        if error.fault != "agent":
            raise
        return None


async def rollout(
    client: DSecClient, fork: Sandbox, agent: Agent, instance: Instance
) -> bool | None:
    """Return whether the agent has resolved the instance, or None if the platform has failed it."""
    try:
        async with fork:
            verdict = await attempt(fork, agent, instance)
        for id in filter(None, (fork.id, verdict.grader_id if verdict else None)):
            info = await client.inspect(id)
            if info.platform_faults or info.fault == "platform":  # The agent may have caught it.
                return None
        is_resolved = verdict is not None and instance.is_resolved(verdict)
        await fork.record_reward(float(is_resolved))
    except DSecError as error:
        if error.retryable:
            return None
        raise
    return is_resolved


async def run_instance(
    client: DSecClient, row: dict[str, Any], options: argparse.Namespace
) -> dict[str, list[bool | None]]:
    """Return the results of each agent's group of rollouts."""
    image = options.images.format(id=row["instance_id"].lower().replace("__", "_1776_"))
    instance = await prepare(client, row, image)
    if options.tasks and instance.has_report:
        print(instance.task.to_json(), file=options.tasks, flush=True)
    results = {}
    async with await client.run_container(instance.run_args(options.job)) as start:
        for name in options.agent:
            agent = pkgutil.resolve_name(name)
            forks = await start.fork(options.group, labels={"agent": name})
            results[name] = await asyncio.gather(
                *(rollout(client, x, agent, instance) for x in forks)
            )
    return results


async def main(options: argparse.Namespace) -> int:
    rows = load_swebench_dataset(options.dataset, "test", options.instance)
    places = asyncio.Semaphore(options.at_once)
    totals: dict[str, list[bool | None]] = {name: [] for name in options.agent}

    async def run(row: dict[str, Any]) -> bool:
        try:
            async with places:
                results = await run_instance(client, row, options)
        except (Unusable, DSecError) as error:
            print(row["instance_id"], "was not run:", json.dumps(str(error)), file=sys.stderr)
            return False
        print(row["instance_id"], json.dumps(results), flush=True)
        for name, group in results.items():
            totals[name] += group
        return True

    async with DSecClient() as client:
        were_run = await asyncio.gather(*map(run, rows))
    for name, results in totals.items():
        print(
            f"{name}: {results.count(True)} resolved, {results.count(False)} not resolved, "
            f"{results.count(None)} unscored"
        )
    return 0 if all(were_run) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a name on Hugging Face, or a .json or .jsonl file")
    parser.add_argument("--instance", action="append", metavar="ID", help="default: all")
    parser.add_argument(
        "--agent", action="append", metavar="MODULE:FUNCTION", help="default: the scripted ones"
    )
    parser.add_argument("--group", type=int, default=4, help="rollouts for each agent and instance")
    parser.add_argument("--at-once", type=int, default=2, metavar="INSTANCES")
    parser.add_argument("--images", default=OFFICIAL_IMAGES, metavar="PATTERN")
    parser.add_argument("--job", default="swe-bench")
    parser.add_argument(
        "--tasks",
        type=lambda path: Path(path).open("w"),  # noqa: SIM115
        metavar="FILE",
        help="write each task there, for a trainer or for `dsecctl task audit`",
    )
    arguments = parser.parse_args()
    arguments.agent = arguments.agent or SCRIPTED_AGENTS
    sys.exit(asyncio.run(main(arguments)))
