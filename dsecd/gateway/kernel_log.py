"""Reads the packets that the router's firewall has refused, and records them as events."""

import errno
import ipaddress
import socket
import struct
from collections.abc import Iterator

import trio

from dsec.dsecd.gateway.sandboxes import SandboxState, SandboxTable
from dsec.dsecd.gateway.sockets import enlarge_receive_buffer
from dsec.isolation.network.addresses import LOG_GROUP, Address, with_port

_NETLINK_NETFILTER = 12
_CONFIGURE = 0x401  # NFNL_SUBSYS_ULOG << 8 | NFULNL_MSG_CONFIG
_REQUEST_WITH_ANSWER = 5  # NLM_F_REQUEST | NLM_F_ACK
_COMMAND = 1  # NFULA_CFG_CMD
_BIND = 1  # NFULNL_CFG_CMD_BIND
_PAYLOAD = 9  # NFULA_PAYLOAD
_HTTPS_PORT = 443
_SUFFIXES = {socket.IPPROTO_TCP: "", socket.IPPROTO_UDP: "/udp"}


def _packets(data: bytes) -> Iterator[bytes]:
    """Yield the IP packets in a batch of netlink messages."""
    while len(data) >= 20:
        (size,) = struct.unpack_from("I", data)
        at = 20
        while at + 4 <= size:
            length, kind = struct.unpack_from("HH", data, at)
            if kind == _PAYLOAD:
                yield data[at + 4 : at + length]
            at += max(4, length + -length % 4)
        data = data[size + -size % 4 :]


def _parse_packet(packet: bytes) -> tuple[Address, Address, int, int]:
    """Return an IP packet's source, its target, the target's port and the protocol."""
    if packet[0] >> 4 == 4:
        source, target = packet[12:16], packet[16:20]
        protocol = packet[9]
        header_size = packet[0] % 16 * 4
    else:
        source, target = packet[8:24], packet[24:40]
        protocol = packet[6]
        header_size = 40
    port = int.from_bytes(packet[header_size + 2 : header_size + 4])
    return ipaddress.ip_address(source), ipaddress.ip_address(target), port, protocol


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
    """A subscription to nfnetlink_log. Creating one needs root, and the router's namespace."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
        enlarge_receive_buffer(self._socket)
        body = struct.pack(">2xH", LOG_GROUP) + struct.pack("HHB3x", 5, _COMMAND, _BIND)
        self._socket.send(
            struct.pack("IHH8x", 16 + len(body), _CONFIGURE, _REQUEST_WITH_ANSWER) + body
        )
        if number := -struct.unpack_from("i", self._socket.recv(4096), 16)[0]:
            raise OSError(number, "cannot read nfnetlink_log")
        self._socket.setblocking(False)

    def catch_up(self, sandboxes: SandboxTable, max_reads: int = 100_000) -> None:
        """Record an event for each packet that has been logged so far, without waiting for more."""
        for _ in range(max_reads):
            try:
                data = self._socket.recv(1 << 16)
            except OSError as error:
                if error.errno == errno.ENOBUFS:
                    continue
                return
            for packet in _packets(data):
                source, target, port, protocol = _parse_packet(packet)
                if sandbox := sandboxes.of(source):
                    _note(sandbox, target, port, protocol)

    async def serve(self, sandboxes: SandboxTable) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            self.catch_up(sandboxes, 256)
