"""The router's firewall, in nftables.

Sandboxes with equal rules form a class. They share one chain, which the device group of their links
selects, so a create changes no table unless its rules are new. There is no connection tracking:
each packet is judged, and a change holds for open connections too.
"""

import functools
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dsec.dsecd._native import ffi, lib
from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import GATEWAY, NAMES, SANDBOXES, SANDBOXES_6
from dsec.isolation.network.rules import Rules
from libdsec.errors import Unsupported

_TABLE = "inet dsec"
_FUNCTIONS = {
    "ctx_new": "void *(*)(uint32_t)",
    "ctx_free": "void (*)(void *)",
    "ctx_buffer_error": "int (*)(void *)",
    "ctx_get_error_buffer": "const char *(*)(void *)",
    "ctx_buffer_output": "int (*)(void *)",
    "ctx_get_output_buffer": "const char *(*)(void *)",
    "run_cmd_from_buffer": "int (*)(void *, const char *)",
}
_FD_SETSIZE = 1024
_SPARES = 32
_low_descriptors: list[int] = []
low_descriptors_lock = threading.RLock()
"""Hold this while a short-lived `Firewall` is open, so that only one takes a reserved number."""
_PROXIED = "meta l4proto { tcp, udp }"
_RATES = "{ type iface_index; flags dynamic, timeout; timeout 1m; size 65535; }"
_BASE = f"""
table {_TABLE}
delete table {_TABLE}
table {_TABLE} {{
    map classes {{ type devgroup : verdict; }}
    set peers {{ type ifname . ifname; }}
    set talkers {_RATES}
    set dials {_RATES}
    set queries {_RATES}
    set datagrams {_RATES}
    chain note {{
        update @talkers {{ iif limit rate 100/second burst 1000 packets }} \\
            log group {addresses.LOG_GROUP} snaplen 128 queue-threshold 1
    }}
    chain deny {{
        tcp flags & (syn | ack) == syn jump note
        meta l4proto udp jump note
        icmp type echo-request jump note
        icmpv6 type echo-request jump note
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain arrive {{
        type filter hook prerouting priority mangle;
        iifname "lo" accept
        fib saddr . iif oif missing drop
        ip daddr {SANDBOXES} accept
        ip6 daddr {SANDBOXES_6} accept
        {_PROXIED} tproxy to :{addresses.GATEWAY_PORT}
    }}
    chain to_gateway {{
        type filter hook input priority filter; policy drop;
        iifname "lo" accept
        ip daddr {GATEWAY} udp dport 53 accept
        ip daddr {NAMES} meta l4proto tcp accept
        ip daddr {{ {NAMES}, {SANDBOXES} }} goto deny
        ip6 daddr {SANDBOXES_6} goto deny
        {_PROXIED} iifgroup vmap @classes
        goto deny
    }}
    chain share_the_gateway {{
        type filter hook input priority filter + 1;
        iifname "lo" accept
        tcp flags & (syn | ack) == syn \
            update @dials {{ iif limit rate over 1000/second burst 1000 packets }} drop
        ip daddr {GATEWAY} udp dport 53 \
            update @queries {{ iif limit rate over 1000/second burst 1000 packets }} drop
        meta l4proto udp \
            update @datagrams {{ iif limit rate over 5000/second burst 1000 packets }} drop
    }}
    chain to_sandbox {{
        type filter hook forward priority filter; policy drop;
        iifname . oifname @peers accept
        goto deny
    }}
}}
"""
# When each link last opened a connection to the gateway, or sent it a datagram. This table is never
# replaced, so a new daemon learns who needed the gateway while no daemon ran.
_SENDERS_TABLE = "inet dsec_senders"
_SENDERS_KEPT_S = 7 * 86400
_SENDERS = f"""
table {_SENDERS_TABLE} {{
    set senders {{ type ifname; flags dynamic, timeout; timeout {_SENDERS_KEPT_S}s; size 65535; }}
    chain count {{ type filter hook input priority filter + 2; }}
}}
flush chain {_SENDERS_TABLE} count
table {_SENDERS_TABLE} {{
    chain count {{
        tcp flags & (syn | ack) == syn update @senders {{ iifname counter }}
        meta l4proto udp update @senders {{ iifname counter }}
    }}
}}
"""
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}


class Sender(NamedTuple):
    """What a sandbox has sent to the gateway, not counting the traffic of open TCP connections."""

    packets: int
    last_sent_at: float
    """This is on the monotonic clock, and may be some milliseconds late."""


@functools.lru_cache(maxsize=8)
def chain_of(rules: Rules) -> str:
    """Return the text of the chain for these rules, which is empty if they allow no address."""
    if not any(rule.allows for rule in rules.on_addresses):
        return ""
    lines = []
    for rule in rules.on_addresses:
        family = "ip6" if ":" in str(rule.target) else "ip"
        protocol = f"meta l4proto {rule.protocol}" if rule.protocol else ""
        first, last = rule.ports
        ports = ""
        if rule.has_port:
            ports = f"th dport {first}-{last}" if last > first else f"th dport {first}"
        verdict = "accept" if rule.allows else "goto deny"
        lines.append(f"{family} daddr {rule.target} {protocol} {ports} {verdict}\n")
    return "".join(lines) + "goto deny\n"


def add_class(number: int, chain: str) -> str:
    """Return the commands that add a class with this chain."""
    return (
        f"table {_TABLE} {{ chain c{number} {{\n{chain}}}\n}}\n"
        f"add element {_TABLE} classes {{ {number} : jump c{number} }}\n"
    )


def remove_class(number: int) -> str:
    """Return the commands that remove a class and its chain."""
    return f"delete element {_TABLE} classes {{ {number} }}\ndelete chain {_TABLE} c{number}\n"


def change_peers(verb: str, pairs: Iterable[tuple[int, int]]) -> str:
    """Return the command that lets pairs of slots reach each other, or stops them.

    `verb` is "add" or "delete". Each pair stands for both directions.
    """
    name = addresses.link_name
    ways = (way for first, second in pairs for way in ((first, second), (second, first)))
    elements = ", ".join(f'"{name(source)}" . "{name(target)}"' for source, target in ways)
    if not elements:
        return ""
    return f"{verb} element {_TABLE} peers {{ {elements} }}\n"


def whole(classes: Mapping[int, str], peers: Iterable[tuple[int, int]]) -> str:
    """Return the commands that build the whole table, and replace an earlier one atomically."""
    chains = "".join(map(add_class, classes, classes.values()))
    return _BASE + _SENDERS + chains + change_peers("add", peers)


@functools.cache
def load_library() -> dict[str, Any]:
    """Load libnftables, and return the functions that we use, by name."""
    if not (library := lib.dlopen(b"libnftables.so.1", os.RTLD_NOW)):
        raise Unsupported(
            "network rules need libnftables.so.1: install `libnftables1` or `nftables`"
        )
    return {
        name: ffi.cast(signature, lib.dlsym(library, f"nft_{name}".encode()))
        for name, signature in _FUNCTIONS.items()
    }


def keep_low_descriptors() -> None:
    """Reserve some low descriptor numbers. Call this before the process has many files open.

    libnftables passes its socket to `select`, which aborts on a high number. There are spares,
    since other threads may open files while the numbers are free.
    """
    with low_descriptors_lock:
        while len(_low_descriptors) < _SPARES:
            if (fd := os.open(os.devnull, os.O_RDONLY)) >= _FD_SETSIZE:
                os.close(fd)
                break
            _low_descriptors.append(fd)


class NftablesError(OSError):
    """The kernel or libnftables has refused a command."""


class Firewall:
    """Runs nftables commands in the network namespace that it was made in."""

    def __init__(self) -> None:
        self._nft = load_library()
        with low_descriptors_lock:
            while _low_descriptors:
                os.close(_low_descriptors.pop())
            self._context = self._nft["ctx_new"](0)
            keep_low_descriptors()
        self._nft["ctx_buffer_error"](self._context)
        self._nft["ctx_buffer_output"](self._context)
        self._lock = threading.Lock()

    def run(self, commands: str) -> str:
        """Run commands as one transaction, and return what they print. This blocks."""
        if not commands:
            return ""
        with self._lock:
            if self._nft["run_cmd_from_buffer"](self._context, commands.encode()):
                message = ffi.string(self._nft["ctx_get_error_buffer"](self._context)).decode()
                summary = " ".join(message.replace("^", "").split())[:300]
                raise NftablesError(f"nftables: {summary}")
            printed = self._nft["ctx_get_output_buffer"](self._context)
            return str(ffi.string(printed).decode()) if printed else ""

    def senders(self) -> dict[int, Sender]:
        """Return the slots that have sent to the gateway in the last week. This blocks."""
        listed = self.run(f"list set {_SENDERS_TABLE} senders")
        now = time.monotonic()
        found = {}
        for slot, element in re.findall(r'"s([0-9]+)"([^,}]*)', listed):
            packets = re.search(r"packets ([0-9]+)", element)
            expiry = re.search(r"expires (\w+)", element)
            if packets and expiry:
                parts = re.findall(r"([0-9]+)(ms|[dhms])", expiry[1])
                left_s = sum(int(number) * _SECONDS[unit] for number, unit in parts)
                found[int(slot)] = Sender(int(packets[1]), now - (_SENDERS_KEPT_S - left_s))
        return found

    def close(self) -> None:
        self._nft["ctx_free"](self._context)
        keep_low_descriptors()
