"""Setting a sandbox's network rules, and reading what it has tried."""

import trio

from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core import tally
from dsec.dsecd.core.call import Call
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import Rules
from libdsec.errors import NotFound


@operation("set_network_rules", "id", "rules")
async def set_network_rules(node: Node, call: Call, arguments: Arguments) -> None:
    rules = Rules(arguments.get("rules"))
    with node.sandboxes.running(arguments.get("id")) as sandbox:
        sandbox.aether.check()
        linker = node.manager.linker
        if await linker.needs_link(rules, is_in_group=False) or sandbox.setup.slot:
            await linker.connect(sandbox, rules, call)


@operation("events", "id")
async def events(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.sandboxes.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        gathered = await node.manager.events.of_live(found) if found.info.state != "ended" else []
        if found.info.state != "ended":
            return [*map(vars, gathered)]
        await found.gone.wait()
        found = found.info
    if (unfinished := node.manager.events.unfinished.get(found.id)) is not None:
        await unfinished.wait()
    if (trajectory := node.trajectories.find(found.id)) is None:
        raise NotFound(f"the sandbox {found.id[:12]} has ended, and the node has no log of it")
    return [*map(vars, tally.merge(await trio.to_thread.run_sync(trajectory.events)))]
