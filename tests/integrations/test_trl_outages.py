"""Tests what TRL's environment does when a node has no room for it. That needs no TRL."""

import asyncio

import pytest

from libdsec import DSecError, Task
from libdsec.adapters.trl import SandboxEnvironment, sandbox_reward


@pytest.mark.slow
def test_surplus_rollouts_are_unscored_and_a_lasting_outage_stops_the_trainer(new_node):
    node = new_node(max_sandboxes=1)
    environments = [SandboxEnvironment(address=node.address, max_wait_s=3) for _ in range(2)]

    async def step():
        for each in environments:
            each.reset(task=Task("debian", "true", ["/task"]))
        await asyncio.gather(*(each.bash("true") for each in environments), return_exceptions=True)
        return await sandbox_reward(environments)

    with node.run() as in_the_way:
        assert asyncio.run(step()) == [None, None]
        with pytest.raises(DSecError) as raised:
            asyncio.run(step())
        assert raised.value.retryable and in_the_way.info().state == "running"
    environments = [SandboxEnvironment(address=node.address, max_wait_s=10) for _ in range(2)]
    assert {*asyncio.run(step())} == {1, None}
