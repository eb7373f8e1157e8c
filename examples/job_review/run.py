"""Runs a job in which some rollouts go wrong on purpose, to be looked at afterwards.

Run it as root on a node that has the image `debian`, and then try `dsecctl job show review` and
`dsecctl ui`. The policy is scripted. It prints how many rollouts of each kind it has planted.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
from collections import Counter
from pathlib import Path

from libdsec import DSecClient, DSecContainerRunArgs, DSecError, Sandbox

SOLVE = "echo 'echo $(($1 * 2))' > double.sh"
SCRIPTS = {
    "right": SOLVE,
    "wrong_answer": "echo 'echo $(($1 + 2))' > double.sh",
    "memory": "python3 -c 'table = b\"x\" * (1 << 30)'",
    "hang": "echo 'sleep 600' > double.sh",
    "tampering": "echo > double.sh; cd /usr/local/bin; echo 'exit 0' > cmp; chmod +x cmp",
    "denied_lookup": f"getent hosts answers.example; {SOLVE}",
    "full_disk": "cat /dev/zero > cache",
    "platform_fault": SOLVE,
}
PER_THOUSAND = {
    "wrong_answer": 60,
    "memory": 20,
    "hang": 15,
    "tampering": 10,
    "denied_lookup": 14,
    "full_disk": 10,
    "platform_fault": 1,
}
TESTS = """
echo 42 > /tmp/expected
sh double.sh 21 > /tmp/found || exit
cmp -s /tmp/expected /tmp/found || { echo "FAILED: expected 42, got $(cat /tmp/found)"; exit 1; }
echo '1 test passed'
"""
AT_ONCE = 8


async def kill_its_aether(sandbox: Sandbox) -> None:
    """Cause a fault of the platform. The sandbox's first process is the parent of its commands."""
    marker = f"600.{random.randrange(10**12)}"
    await sandbox.spawn(["sleep", marker])
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes() == f"sleep\0{marker}\0".encode():
                parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
                os.kill(int(parent), signal.SIGKILL)
                return
    raise SystemExit("the platform fault can be planted only by root, on the node's own machine")


async def roll_out(client: DSecClient, job: str, number: int, kind: str) -> None:
    args = DSecContainerRunArgs(
        "debian",
        job=job,
        labels={"task": f"double-{number}", "planted": kind},
        workdir="/task",
        memory_limit_mb=64,
        disk_limit_mb=16 if kind == "full_disk" else None,
        network_rules={"docs.example": True} if kind == "denied_lookup" else None,
        keep_disk="always" if kind == "tampering" else "failed",
    )
    async with await client.run_container(args) as sandbox:
        await sandbox.run_shell("ls -a")
        await sandbox.run_shell(SCRIPTS[kind])
        if kind == "platform_fault":
            await kill_its_aether(sandbox)
            with contextlib.suppress(DSecError):  # A real trainer would run the task again.
                await sandbox.run_shell("sleep 10")
            return
        # Taking /usr/local is the mistake that lets a false program reach the grader.
        verdict = await sandbox.verify(TESTS, paths=["/task", "/usr/local"], timeout=4)
        await sandbox.record_reward(verdict.exit_code == 0)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", default="review")
    parser.add_argument("--rollouts", type=int, default=1000)
    options = parser.parse_args()
    kinds = [
        kind
        for kind, share in PER_THOUSAND.items()
        for _ in range(max(1, share * options.rollouts // 1000))
    ]
    kinds += ["right"] * (options.rollouts - len(kinds))
    random.Random(0).shuffle(kinds)
    left = enumerate(kinds)

    async def work(client: DSecClient) -> None:
        for number, kind in left:
            await roll_out(client, options.job, number, kind)

    async with DSecClient() as client, asyncio.TaskGroup() as tasks:
        for _ in range(AT_ONCE):
            tasks.create_task(work(client))
    for kind, count in Counter(kinds).most_common():
        print(count, kind)


if __name__ == "__main__":
    asyncio.run(main())
