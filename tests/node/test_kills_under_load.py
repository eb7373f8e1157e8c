"""Tests that each command runs exactly once, in 50 sandboxes, while the daemon is often killed."""

import asyncio
import itertools
import os
import random
import threading

import pytest

from libdsec import DSecClient, DSecContainerRunArgs

pytestmark = pytest.mark.slow


async def count_up(sandbox, chance, done):
    """Run steps that each append their number, in varying ways, and return how many ran."""
    session = await sandbox.session()
    writer = await sandbox.spawn(["sh", "-c", "while read n; do echo $n >>/log; echo $n; done"])
    for number in itertools.count():
        if done.is_set():
            return number
        script = f"echo {number} >>/log; sleep {chance.choice([0, 0, 0.1, 1])}; wc -l </log"
        script += f"; (exit {number % 200})"
        way = chance.randrange(4)
        if way == 0:
            await writer.write(f"{number}\n")
            assert await writer.stdout.readline() == b"%d\n" % number
            continue
        if way == 1:
            result = await (await sandbox.spawn(["sh", "-c", script])).wait()
        else:
            result = await (sandbox if way == 2 else session).run_shell(script)
        assert (result.exit_code, result.stdout) == (number % 200, f"{number + 1}\n")
    raise AssertionError


@pytest.mark.timeout(900)
@pytest.mark.parametrize("shards", [1, 3])
def test_no_command_is_lost_or_run_twice(request, new_node, shards):
    thorough = request.config.getoption("thorough")
    seed, kills = (random.randrange(2**32), 50) if thorough else (1, 8)
    chance, done, node = random.Random(seed), threading.Event(), new_node(shards=shards)

    def kill_at_random():
        try:
            for count in range(kills):
                done.wait(chance.uniform(0, 1.2))
                if shards > 1 and count % 2:
                    os.kill(chance.choice(node.client.node_info().shard_pids), 9)
                    continue
                node.stop(9)
                if count % 5 == 4:  # also while it starts, and adopts
                    node.launch()
                    done.wait(chance.uniform(0.1, 0.8))
                    node.process.kill()
                    node.process.wait()
                node.start()
        finally:
            done.set()

    async def main():
        async with DSecClient(node.address) as client:
            sandboxes = await client.create_many([DSecContainerRunArgs("debian")] * 50)
            workers = [count_up(s, random.Random(seed + n), done) for n, s in enumerate(sandboxes)]
            *counts, _ = await asyncio.gather(*workers, asyncio.to_thread(kill_at_random))
            for sandbox, count in zip(sandboxes, counts, strict=True):
                assert (await sandbox.read_file("/log")).split() == [
                    b"%d" % n for n in range(count)
                ]
            assert len(await client.list()) == 50 and min(counts) > 0
            return sum(counts)

    print(f"seed {seed}")
    print(f"{asyncio.run(main())} commands across {kills} kills")
