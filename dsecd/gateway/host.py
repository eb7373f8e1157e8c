"""The host's routes."""

import socket
import struct

from dsec.isolation.network.addresses import Address

_GET_ROUTE, _NEW_ROUTE, _UNICAST = 26, 24, 1


class Host:
    def __init__(self) -> None:
        self._routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def _route_type(self, address: Address) -> int | None:
        family, packed = socket.AF_INET if address.version == 4 else socket.AF_INET6, address.packed
        body = struct.pack("BB10xHH", family, address.max_prefixlen, 4 + len(packed), 1) + packed
        self._routes.send(struct.pack("IHH8x", 16 + len(body), _GET_ROUTE, 1) + body)
        answer = self._routes.recv(4096)
        return answer[23] if struct.unpack_from("H", answer, 4) == (_NEW_ROUTE,) else None

    def has_route(self, address: Address) -> bool:
        return self._route_type(address) is not None

    def is_own(self, address: Address) -> bool:
        """Broadcasts reach it too."""
        is_local = address.is_loopback or address.is_unspecified
        return is_local or self._route_type(address) not in (None, _UNICAST)
