"""Accepts TLS for the hosts in lock files' URLs, whose names lead to a service."""

import functools
import os
import ssl

import trio

from dsec.dsecd.gateway import certificates


@functools.lru_cache(maxsize=256)
def context_for(host: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with open(os.memfd_create("certificate"), "wb", buffering=0) as file:
        file.write(certificates.for_host(host))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class _Resumed(trio.abc.Stream):
    """A stream of which some bytes have been read already, and are given again."""

    def __init__(self, stream: trio.SocketStream, first: bytes) -> None:
        self._stream = stream
        self._first = first

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        first, self._first = self._first, b""
        return first or await self._stream.receive_some(max_bytes)

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


def accept(stream: trio.SocketStream, first: bytes, host: str) -> trio.abc.Stream:
    """Return the decrypted side of a connection, of which `first` has been read."""
    resumed = _Resumed(stream, first)
    return trio.SSLStream(resumed, context_for(host), server_side=True, https_compatible=True)
