"""Puts a sandbox's network rules in force, which first needs a look at its apt sources."""

import os
import urllib.parse

from dsec.dsecd._native import lib
from dsec.dsecd.config import apt_sources
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import aether_frames as frames
from dsec.isolation.network.rules import Rules
from libdsec import wire
from libdsec.errors import Unsupported

_APT_SOURCES = (b"/etc/apt/sources.list", b"/etc/apt/sources.list.d")
_MAX_SOURCE_BYTES = 256 << 10
_MAX_SOURCE_FILES = 256
_MAX_APT_HOSTS = 64


class Linker:
    """Connects sandboxes to the node's network, at their create and when their rules change."""

    def __init__(self, network: Network, judge: Judge, pauser: Pauser) -> None:
        self._network = network
        self._judge = judge
        self._pauser = pauser

    async def needs_link(self, rules: Rules, *, is_in_group: bool) -> bool:
        """Say whether a sandbox with these rules gets a link. Raises if they cannot be enforced."""
        if not (rules.given or is_in_group):
            return False
        try:
            await self._network.check(rules)
        except Unsupported:
            if rules.allows_anything or is_in_group:
                raise
            return False  # Rules that only deny hold without a link too.
        return True

    async def connect(self, sandbox: Sandbox, rules: Rules, call: Call | None) -> None:
        """Give a sandbox its link if it has none, and put these rules in force."""
        hosts: dict[str, str] = {}
        # The services that are on come last, so that they win a host which two of them have.
        for name, rule in sorted(rules.services.items(), key=lambda each: bool(each[1])):
            if self._network.services.kind_of(name) == "apt":
                for host in await self._apt_hosts(sandbox, name, call, is_on=bool(rule)):
                    hosts[host] = name
        await self._network.apply(sandbox, rules, hosts)
        if sandbox.setup.slot:
            await sandbox.instance.attach_network(sandbox.setup.slot)

    async def _apt_hosts(
        self, sandbox: Sandbox, service: str, call: Call | None, *, is_on: bool
    ) -> list[str]:
        """Return the hosts whose names are to lead to an apt service.

        They lead only to the node's upstreams, so it is harmless that the agent can add some. When
        the service is off they lead to a refusal, as apt would ask for a missing name without end.
        """
        upstreams = (await self._network.services.resolve(service)).upstreams if is_on else []
        hosts = [
            urllib.parse.urlsplit(each).hostname or ""
            for each in upstreams
            if each.startswith("http:")
        ]
        for source in await self._apt_sources(sandbox, call):
            if not is_on or self._network.services.archives[service].serves(source):
                hosts.append(source.host)
        return [*dict.fromkeys(hosts)][:_MAX_APT_HOSTS]

    async def _apt_sources(self, sandbox: Sandbox, call: Call | None) -> list[apt_sources.Source]:
        """Return the `http` sources that the sandbox's apt knows."""
        if not sandbox.instance.runs_commands:
            return []
        await self._pauser.resume([sandbox])
        content = b""
        for path in _APT_SOURCES:
            content += await self._read_tree(sandbox, path, call)
        return apt_sources.parse(content)

    async def _read_tree(self, sandbox: Sandbox, path: bytes, call: Call | None) -> bytes:
        """Read a file, or all in a directory, as one piece. What is missing is left out."""
        op_id = os.urandom(16)
        request = frames.file(
            op_id,
            flags=lib.OP_FOLLOW,
            action=lib.FILE_PACK,
            argument=_MAX_SOURCE_BYTES,
            max_entries=_MAX_SOURCE_FILES,
            user=b"0",
            path=path,
            input=b"",
        )
        content = bytearray()
        with sandbox:
            async with await sandbox.aether.start(op_id, request) as op:
                while data := (await op.read(0, len(content), wire.CHUNK_BYTES)).content:
                    content += data
                done = await op.result()
        await self._judge.check(sandbox, call, evidence.of_file_call(done))
        if done.failure not in (lib.FAILURE_FILE, lib.FAILURE_SPECIAL_FILE):
            commands.check(done)
        return bytes(content)
