"""An agent that goes through the scenario which its task's instruction names."""

import asyncio
import os
import signal
from pathlib import Path

from harbor.agents.nop import NopAgent
from other_client import cause_a_fault


async def cause_a_fault_in(environment, service):
    await asyncio.to_thread(cause_a_fault, trial=environment.session_id, service=service)


async def solves(environment):
    await environment.exec("echo 42 >answer")


async def runs_out_of_time(environment):
    await environment.exec("sleep 999")


async def fault_during_its_last_command(environment):
    fault = asyncio.create_task(cause_a_fault_in(environment, "main"))
    try:
        await environment.exec("sleep 999")
    finally:
        await fault


async def fault_while_it_thinks(environment):
    fault = asyncio.create_task(cause_a_fault_in(environment, "main"))
    try:
        await asyncio.sleep(999)
    finally:
        await fault


async def fault_in_another_service(environment):
    await solves(environment)
    await cause_a_fault_in(environment, "other")


async def layers_stall(environment):
    layer_server = int(os.environ["LAYER_SERVER"])
    os.kill(layer_server, signal.SIGSTOP)
    try:
        await environment.exec("cat /data/* >/dev/null")
    finally:
        os.kill(layer_server, signal.SIGCONT)


async def daemon_restarts(environment):
    """The command ends in time, though its result can be had only after its timeout."""
    command = "touch /restart-the-daemon; echo 42"
    result = await environment.exec(command, timeout_sec=3)
    await environment.exec(f"echo {result.stdout.strip()} >answer")


async def daemon_restarts_and_time_runs_out(environment):
    await environment.exec("touch /restart-the-daemon; sleep 999")


class Agent(NopAgent):
    async def run(self, instruction, environment, context):
        with Path("attempts").open("a") as attempts:
            print(environment.environment_name, file=attempts)
        await globals()[instruction.split()[0]](environment)
