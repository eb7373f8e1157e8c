"""One step of group rollouts that survives preemption. Kill it at any moment, and start it again.

It needs a running dsecd with the starter image. Its policy is scripted, and it trains nothing.
"""

import argparse
import asyncio
import dataclasses
import json
import signal
import statistics
import sys
from pathlib import Path
from typing import Any

from agent import attempt, check_for_faults
from policy import ScriptedPolicy
from tasks import TASKS, Task

from libdsec import (
    Answer,
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    DSecRolloutArgs,
    ModelCall,
    Sandbox,
)

Outcome = dict[str, Any]


@dataclasses.dataclass
class Trainer:
    """Runs a group of attempts at each task, in either of the two styles that survive a restart."""

    client: DSecClient
    policy: ScriptedPolicy
    args: DSecContainerRunArgs

    async def group(self, task: Task, style: str, tries: int) -> list[Outcome]:
        """Return the outcomes of `tries` attempts at a task.

        A fault of the platform is never scored. The group runs again instead, under new keys.
        """
        for retry in range(3):
            try:
                return await self.group_once(task, style, tries, retry)
            except DSecError as error:
                if not error.retryable:
                    raise
                print(f"{task.name} is not scored: {error}", file=sys.stderr)
        raise RuntimeError(f"the platform failed {task.name} three times")

    async def group_once(self, task: Task, style: str, tries: int, retry: int) -> list[Outcome]:
        """Set the task up in one sandbox, and start every attempt from a copy of it."""
        args = dataclasses.replace(self.args, key=f"{task.name}#{retry}", replay=True)
        names = [f"{task.name}/{number}" for number in range(tries)]
        async with await self.client.run_container(args) as start:
            await start.write_file("/task/solution.py", task.source)
            await check_for_faults(start)  # every try begins from its files
            if style == "replay":
                forks = await start.fork(tries)
                pairs = zip(forks, names, strict=True)
                work = [self.in_trainer(fork, name, task) for fork, name in pairs]
            else:
                snapshot = await start.pack_diff(f"example/{task.name}")
                work = [self.in_worker(snapshot.digest, name, retry, task) for name in names]
        # Every attempt is allowed to end before the first error is raised.
        running = [asyncio.ensure_future(each) for each in work]
        await asyncio.gather(*running, return_exceptions=True)
        return [each.result() for each in running]

    async def in_trainer(self, sandbox: Sandbox, name: str, task: Task) -> Outcome:
        """Run the agent's loop in this process.

        After a restart it runs again from its start, and the node answers from its log.
        """
        async with sandbox:
            return await attempt(sandbox, name, task.check, self.policy.reply)

    async def in_worker(self, image: str, name: str, retry: int, task: Task) -> Outcome:
        """Run the agent's loop on the node, where it waits while the trainer is away."""

        async def answer(call: ModelCall) -> Answer:
            text = await self.policy.reply(call.json()["messages"])
            return Answer(text, attachment={"policy_version": 0, "token_ids": [*text.encode()]})

        args = DSecRolloutArgs(
            worker=self.args,
            command=["python3", "/agent.py", name, task.check],
            files={"/agent.py": Path(__file__).with_name("agent.py").read_bytes()},
            sandbox=dataclasses.replace(self.args, container_image=image),
            job=self.args.job,
            key=f"{name}#{retry}",
            replay=True,
        )
        rollout = await self.client.start_rollout(args)
        result = await rollout.serve(answer)
        if result.outcome != "completed":
            raise RuntimeError(f"{name} {result.outcome}: {result.log}")
        tokens = sum(len(call.attachment["token_ids"]) for call in result.calls)
        return {**result.value, "tokens": tokens}


async def main(options: argparse.Namespace) -> None:
    # SIGTERM cancels this task. Sandboxes that have a key are then left running for the next start.
    if this := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this.cancel)
    options.directory.mkdir(parents=True, exist_ok=True)
    job = options.directory.resolve().name
    saved = options.directory / "outcomes.json"
    async with DSecClient() as client:
        if not saved.exists():
            policy = ScriptedPolicy(options.directory / "replies.jsonl", options.think)
            args = DSecContainerRunArgs("debian", job=job, ttl_running_stop=options.ttl)
            trainer = Trainer(client, policy, args)
            groups = (trainer.group(task, options.style, options.tries) for task in TASKS)
            names = (task.name for task in TASKS)
            outcomes = dict(zip(names, await asyncio.gather(*groups), strict=True))
            draft = saved.with_suffix(".draft")
            draft.write_text(json.dumps(outcomes))
            draft.rename(saved)
        # Only now that the outcomes are saved may the node forget them.
        for info in await client.list_rollouts(job=job):
            rollout = await client.attach_rollout(info.id)
            await rollout.remove()
    for name, group in json.loads(saved.read_text()).items():
        rewards = [outcome["reward"] for outcome in group]
        advantages = (f"{reward - statistics.mean(rewards):+.2f}" for reward in rewards)
        print(f"{name:7} mean reward {statistics.mean(rewards):.2f}, advantages", *advantages)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for its checkpoint; its name is the job's")
    parser.add_argument("--style", choices=["replay", "worker"], default="replay")
    parser.add_argument("--tries", type=int, default=8, help="for each of the 8 tasks")
    parser.add_argument("--think", type=float, default=0.5, help="seconds that a reply takes")
    parser.add_argument("--ttl", type=float, default=60, help="idle seconds until a pause")
    try:
        asyncio.run(main(parser.parse_args()))
    except (asyncio.CancelledError, KeyboardInterrupt):
        parser.exit(1, "Preempted. Run the same command again to go on.\n")
