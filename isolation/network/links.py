"""The netlink requests that build the router and a sandbox's link. pyroute2 encodes them.

A link is a veth pair, with its outer end in the router and its inner end in the sandbox. The
requests are sent in batches, with interface indexes of our own choosing, so that none waits for
another's answer. pyroute2 takes longer to encode a batch than the kernel takes to carry it out, so
those for each container are encoded once, with blanks that `_Template` fills in.
"""

import fcntl
import os
import re
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyroute2 import netlink
from pyroute2.netlink import rtnl
from pyroute2.netlink.rtnl import ifaddrmsg, ifinfmsg, ndmsg, rtmsg

from dsec.isolation.network import addresses
from dsec.isolation.network.addresses import GATEWAY, GATEWAY_6, ROUTER_MAC, SANDBOX_MAC, Address

# Interface indexes. An outer end has _FIRST_INDEX plus its slot.
_LOOPBACK, _INSIDE, _FIRST_INDEX = 1, 100, 1000
_MTU = 1500
_SIOCGIFFLAGS = 0x8913
_NEW = netlink.NLM_F_CREATE | netlink.NLM_F_EXCL
_MAIN_TABLE = 254  # RT_TABLE_MAIN
_STATIC = 4  # RTPROT_STATIC
_ON_LINK = 4  # RTNH_F_ONLINK
_UNICAST, _LOCAL = 1, 2  # the types of a route
_ANYWHERE, _LINK, _HOST = 0, 253, 254  # the scopes of a route
HAS_IPV6 = os.path.exists("/proc/sys/net/ipv6")


def _encode(
    form: Any, kind: int, flags: int, attributes: dict[str, Any], /, **fields: int
) -> bytes:
    message = form()
    message.update(fields, attrs=[*map(list, attributes.items())])
    message["header"].update(type=kind, flags=netlink.NLM_F_REQUEST | flags)
    message.encode()
    return bytes(message.data)


def _family(address: Address) -> int:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def _usable(pair: Iterable[Address]) -> list[Address]:
    """Return the addresses, without those of IPv6 if the host lacks it."""
    return [each for each in pair if each.version == 4 or HAS_IPV6]


def _up(index: int, **attributes: object) -> bytes:
    up = ifinfmsg.IFF_UP
    return _encode(
        ifinfmsg.ifinfmsg, rtnl.RTM_NEWLINK, 0, attributes, index=index, flags=up, change=up
    )


def _address(index: int, address: Address) -> bytes:
    fields = {"family": _family(address), "prefixlen": address.max_prefixlen, "index": index}
    flags = ifaddrmsg.IFA_F_NODAD | ifaddrmsg.IFA_F_NOPREFIXROUTE
    attributes = {"IFA_LOCAL": str(address), "IFA_FLAGS": flags}
    return _encode(ifaddrmsg.ifaddrmsg, rtnl.RTM_NEWADDR, _NEW, attributes, **fields)


def _neighbour(index: int, address: Address, mac: str) -> bytes:
    """Add a permanent neighbour entry.

    The host has one small table of neighbours for all namespaces, and permanent entries do not
    count towards its limit.
    """
    fields = {"family": _family(address), "ifindex": index, "state": ndmsg.NUD_PERMANENT}
    attributes = {"NDA_DST": str(address), "NDA_LLADDR": mac}
    flags = netlink.NLM_F_CREATE | netlink.NLM_F_REPLACE
    return _encode(ndmsg.ndmsg, rtnl.RTM_NEWNEIGH, flags, attributes, **fields)


def _route(index: int, like: Address, attributes: dict[str, Any], **fields: int) -> bytes:
    fields = {"family": _family(like), "table": _MAIN_TABLE, "proto": _STATIC} | fields
    attributes = {"RTA_OIF": index} | attributes
    return _encode(rtmsg.rtmsg, rtnl.RTM_NEWROUTE, _NEW, attributes, **fields)


_GATEWAYS = _usable((GATEWAY, GATEWAY_6))
# With no link-local address, a link sends nothing of its own accord.
_QUIET = {"IFLA_AF_SPEC": {"attrs": [["AF_INET6", {"attrs": [["IFLA_INET6_ADDR_GEN_MODE", 1]]}]]}}


def _bring_up(index: int) -> list[bytes]:
    if not HAS_IPV6:
        return [_up(index)]
    quiet = _encode(ifinfmsg.ifinfmsg, rtnl.RTM_NEWLINK, 0, _QUIET, index=index)
    return [quiet, _up(index)]


def for_router() -> list[bytes]:
    """Return the requests that set up the router.

    Every address but a sandbox's becomes the router's own, so that the gateway can answer for it.
    """
    own = (_address(_LOOPBACK, each) for each in _GATEWAYS)
    routes = (_route(_LOOPBACK, each, {}, type=_LOCAL, scope=_HOST) for each in _GATEWAYS)
    return [_up(_LOOPBACK), *own, *routes]


def _outer_end(slot: int, rule_class: int, namespace_fd: int) -> list[bytes]:
    """Return the router's requests that make a link, with both its ends, and route to it."""
    index = _FIRST_INDEX + slot
    both = {"IFLA_NUM_TX_QUEUES": 1, "IFLA_NUM_RX_QUEUES": 1, "IFLA_MTU": _MTU}
    inner = {"IFLA_IFNAME": "eth0", "IFLA_ADDRESS": SANDBOX_MAC, "IFLA_NET_NS_FD": namespace_fd}
    peer = {"index": _INSIDE, "attrs": [*map(list, (inner | both).items())]}
    veth = [["IFLA_INFO_KIND", "veth"], ["IFLA_INFO_DATA", {"attrs": [["VETH_INFO_PEER", peer]]}]]
    outer = {"IFLA_IFNAME": addresses.link_name(slot), "IFLA_ADDRESS": ROUTER_MAC, **both}
    outer |= {"IFLA_GROUP": rule_class, "IFLA_LINKINFO": {"attrs": veth}}
    up = ifinfmsg.IFF_UP
    link = _encode(
        ifinfmsg.ifinfmsg, rtnl.RTM_NEWLINK, _NEW, outer, index=index, flags=up, change=up
    )
    return [link, *_to_sandbox(index, slot)]


def _to_sandbox(index: int, slot: int) -> Iterator[bytes]:
    for each in _usable(addresses.of_slot(slot)):
        fields = {"dst_len": each.max_prefixlen, "type": _UNICAST, "scope": _LINK}
        yield _neighbour(index, each, SANDBOX_MAC)
        yield _route(index, each, {"RTA_DST": str(each)}, **fields)


def _to_router(index: int) -> Iterator[bytes]:
    fields = {"type": _UNICAST, "scope": _ANYWHERE, "flags": _ON_LINK}
    yield from (_neighbour(index, each, ROUTER_MAC) for each in _GATEWAYS)
    yield from (_route(index, each, {"RTA_GATEWAY": str(each)}, **fields) for each in _GATEWAYS)


_BRING_UP_INNER = _bring_up(_INSIDE)
_INNER_ROUTES = list(_to_router(_INSIDE))


def _own_addresses(index: int, slot: int) -> Iterator[bytes]:
    return (_address(index, each) for each in _usable(addresses.of_slot(slot)))


def _inner_end(slot: int) -> list[bytes]:
    """Return the requests that set up a container's end of its link."""
    return [*_BRING_UP_INNER, *_own_addresses(_INSIDE, slot), *_INNER_ROUTES]


def inner_end_before_a_tap(slot: int, tap: int) -> list[bytes]:
    """Return the requests that make a VM's jail route between its link and the guest's tap."""
    requests = [*_BRING_UP_INNER, *_INNER_ROUTES]
    if not _is_up(addresses.TAP):  # setting the MAC address again would drop its neighbours
        mac = {"IFLA_ADDRESS": ROUTER_MAC}
        requests.append(_encode(ifinfmsg.ifinfmsg, rtnl.RTM_NEWLINK, 0, mac, index=tap))
    return [*requests, *_bring_up(tap), *_to_sandbox(tap, slot)]


def _is_up(name: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        answer = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("40s", name.encode()))
    return bool(answer[16] & ifinfmsg.IFF_UP)


def guest_end(slot: int, index: int) -> list[bytes]:
    """Return the requests that set up a guest's interface.

    A copy of another guest still has that one's addresses, so those are removed first.
    """
    down = _encode(ifinfmsg.ifinfmsg, rtnl.RTM_NEWLINK, 0, {}, index=index, change=ifinfmsg.IFF_UP)
    old = _encode(ifaddrmsg.ifaddrmsg, rtnl.RTM_DELADDR, 0, {}, family=socket.AF_INET, index=index)
    return [down, old, *_bring_up(index), *_own_addresses(index, slot), *_to_router(index)]


def _class_change(slot: int, rule_class: int) -> list[bytes]:
    """Return the request that moves a link to another class of rules."""
    return [_up(_FIRST_INDEX + slot, IFLA_GROUP=rule_class)]


def removal_of_inner_end() -> list[bytes]:
    return [_encode(ifinfmsg.ifinfmsg, rtnl.RTM_DELLINK, 0, {}, index=_INSIDE)]


def _no_change(slot: int) -> list[bytes]:
    """Return a request that changes nothing, and fails only if the link is missing."""
    return [_up(_FIRST_INDEX + slot)]


_STAND_INS = (0xFEDC, 0x7A7B7C7D, 0x6A6B6C6D)
"""A slot, a class and a descriptor whose encodings occur in no request by chance."""


def _encodings(slot: int, rule_class: int = 0, namespace_fd: int = 0) -> list[bytes]:
    """Return every form in which these values occur in a request. Each has a fixed length."""
    name = addresses.link_name(slot).encode().ljust(len(f"s{_STAND_INS[0]}"), b"\0")
    numbers = (struct.pack("I", each) for each in (_FIRST_INDEX + slot, rule_class, namespace_fd))
    return [name, *numbers, *(each.packed for each in addresses.of_slot(slot))]


class _Template:
    """Gives what `encode` would, as one piece. Its arguments are the first of `_STAND_INS`'s."""

    def __init__(self, encode: Callable[..., list[bytes]], argument_count: int) -> None:
        blanks = _encodings(*_STAND_INS)
        text = b"".join(encode(*_STAND_INS[:argument_count]))
        self._pieces = re.split(b"(%s)" % b"|".join(map(re.escape, blanks)), text)
        self._blanks = [blanks.index(each) for each in self._pieces[1::2]]

    def __call__(self, *arguments: int) -> bytes:
        values = _encodings(*arguments)
        pieces = self._pieces.copy()
        pieces[1::2] = [values[each] for each in self._blanks]
        return b"".join(pieces)


outer_end = _Template(_outer_end, 3)
inner_end = _Template(_inner_end, 1)
class_change = _Template(_class_change, 2)
no_change = _Template(_no_change, 1)


def send(channel: socket.socket, requests: list[bytes], harmless: tuple[int, ...] = ()) -> None:
    """Send requests, and raise the first failure whose errno is not `harmless`.

    The kernel has handled them all when the socket's `send` returns, and answers only those that
    failed.
    """
    channel.send(b"".join(requests))
    failure = 0
    while True:
        try:
            (number,) = struct.unpack_from("i", channel.recv(4096, socket.MSG_DONTWAIT), 16)
        except BlockingIOError:
            break
        if not failure and -number not in harmless:
            failure = -number
    if failure:
        raise OSError(failure, os.strerror(failure))
