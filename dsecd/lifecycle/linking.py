"""Puts a sandbox's network rules in force, and points its package tools at the services."""

import urllib.parse

from dsec.dsecd.config import apt_sources, package_tools
from dsec.dsecd.core.call import Call
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.lifecycle.own_files import OwnFiles
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.rules import Rules, parse_rules
from libdsec.errors import Unsupported

_APT_SOURCES = ("/etc/apt/sources.list", "/etc/apt/sources.list.d")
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
        services = self._network.services
        hosts: dict[str, str] = {}

        def precedence(name: str) -> tuple[bool, bool]:
            """Of the services that have one host, the last gets it. Only apt takes no TLS."""
            return bool(rules.services[name]), services.kind_of(name) != "apt"

        for name in sorted(rules.services, key=precedence):
            if services.kind_of(name) == "apt":
                is_on = bool(rules.services[name])
                found = await self._apt_hosts(sandbox, name, call, is_on=is_on)
            else:
                found = await services.lock_hosts(name, rules)
            hosts |= dict.fromkeys(found, name)
        earlier = services.files(parse_rules(sandbox.info.network_rules))
        await self._network.apply(sandbox, rules, hosts)
        if sandbox.setup.slot:
            await sandbox.instance.attach_network(sandbox.setup.slot)
        if sandbox.instance.runs_commands:
            await self._write_settings(sandbox, earlier, services.files(rules), call)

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
        files = OwnFiles(sandbox, self._judge, call)
        return apt_sources.parse(b"".join([await files.read_tree(each) for each in _APT_SOURCES]))

    async def _write_settings(
        self, sandbox: Sandbox, earlier: dict[str, str], settings: dict[str, str], call: Call | None
    ) -> None:
        """Replace the files that point the sandbox's package tools at the node's services."""
        stale = (earlier.keys() - settings.keys()) & package_tools.LINKS.keys()
        # After a write that has failed, the caller gives the same rules again.
        is_paused = sandbox.info.state == "paused"
        if not stale and (not settings or (is_paused and settings.items() <= earlier.items())):
            return
        await self._pauser.resume([sandbox])
        files = OwnFiles(sandbox, self._judge, call)
        directory = package_tools.SETTINGS_DIRECTORY
        if stale:
            await files.remove(directory)
        if settings:
            await files.write_directory(directory, settings)
        for name in settings.keys() & package_tools.LINKS.keys():
            await files.link_if_free(package_tools.LINKS[name], f"{directory}/{name}")
