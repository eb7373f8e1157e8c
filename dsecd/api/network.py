"""Setting a sandbox's network rules, and reading what it has tried."""

import contextlib
import os
import re
import urllib.parse

import trio

from dsec.dsecd.api import files
from dsec.dsecd.api.registry import Arguments, operation
from dsec.dsecd.core import tally
from dsec.dsecd.core.call import Call, OwnCall
from dsec.dsecd.gateway.shared import upstream_of_archive
from dsec.dsecd.node import Node
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import Rules
from libdsec.errors import FileError, NotFound, Unsupported

_APT_SOURCES = (b"/etc/apt/sources.list", b"/etc/apt/sources.list.d")
_SOURCE = re.compile(rb"http://([a-z0-9.-]{1,253})(/[!-~]{0,256})?")
_MOST_APT_HOSTS = 64


async def _apt_sources(node: Node, sandbox: Sandbox) -> list[tuple[str, str]]:
    """Their hosts and paths."""
    if sandbox.machine and not sandbox.machine.hardware.has_aether:
        return []
    await node.awake(sandbox.info.id)
    with OwnCall(os.urandom(16)) as call:
        for path in _APT_SOURCES:
            call.request_id, call.resumed = os.urandom(16), [0, 0, 0]
            where = {"id": sandbox.info.id, "path": path, "user": 0, "follow_symlinks": True}
            with contextlib.suppress(FileError):
                await files.download(
                    node, call, where | {"max_bytes": 256 << 10, "max_entries": 256}
                )
    return [(host.decode(), path.decode()) for host, path in _SOURCE.findall(call.output)]


async def _apt_hosts(node: Node, sandbox: Sandbox, name: str, *, is_on: bool) -> list[str]:
    """They lead only to the node's upstreams, so it is harmless that the agent can add some.

    When it is off they lead to a refusal, since apt would ask for a missing name again and again.
    """
    upstreams = (await node.network.services.settled(name)).upstreams if is_on else []
    plain = (urllib.parse.urlsplit(each) for each in upstreams if each.startswith("http:"))
    hosts = [each.hostname or "" for each in plain]
    for host, path in await _apt_sources(node, sandbox):
        if not is_on or upstream_of_archive(upstreams, host, path) is not None:
            hosts.append(host)
    return [*dict.fromkeys(hosts)][:_MOST_APT_HOSTS]


async def needs_link(node: Node, rules: Rules, is_in_group: bool) -> bool:
    """Raises unless the node can enforce the rules. Those that only deny hold with no link too."""
    if rules.given or is_in_group:
        with contextlib.suppress(*[Unsupported] * (not (rules.allows_anything or is_in_group))):
            await node.network.check(rules)
            return True
    return False


async def connect(node: Node, sandbox: Sandbox, rules: Rules) -> None:
    hosts: dict[str, str] = {}
    for name, rule in sorted(rules.services.items(), key=lambda each: bool(each[1])):
        if node.network.services.kind_of(name) == "apt":
            hosts |= dict.fromkeys(await _apt_hosts(node, sandbox, name, is_on=bool(rule)), name)
    await node.network.apply(sandbox, rules, hosts)
    if sandbox.machine and sandbox.setup.slot:
        await sandbox.machine.set_link(sandbox.setup.slot)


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
