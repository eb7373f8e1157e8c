"""The gateway's sockets in the router. It opens them while it is still root."""

import socket
from typing import NamedTuple

from dsec.isolation.network.addresses import GATEWAY_PORT

# Python has no names for IP_RECVORIGDSTADDR, IP_TRANSPARENT and their IPv6 counterparts.
ORIGINAL_DESTINATION = {
    socket.AF_INET: (socket.IPPROTO_IP, 20),
    socket.AF_INET6: (socket.IPPROTO_IPV6, 74),
}
_TRANSPARENT = {socket.AF_INET: (socket.IPPROTO_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
_SO_RCVBUFFORCE = 33


class Family(NamedTuple):
    """The gateway's sockets for IPv4 or for IPv6. `replies` is a raw socket for sending UDP."""

    tcp: socket.socket
    udp: socket.socket
    replies: socket.socket


def enlarge_receive_buffer(receiver: socket.socket) -> None:
    """Give a socket a buffer of 8 MiB, or as much of that as the host allows."""
    try:
        receiver.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
    except PermissionError:
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)


def open_family(family: socket.AddressFamily) -> Family:
    """Open transparent sockets, which receive traffic that is addressed to other hosts."""
    tcp = socket.socket(family)
    udp = socket.socket(family, socket.SOCK_DGRAM)
    replies = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_UDP)
    for each in (tcp, udp, replies):
        each.setblocking(False)
        each.setsockopt(*_TRANSPARENT[family], 1)
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for each in (tcp, udp):
        if family == socket.AF_INET6:
            each.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        each.bind(("", GATEWAY_PORT))
    tcp.listen(4096)
    udp.setsockopt(*ORIGINAL_DESTINATION[family], 1)
    enlarge_receive_buffer(udp)
    replies.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)  # it is never read
    if family == socket.AF_INET6:
        replies.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_CHECKSUM, 6)
    return Family(tcp, udp, replies)
