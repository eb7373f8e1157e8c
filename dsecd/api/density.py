"""The handlers that pause and resume sandboxes, act on whole jobs, and report the node's load."""

from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from libdsec.protocol import operations, requests
from libdsec.results import NodeLoad, Paused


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
    project = context.call.caller.project
    paused = await context.node.on_each_shard(lambda shard: shard.pause_job(project, request.job))
    return Paused(
        sum(each.sandboxes for each in paused),
        sum(each.freed_bytes for each in paused),
        sum(each.resident_bytes for each in paused),
        sum(each.swapped_bytes for each in paused),
        next((each.note for each in paused if each.sandboxes and each.note), None),
    )


@handles(operations.RESUME_JOB)
async def resume_job(context: Context, request: requests.OnJob) -> int:
    project = context.call.caller.project
    return sum(await context.node.on_each_shard(lambda x: x.resume_job(project, request.job)))


@handles(operations.STOP_JOB)
async def stop_job(context: Context, request: requests.OnJob) -> int:
    project = context.call.caller.project
    return sum(await context.node.on_each_shard(lambda x: x.stop_job(project, request.job)))


@handles(operations.NODE_LOAD)
async def node_load(context: Context, request: requests.NoArguments) -> NodeLoad:
    return context.node.load(await context.node.report())
