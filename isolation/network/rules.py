"""Parses `network_rules`. The kernel's chains and the gateway's decisions come from the result."""

import contextlib
import datetime
import functools
import ipaddress
import re
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from dsec.isolation.network.addresses import Address, Range
from libdsec.errors import InvalidArgument

MAX_RULES, MAX_WITHHELD = 1024, 4096
_MAX_CACHED, _MAX_RULES_CACHED = 64, 64
_ALL_PORTS = (0, 65535)
_KEY = re.compile(
    r"(?:\[(?P<bracketed>[^]]+)\]|(?P<bare>[^:]+?|(?:[^:]*:){2,}[^:]*?(?=(?:/tcp|/udp)?$)))"
    r"(?::(?P<first>[0-9]{1,5})(?:-(?P<last>[0-9]{1,5}))?)?(?:/(?P<protocol>tcp|udp))?"
)
_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
NAME = re.compile(rf"(?=.{{1,253}}\Z)(?:{_LABEL}\.)*(?![0-9]+\Z|0x[0-9a-f]*\Z){_LABEL}")
SERVICE = re.compile(r"[a-z][a-z0-9-]{0,39}")
_PACKAGE = re.compile(
    r"(@[\w.-]{1,214}/)?[\w.-]{1,214}|[\w-]{1,63}\.[\w.-]{1,190}(/[\w.~+-]{1,214}){1,8}"
    r"|[\w.-]{1,214}:[\w.-]{1,214}"
)
"""A plain or an npm name, a Go module's path, which starts with a host, or GROUP:ARTIFACT."""

_EVERYWHERE = [ipaddress.ip_network(each) for each in ("0.0.0.0/0", "::/0")]
# Some clouds give their machines' credentials at these, which are not link-local.
_METADATA = ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254")
_CLOSED = [
    ipaddress.ip_network(each)
    for each in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16"),
        *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
        *("::/3", "2001::/32", "2002::/16", "4000::/2", "8000::/1", "fe80::/10"),
        *_METADATA,
    )
]


def is_public(address: Address) -> bool:
    """Say whether an address is one of those that `*` opens."""
    return not any(address in each for each in _CLOSED)


class Rule(NamedTuple):
    """One rule, which allows or denies a target on some ports."""

    target: Range | str
    """A range of addresses, a name, or for a wildcard the names' ending, with its leading dot."""
    allows: bool
    ports: tuple[int, int] = _ALL_PORTS
    protocol: str | None = None
    is_given: bool = True
    """This is False for the built-in rules that close private ranges."""

    @property
    def has_port(self) -> bool:
        return self.ports != _ALL_PORTS

    @property
    def is_exact(self) -> bool:
        if isinstance(self.target, str):
            return not self.target.startswith(".")
        return self.target.num_addresses == 1

    def rank(self) -> tuple[int, ...]:
        """Return the rule's precedence. Of the rules that match, the highest wins."""
        if isinstance(self.target, str):
            length = len(self.target) + (256 if self.is_exact else 0)
        else:
            length = self.target.prefixlen
        narrowness = self.ports[0] - self.ports[1]
        return length, self.is_given, narrowness, bool(self.protocol), not self.allows

    def covers(self, port: int, protocol: str) -> bool:
        return self.ports[0] <= port <= self.ports[1] and self.protocol in (None, protocol)


class ServiceRule(NamedTuple):
    """The limits on a package service that a sandbox is allowed to use."""

    withhold: frozenset[str] = frozenset()
    released_before: float | None = None


def package_name(name: str) -> str:
    """Normalize a package's name as PyPI does. For others, this withholds a few more names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def parse_time(text: object) -> float | None:
    """Return an ISO 8601 time, by default in UTC, as a timestamp, or None if it is not one."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        moment = datetime.datetime.fromisoformat(text)  # type: ignore[arg-type]
        return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
    return None


def _refuse(key: str, why: str) -> InvalidArgument:
    return InvalidArgument(f"network_rules has {key[:300]!r}: {why}")


def _service_rule(key: str, value: object) -> ServiceRule | None:
    if isinstance(value, bool):
        return ServiceRule() if value else None
    if not isinstance(value, dict) or not value.keys() <= {*ServiceRule._fields}:
        raise _refuse(key, "give True, False, or a map with withhold and released_before")
    names = value.get("withhold") or []
    date = value.get("released_before")
    if not isinstance(names, list) or len(names) > MAX_WITHHELD:
        raise _refuse(key, f"withhold must be a list of at most {MAX_WITHHELD} names")
    for name in names:
        if not (isinstance(name, str) and _PACKAGE.fullmatch(name)):
            raise _refuse(key, f"{reprlib.repr(name)} is not a package's name alone")
    moment = parse_time(date)
    if moment is None and date is not None:
        raise _refuse(
            key, f"released_before must be such as '2024-06-01', not {reprlib.repr(date)}"
        )
    return ServiceRule(frozenset(map(package_name, names)), moment)


def _targets(key: str, text: str, protocol: str | None) -> Iterable[Range | str]:
    if text == "*":
        return _EVERYWHERE
    with contextlib.suppress(UnicodeError):
        name = text.removeprefix("*.").removesuffix(".").encode("idna").decode()
        if NAME.fullmatch(name) and ("." in text or text.startswith("*")):
            if protocol == "udp":
                raise _refuse(key, "a name opens only TCP; give its addresses for UDP")
            return [f".{name}" if text.startswith("*.") else name]
    if SERVICE.fullmatch(text):
        raise _refuse(key, "a service takes no port; for a host of that name, end it with a dot")
    try:
        return [ipaddress.ip_network(text.replace("%", " "))]
    except ValueError as error:
        if "host bits" in str(error):
            raise _refuse(
                key, f"write {ipaddress.ip_network(text, False)} for that range"
            ) from None
    raise _refuse(key, "it is not a service, a domain, *.domain, an address, a CIDR range or *")


def _parse(key: str, allows: object) -> list[Rule]:
    if len(key) > 300 or not (found := _KEY.fullmatch(key.strip().lower())) or "://" in key:
        raise _refuse(key, "write TARGET, TARGET:PORT or TARGET:FIRST-LAST, then /tcp or /udp")
    ports = _ALL_PORTS
    if found["first"]:
        ports = (int(found["first"]), int(found["last"] or found["first"]))
        if not 0 < ports[0] <= ports[1] < 65536:
            raise _refuse(key, "ports go from 1 to 65535, the lower one first")
    targets = _targets(key, found["bracketed"] or found["bare"], found["protocol"])
    if not isinstance(allows, bool):
        raise _refuse(key, f"give True or False, not {reprlib.repr(allows)}")
    return [Rule(target, allows, ports, found["protocol"]) for target in targets]


class Rules:
    """A sandbox's parsed `network_rules`. The constructor raises InvalidArgument for bad ones."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, dict) or len(given) > MAX_RULES:
            raise InvalidArgument(
                f"network_rules must map at most {MAX_RULES} targets to True or False"
            )
        self.given: dict[str, Any] = given
        self.services: dict[str, ServiceRule | None] = {}
        rules: list[Rule] = []
        for key, value in given.items():
            if not isinstance(key, str):
                raise InvalidArgument(f"network_rules has {reprlib.repr(key)}, which is not text")
            if SERVICE.fullmatch(key):
                self.services[key] = _service_rule(key, value)
            else:
                rules += _parse(key, value)
        self.opens_hosts = any(each.allows for each in rules)
        self.allows_anything = self.opens_hosts or any(self.services.values())
        if rules:
            rules += (Rule(each, allows=False, is_given=False) for each in _CLOSED)
        rules.sort(key=Rule.rank, reverse=True)
        self.on_names = [each for each in rules if isinstance(each.target, str)]
        self.on_addresses = [each for each in rules if not isinstance(each.target, str)]

    def for_name(self, name: str) -> list[Rule]:
        """Return the rules that match a name, highest rank first."""
        return [
            each
            for each in self.on_names
            if (name == each.target if each.is_exact else name.endswith(str(each.target)))
        ]

    def for_address(self, address: Address, port: int, protocol: str) -> list[Rule]:
        """Return the rules that match an address, port and protocol, highest rank first."""
        return [
            each
            for each in self.on_addresses
            if not isinstance(each.target, str)
            and address in each.target
            and each.covers(port, protocol)
        ]

    @property
    def opens_everywhere(self) -> bool:
        """Whether a rule allows every address, on at least one port."""
        return any(each.allows and each.target in _EVERYWHERE for each in self.on_addresses)

    def opens_port_everywhere(self, port: int) -> bool:
        """Say whether the rules on `*` allow a TCP port."""
        everywhere = (each for each in self.on_addresses if each.target in _EVERYWHERE)
        return next((each.allows for each in everywhere if each.covers(port, "tcp")), False)

    @property
    def denies_addresses(self) -> bool:
        """Whether a rule that was given denies a range, so that a name's address matters."""
        given = (each for each in self.on_addresses if each.is_given)
        return any(not each.allows and each.target not in _EVERYWHERE for each in given)

    def lets_name_lead_to(self, rule: Rule, address: Address, port: int) -> bool:
        """Return whether a name that `rule` allows may resolve to this address.

        A wildcard may cover names that anyone can point anywhere, so it opens no private address.
        """
        for each in self.for_address(address, port, "tcp"):
            if each.target in _EVERYWHERE:
                continue
            if each.is_given:
                return each.allows
            is_special = address.is_link_local or address.is_multicast or str(address) in _METADATA
            if is_special or not rule.is_exact:
                return False
        return True


@functools.lru_cache(maxsize=_MAX_CACHED)
def _parse_switches(items: tuple[tuple[object, bool], ...]) -> Rules:
    return Rules(dict(items))


def parse_rules(given: object) -> Rules:
    """Return `Rules(given)`, which must not be changed, since equal rules may share one object.

    A job's sandboxes mostly have the same few rules, and each create needs them several times.
    """
    if not isinstance(given, dict) or len(given) > _MAX_RULES_CACHED:
        return Rules(given)
    if not all(isinstance(value, bool) for value in given.values()):
        return Rules(given)
    return _parse_switches(tuple(given.items()))
