"""Knows the named services, such as `pypi`, that network rules can open to a sandbox.

A service's upstream comes from the configuration, or else from the host's own package tools.
"""

import contextlib
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.config import apt_sources, host_upstreams, package_tools
from dsec.dsecd.gateway.shared import WITH_LOCK_HOSTS, Service
from dsec.isolation.network.rules import NAME, SERVICE, Rules, ServiceRule
from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported

WITH_PACKAGE_RULES = ("pypi", "npm", "go", "conda", "cargo", "maven")
"""The kinds of service that can withhold packages."""
BUILT_IN = (*WITH_PACKAGE_RULES, "apt")
_FIELDS = ("kind", "upstream", "hosts", "env", "token", "ca_file", "proxy")
_MAX_HOSTS = 16


def _url(name: str, value: object) -> str:
    url = checks.text(name, value).strip()
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url):
        raise InvalidArgument(f"{name} must be a URL that starts with http:// or https://")
    return url


def checked(key: str, value: object) -> dict[str, dict[str, Any]]:
    """Check the configuration's table of services, whose name is `key`, and fill in each kind."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{key} must be tables, such as [{key}.pypi]")
    for name, given in value.items():
        where = f"{key}.{name}"
        if not SERVICE.fullmatch(name):
            raise InvalidArgument(f"{where}: a name takes lower-case letters, digits and dashes")
        if not isinstance(given, dict) or not given.keys() <= {*_FIELDS}:
            raise InvalidArgument(f"{where} must be a table with some of {', '.join(_FIELDS)}")
        kind = given.setdefault("kind", name if name in BUILT_IN else "http")
        checks.choice(f"{where}.kind", kind, (*BUILT_IN, "http"))
        if "upstream" in given or kind == "http":
            urls = given.get("upstream")
            if not (kind == "apt" and isinstance(urls, list) and urls):  # only apt takes several
                urls = [urls]
            given["upstream"] = [_url(f"{where}.upstream", each) for each in urls]
        for host in checks.items(f"{where}.hosts", given.get("hosts", []), _MAX_HOSTS):
            if kind not in WITH_LOCK_HOSTS:
                raise InvalidArgument(f"{where}.hosts is only for {' and '.join(WITH_LOCK_HOSTS)}")
            if not NAME.fullmatch(checks.text(f"{where}.hosts", host)):
                raise InvalidArgument(f"{where}.hosts takes names of hosts, in lower case")
        checks.text_map(f"{where}.env", given.get("env", {}), 64, 4096)
        for field in {"token", "ca_file"} & given.keys():
            checks.text(f"{where}.{field}", given[field])
        if "proxy" in given:
            _url(f"{where}.proxy", given["proxy"])
    return value


class ServiceSettings:
    """The node's services. Each one's upstream is looked up when it is first needed."""

    def __init__(self, configured: Mapping[str, dict[str, Any]]) -> None:
        self._configured = {name: {"kind": name} for name in BUILT_IN} | {**configured}
        self._resolved: dict[str, Service | str] = {}
        """Each service that has been looked up, or a message that says why it has no upstream."""
        self.archives: dict[str, apt_sources.Archives] = {}
        """The upstreams of each apt service that has been looked up."""
        self._lock_hosts: dict[str, list[str]] = {}
        self._lock = trio.Lock()

    def kind_of(self, name: str) -> str:
        """Return a service's kind, or raise InvalidArgument if the node has no such service."""
        if name not in self._configured:
            raise InvalidArgument(
                f"network_rules names the service {name!r}, and this node has "
                f"{', '.join(self._configured)}; for a host of that name, end it with a dot"
            )
        return self._configured[name]["kind"]

    def check_withheld_names(self, name: str, rule: ServiceRule) -> None:
        """Raise InvalidArgument for a name that no package of a service can have."""
        is_maven = self.kind_of(name) == "maven"
        for each in sorted(rule.withhold):
            if (":" in each) != is_maven:
                wanted = "GROUP:ARTIFACT" if is_maven else "a package's name alone"
                raise InvalidArgument(f"to withhold from {name}, give {wanted}, and not {each!r}")

    def _in_use(self, rules: Rules) -> list[tuple[str, str]]:
        """Return the name and the kind of each service that a sandbox's tools are pointed at."""
        kinds = {name: self._configured.get(name, {}).get("kind", "") for name in rules.services}
        used = [(name, kind) for name, kind in kinds.items() if rules.services[name]]
        if rules.opens_everywhere or not rules.opens_hosts:
            # Point the tool at the closed service, which refuses it. Otherwise it would go straight
            # to its registry, or keep on trying to.
            off = {*WITH_PACKAGE_RULES} - {kind for _, kind in used}
            used += [(kind, kind) for kind in rules.services if kind in off]
        return used

    def variables(self, rules: Rules, service_hosts: Mapping[str, str]) -> dict[str, str]:
        """Return the environment variables for the package tools of a sandbox with these rules."""
        found: dict[str, str] = {}
        open_kinds = set()
        kinds = dict(self._in_use(rules))
        hosts = [host for host, name in service_hosts.items() if kinds.get(name) in WITH_LOCK_HOSTS]
        for name, kind in kinds.items():
            found |= package_tools.variables(kind, name, opens_other_hosts=rules.opens_hosts)
            # Yarn 1 tries again after any refusal, but not after a certificate that it distrusts.
            if hosts and (rules.services[name] or kind != "npm"):
                found |= package_tools.for_lock_hosts(
                    kind, name, hosts, opens_other_hosts=rules.opens_hosts
                )
            if rules.services[name]:
                open_kinds.add(kind)
                given: dict[str, Any] = self._configured.get(name, {})
                found |= package_tools.filled_in(given.get("env", {}), name)
        for kind in package_tools.WHEN_OFF.keys() - open_kinds:
            if kind in rules.services or not rules.opens_hosts:
                found |= package_tools.WHEN_OFF[kind]
        return found

    def files(self, rules: Rules) -> dict[str, str]:
        """Return the files for those tools that cannot be redirected by a variable."""
        found: dict[str, str] = {}
        for name, kind in self._in_use(rules):
            found |= package_tools.files(kind, name, opens_other_hosts=rules.opens_hosts)
        return found

    async def lock_hosts(self, name: str, rules: Rules) -> list[str]:
        """Return the hosts in lock files' URLs that are to lead to a service, or to its refusal.

        A host that the rules themselves open or close is left to them.
        """
        if self.kind_of(name) not in WITH_LOCK_HOSTS or rules.opens_everywhere:
            return []
        with contextlib.suppress(Unsupported):  # A service that is off needs no upstream.
            await self.resolve(name)
        return [host for host in self._lock_hosts.get(name, ()) if not rules.for_name(host)]

    async def resolve(self, name: str) -> Service:
        """Return a service with its upstreams, or raise Unsupported if it has none."""
        if name not in self._resolved:
            async with self._lock:
                if name not in self._resolved:
                    try:
                        self._resolved[name] = await run_blocking(self._resolve, name)
                    except Unsupported as error:
                        self._resolved[name] = f"{error}, and restart the daemon"
        if isinstance(found := self._resolved[name], str):
            raise Unsupported(found)
        return found

    def _resolve(self, name: str) -> Service:
        """Complete a service's settings from the host's, and read its certificates. This blocks."""
        given: dict[str, Any] = self._configured[name]
        if "upstream" not in given:
            given = host_upstreams.SETTINGS[given["kind"]]() | given
        urls = [
            each
            for each in given["upstream"]
            if urllib.parse.urlsplit(each or "").scheme in ("http", "https")
        ]
        if not urls:
            raise Unsupported(
                f"the host's settings give no upstream for {name}; set services.{name}.upstream"
            )
        if given["kind"] == "apt":
            components = given.get("components", {})
            sources = [apt_sources.Source(x, frozenset(components.get(x, ()))) for x in urls]
            self.archives[name] = apt_sources.Archives(sources)
            urls = self.archives[name].urls
        if given["kind"] in WITH_LOCK_HOSTS:
            hosts = [urllib.parse.urlsplit(urls[0]).hostname or "", *given.get("hosts", ())]
            if name == given["kind"]:
                hosts += host_upstreams.public_hosts(name)
            self._lock_hosts[name] = [*dict.fromkeys(filter(NAME.fullmatch, hosts))]
        ca_file = given.get("ca_file")
        try:
            certificates = ca_file and Path(ca_file).read_text("ascii", "ignore")
        except OSError as error:
            raise Unsupported(
                f"cannot read the certificates for {name} ({error}); mend that"
            ) from None
        return Service(
            kind=given["kind"],
            upstreams=urls,
            token=given.get("token"),
            certificates=certificates,
            proxy=given.get("proxy"),
        )
