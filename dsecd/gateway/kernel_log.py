"""The packets that the router's firewall has refused, from nfnetlink_log."""

import errno
import ipaddress
import socket
import struct
from collections.abc import Iterator

import trio

from dsec.dsecd.gateway.sandboxes import SandboxState, SandboxTable
from dsec.dsecd.gateway.sockets import enlarge_receive_buffer
from dsec.isolation.network.addresses import LOG_GROUP, Address, with_port

_NETLINK_NETFILTER, _CONFIGURE, _REQUEST_WITH_ANSWER = 12, 0x401, 5
_COMMAND, _BIND, _PAYLOAD = 1, 1, 9
_HTTPS_PORT = 443
_SUFFIXES = {socket.IPPROTO_TCP: "", socket.IPPROTO_UDP: "/udp"}


def _packets(data: bytes) -> Iterator[bytes]:
    while len(data) >= 20:
        (size,) = struct.unpack_from("I", data)
        at = 20
        while at + 4 <= size:
            length, kind = struct.unpack_from("HH", data, at)
            if kind == _PAYLOAD:
                yield data[at + 4 : at + length]
            at += max(4, length + -length % 4)
        data = data[size + -size % 4 :]


def _note(sandbox: SandboxState, target: Address, port: int, protocol: int) -> None:
    name = sandbox.names.get(target)
    if name and (protocol, port) == (socket.IPPROTO_UDP, _HTTPS_PORT):
        rule = sandbox.rule_on(name, port)
        if rule and rule.allows:
            return  # a client tries HTTP/3 on an allowed name, and then falls back to TCP
    if protocol in _SUFFIXES:
        subject = with_port(name or target, port) + _SUFFIXES[protocol]
    else:
        subject = str(target)
    sandbox.events.note("denied_connection", subject)


class KernelLog:
    def __init__(self) -> None:
        """It needs root, and the router's namespace."""
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        enlarge_receive_buffer(self._socket)
        body = struct.pack(">2xH", LOG_GROUP) + struct.pack("HHB3x", 5, _COMMAND, _BIND)
        self._socket.send(
            struct.pack("IHH8x", 16 + len(body), _CONFIGURE, _REQUEST_WITH_ANSWER) + body
        )
        if number := -struct.unpack_from("i", self._socket.recv(4096), 16)[0]:
            raise OSError(number, "cannot read nfnetlink_log")
        self._socket.setblocking(False)

    def catch_up(self, sandboxes: SandboxTable, most: int = 100_000) -> None:
        for _ in range(most):
            try:
                data = self._socket.recv(1 << 16)
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    continue
                return
            for packet in _packets(data):
                if packet[0] >> 4 == 4:
                    ends, protocol, start = (
                        (packet[12:16], packet[16:20]),
                        packet[9],
                        packet[0] % 16 * 4,
                    )
                else:
                    ends, protocol, start = (packet[8:24], packet[24:40]), packet[6], 40
                source, target = map(ipaddress.ip_address, ends)
                port = int.from_bytes(packet[start + 2 : start + 4])
                if sandbox := sandboxes.of(source):
                    _note(sandbox, target, port, protocol)

    async def serve(self, sandboxes: SandboxTable) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.catch_up(sandboxes, 256)
