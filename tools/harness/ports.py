"""Reserves loopback ports for servers that are about to be started."""

import contextlib
import socket


def reserve_ports(count: int = 1) -> int:
    """Reserve this many consecutive ports until this process ends, and return the first.

    A socket stays bound to each, so the kernel gives the port to no other program. Nothing listens
    there, and a server can still do so if it sets SO_REUSEADDR, as nearly all do.
    """
    while True:
        with contextlib.ExitStack() as stack:
            holders = [stack.enter_context(socket.socket()) for _ in range(count)]
            holders[0].bind(("127.0.0.1", 0))
            first: int = holders[0].getsockname()[1]
            try:
                for offset in range(1, count):
                    holders[offset].bind(("127.0.0.1", first + offset))
            except (OSError, OverflowError):  # That port is taken, or past the last one.
                continue
            for holder in holders:
                # Set before the bind, this would have let it share another's reserved port.
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                holder.detach()
            return first
