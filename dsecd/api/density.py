"""Pausing and resuming, whole jobs at once, and the node's load."""

from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec import checks

_UPDATES_AT_ONCE = 64


def _of_job(node: Node, call: Call, arguments: Arguments) -> list[Sandbox]:
    job = (call.caller.project, checks.text("job", arguments.get("job"), 256))
    alive = (each for each in node.sandboxes.by_id.values() if each.info.state != "ended")
    return [each for each in alive if (each.info.project, each.info.job) == job]


@operation("pause", "id")
async def pause(node: Node, call: Call, arguments: Arguments) -> object:
    sandbox = node.sandboxes.running(arguments.get("id"))
    paused = await node.manager.pauser.pause([sandbox])
    sandbox.aether.check()
    return vars(paused)


@operation("resume", "id")
async def resume(node: Node, call: Call, arguments: Arguments) -> None:
    with await node.manager.awake(arguments.get("id")) as sandbox:
        sandbox.aether.check()
        sandbox.aether.touch()


@operation("pause_job", "job")
async def pause_job(node: Node, call: Call, arguments: Arguments) -> object:
    return vars(await node.manager.pauser.pause(_of_job(node, call, arguments)))


@operation("resume_job", "job")
async def resume_job(node: Node, call: Call, arguments: Arguments) -> object:
    return await node.manager.pauser.resume(_of_job(node, call, arguments))


@operation("stop_job", "job")
async def stop_job(node: Node, call: Call, arguments: Arguments) -> object:
    sandboxes = _of_job(node, call, arguments)
    await for_each(sandboxes, node.judge.update, _UPDATES_AT_ONCE)
    for each in sandboxes:
        each.end("stopped", "caller")
    for each in sandboxes:
        await each.gone.wait()
    return len(sandboxes)


@operation("node_load")
async def node_load(node: Node, call: Call, arguments: Arguments) -> object:
    return vars(node.load())
