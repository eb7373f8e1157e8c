"""The host's side: its routes, and its resolver."""

import ipaddress
import socket
import struct

import trio

from dsec.isolation.network.addresses import Address

_GET_ROUTE, _NEW_ROUTE, _UNICAST = 26, 24, 1
_REMEMBERED_S, _MOST_REMEMBERED = 30, 4096


class Host:
    def __init__(self) -> None:
        self._routes = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
        self._names: dict[str, tuple[float, list[Address]]] = {}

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

    async def resolve(self, name: str) -> list[Address]:
        """Empty if there is no such name. It raises OSError if nobody could say."""
        until, addresses = self._names.get(name, (0, []))
        if until > trio.current_time():
            return addresses
        try:
            # Without the last dot, the host's search domains would make other names of it.
            found = await trio.socket.getaddrinfo(
                f"{name}.".encode(), None, type=socket.SOCK_STREAM
            )
        except socket.gaierror as error:
            if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
                raise
            return []
        parsed = (ipaddress.ip_address(each[4][0]) for each in found)
        addresses = [*dict.fromkeys(getattr(each, "ipv4_mapped", None) or each for each in parsed)]
        if len(self._names) >= _MOST_REMEMBERED:
            self._names.clear()
        self._names[name] = (trio.current_time() + _REMEMBERED_S, addresses)
        return addresses
