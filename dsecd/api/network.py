"""The handlers that set a sandbox's network rules, and report what it has tried."""

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core import tally
from dsec.dsecd.handling.context import Context
from dsec.dsecd.handling.registry import handles
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import parse_rules
from libdsec.errors import NotFound
from libdsec.protocol import operations, requests
from libdsec.results import Event


@handles(operations.SET_NETWORK_RULES)
async def set_network_rules(context: Context, request: requests.SetNetworkRules) -> None:
    rules = parse_rules(request.rules)
    with context.running(request.id) as sandbox:
        sandbox.aether.check()
        linker = context.node.manager.linker
        if await linker.needs_link(rules, is_in_group=False) or sandbox.setup.slot:
            await linker.connect(sandbox, rules, context.call)


@handles(operations.EVENTS)
async def events(context: Context, request: requests.OnSandbox) -> list[Event]:
    """Gather a live sandbox's events, or read those of an ended one from its log."""
    node = context.node
    found = context.find(request.id)
    if isinstance(found, Sandbox):
        gathered = await node.manager.events.of_live(found) if found.info.state != "ended" else []
        if found.info.state != "ended":
            return gathered
        found = found.info
    await node.manager.wait_until_finished(found.id)
    trajectory = node.trajectories.find(found.id)
    if trajectory is None:
        raise NotFound(f"the sandbox {found.id[:12]} has ended, and the node has no log of it")
    return tally.merge(await run_blocking(trajectory.events))
