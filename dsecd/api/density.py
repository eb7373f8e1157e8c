"""The handlers that pause and resume sandboxes, act on whole jobs, and report the node's load."""

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.protocol import operations, requests
from libdsec.results import NodeLoad, Paused

_UPDATES_AT_ONCE = 64


def _sandboxes_of_job(context: Context, request: requests.OnJob) -> list[Sandbox]:
    job = (context.call.caller.project, request.job)
    alive = (each for each in context.node.sandboxes.by_id.values() if each.info.state != "ended")
    return [each for each in alive if (each.info.project, each.info.job) == job]


@handles(operations.PAUSE)
async def pause(context: Context, request: requests.OnSandbox) -> Paused:
    sandbox = context.running(request.id)
    paused = await context.node.manager.pauser.pause([sandbox])
    sandbox.aether.check()
    return paused


@handles(operations.RESUME)
async def resume(context: Context, request: requests.OnSandbox) -> None:
    sandbox = context.running(request.id)
    await context.node.manager.wake(sandbox)
    with sandbox:
        sandbox.aether.check()
        sandbox.aether.touch()


@handles(operations.PAUSE_JOB)
async def pause_job(context: Context, request: requests.OnJob) -> Paused:
    return await context.node.manager.pauser.pause(_sandboxes_of_job(context, request))


@handles(operations.RESUME_JOB)
async def resume_job(context: Context, request: requests.OnJob) -> int:
    return await context.node.manager.pauser.resume(_sandboxes_of_job(context, request))


@handles(operations.STOP_JOB)
async def stop_job(context: Context, request: requests.OnJob) -> int:
    sandboxes = _sandboxes_of_job(context, request)
    await for_each(sandboxes, context.node.judge.update, _UPDATES_AT_ONCE)
    for each in sandboxes:
        each.end("stopped", "caller")
    for each in sandboxes:
        await each.gone.wait()
    return len(sandboxes)


@handles(operations.NODE_LOAD)
async def node_load(context: Context, request: requests.NoArguments) -> NodeLoad:
    return context.node.load()
