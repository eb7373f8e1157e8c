"""Prints which of a SWE-ReX deployment's calls raise after a fault."""

import asyncio
import os

from other_client import cause_a_fault
from swerex.runtime.abstract import Command, ReadFileRequest

from libdsec import Unavailable
from libdsec.adapters.swerex import DSecDeployment


async def outcome(call):
    try:
        await call
    except Unavailable:
        return "raises"
    return "returns"


async def episode(command, has_a_late_fault=False):
    deployment = DSecDeployment(image="debian", run_args={"network_rules": {"broken": True}})
    await deployment.start()
    ran = await outcome(deployment.runtime.execute(Command(command=command, shell=True)))
    read = await outcome(deployment.runtime.read_file(ReadFileRequest(path="/etc/passwd")))
    if has_a_late_fault:
        cause_a_fault(framework="swe-rex")
    print(ran, read, await outcome(deployment.stop()))


asyncio.run(episode("false"))
asyncio.run(episode(os.environ["USE_THE_BROKEN_UPSTREAM"]))
asyncio.run(episode("true", has_a_late_fault=True))
