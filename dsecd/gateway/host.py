"""Asks the kernel how the host routes an address, by rtnetlink."""

import socket
import struct

from dsec.isolation.network.addresses import Address

_RTM_NEWROUTE = 24
_RTM_GETROUTE = 26
_RTN_UNICAST = 1
_RTA_DST = 1
_NLM_F_REQUEST = 1


class Host:
    """The host's routing table, which shows what is reachable and what is the host itself."""

    def __init__(self) -> None:
        self._routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def _route_type(self, address: Address) -> int | None:
        """Return the `rtm_type` of the route to an address, or None if there is no route."""
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        message = struct.pack("BB10x", family, address.max_prefixlen)
        destination = struct.pack("HH", 4 + len(address.packed), _RTA_DST) + address.packed
        body = message + destination
        header = struct.pack("IHH8x", 16 + len(body), _RTM_GETROUTE, _NLM_F_REQUEST)
        self._routes.send(header + body)
        answer = self._routes.recv(4096)
        return answer[23] if struct.unpack_from("H", answer, 4) == (_RTM_NEWROUTE,) else None

    def has_route(self, address: Address) -> bool:
        return self._route_type(address) is not None

    def is_own(self, address: Address) -> bool:
        """Say whether a packet to this address would reach the host itself, as a broadcast does."""
        is_local = address.is_loopback or address.is_unspecified
        return is_local or self._route_type(address) not in (None, _RTN_UNICAST)
