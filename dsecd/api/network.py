"""Setting a sandbox's network rules, and reading what it has tried."""

import contextlib
import os
import re
import urllib.parse

import trio

from dsec.dsecd import tally
from dsec.dsecd.api import files
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.call import Call, OwnCall
from dsec.dsecd.gateway.shared import upstream_of_archive
from dsec.dsecd.node import Node
from dsec.dsecd.sandbox import Sandbox
from dsec.isolation.network.rules import Rules
from libdsec.errors import FileError, NotFound, Unsupported

_APT_SOURCES = (b"/etc/apt/sources.list", b"/etc/apt/sources.list.d")
_SOURCE = re.compile(rb"http://([a-z0-9.-]{1,253})(/[!-~]{0,256})?")
_MOST_APT_HOSTS = 64


async def _apt_hosts(node: Node, sandbox: Sandbox, upstreams: list[str]) -> list[str]:
    """They lead only to the node's upstreams, so it is harmless that the agent can add some."""
    with OwnCall(os.urandom(16)) as call:
        for path in _APT_SOURCES:
            call.request_id, call.resumed = os.urandom(16), [0, 0, 0]
            where = {"id": sandbox.info.id, "path": path, "user": 0, "follow_symlinks": True}
            with contextlib.suppress(FileError):
                await files.download(
                    node, call, where | {"max_bytes": 256 << 10, "max_entries": 256}
                )
    sources = ((host.decode(), path.decode()) for host, path in _SOURCE.findall(call.output))
    hosts = [
        host for host, path in sources if upstream_of_archive(upstreams, host, path) is not None
    ]
    plain = (urllib.parse.urlsplit(each) for each in upstreams if each.startswith("http:"))
    return [*dict.fromkeys([*(each.hostname or "" for each in plain), *hosts])][:_MOST_APT_HOSTS]


async def needs_link(node: Node, rules: Rules, is_in_group: bool) -> bool:
    """Raises unless the node can enforce the rules. Those that only deny hold with no link too."""
    if rules.given or is_in_group:
        with contextlib.suppress(*[Unsupported] * (not (rules.allows_anything or is_in_group))):
            await node.network.check(rules)
            return True
    return False


async def connect(node: Node, sandbox: Sandbox, rules: Rules) -> None:
    services, hosts = node.network.services, dict[str, str]()
    for name in (name for name, rule in rules.services.items() if rule):
        if services.kind_of(name) == "apt":
            await node.awake(sandbox.info.id)
            upstreams = (await services.settled(name)).upstreams
            hosts |= dict.fromkeys(await _apt_hosts(node, sandbox, upstreams), name)
    await node.network.apply(sandbox, rules, hosts)


@operation("set_network_rules", "id", "rules")
async def set_network_rules(node: Node, call: Call, arguments: Arguments) -> None:
    rules = Rules(arguments.get("rules"))
    with node.running(arguments.get("id")) as sandbox:
        sandbox.aether.check()
        if await needs_link(node, rules, False) or sandbox.setup.slot:
            await connect(node, sandbox, rules)


@operation("events", "id")
async def events(node: Node, call: Call, arguments: Arguments) -> object:
    found = node.find(arguments.get("id"))
    if isinstance(found, Sandbox):
        gathered = await node.events.of_live(found) if found.info.state != "ended" else []
        if found.info.state != "ended":
            return [*map(vars, gathered)]
        await found.gone.wait()
        found = found.info
    if (unfinished := node.events.unfinished.get(found.id)) is not None:
        await unfinished.wait()
    if (trajectory := node.trajectories.find(found.id)) is None:
        raise NotFound(f"the sandbox {found.id[:12]} has ended, and the node has no log of it")
    return [*map(vars, tally.merge(await trio.to_thread.run_sync(trajectory.events)))]
