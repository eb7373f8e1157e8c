"""The addresses in a node's router.

Each sandbox with a network link has a slot: a small number, unique on the node, from which its
addresses and the name of its link follow.
"""

import ipaddress

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Range = ipaddress.IPv4Network | ipaddress.IPv6Network

# These are set aside for benchmarks, so no rule should need to name them.
NAMES = ipaddress.IPv4Network("198.18.0.0/16")
"""The resolver answers allowed names with these addresses, which all lead to the gateway."""
SANDBOXES = ipaddress.IPv4Network("198.19.0.0/16")
SANDBOXES_6 = ipaddress.IPv6Network("fd64:7365:6300::/112")
GATEWAY, GATEWAY_6 = NAMES[1], SANDBOXES_6[1]
SLOTS = range(2, 65535)
GATEWAY_PORT = 1
LOG_GROUP = 1
ROUTER_MAC, SANDBOX_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"
TAP = "tap0"
"""The guest's tap device in a microVM's jail, which routes between it and the link."""


def of_slot(slot: int) -> tuple[ipaddress.IPv4Address, ipaddress.IPv6Address]:
    """Return a sandbox's IPv4 and IPv6 addresses."""
    return SANDBOXES[slot], SANDBOXES_6[slot]


def slot_of(address: Address) -> int | None:
    """Return the slot that an address belongs to, or None if it is no sandbox's."""
    return int(address) & 0xFFFF if address in SANDBOXES or address in SANDBOXES_6 else None


def link_name(slot: int) -> str:
    return f"s{slot}"


def with_port(host: object, port: int) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
