"""Moves a file's bytes from an upstream to a sandbox, either directly or through the cache."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import httpx

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.gateway.services.client import Failure, Head, head_of
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.file_cache import CachedFile, FileCache
from dsec.dsecd.gateway.waits import Outage

_ALGORITHMS = ("md5", "sha1", "sha256", "sha384", "sha512")
_PIECE_BYTES = 16 << 20


class Digest(NamedTuple):
    """What an index says that a file hashes to."""

    algorithm: str
    hexadecimal: str

    @classmethod
    def if_known(cls, algorithm: str, hexadecimal: str) -> "Digest | None":
        """Return the digest, or None if it is empty or the gateway lacks its algorithm."""
        if hexadecimal and algorithm in _ALGORITHMS:
            return cls(algorithm, hexadecimal.lower())
        return None


class _Check:
    """Compares a file with its digest. A file that has none always passes."""

    def __init__(self, digest: Digest | None) -> None:
        self._digest = digest
        self._hash = hashlib.new(digest.algorithm) if digest else None

    def update(self, data: bytes | memoryview) -> None:
        if self._hash:
            self._hash.update(data)

    def verify(self, url: httpx.URL) -> None:
        """Raise Outage unless the bytes so far are the file."""
        if self._digest and self._hash and self._hash.hexdigest() != self._digest.hexadecimal:
            raise Outage(f"{url.host} gave a file that does not match its {self._digest.algorithm}")


async def fill(
    cache: FileCache,
    file: CachedFile,
    response: httpx.Response,
    digest: Digest | None,
    on_progress: Callable[[int], None],
) -> None:
    """Read a response into a file of the cache, if it is a whole file and there is space for it.

    Raise Outage if it does not match the digest.
    """
    length = response.headers.get("content-length", "")
    is_encoded = any(each in response.headers for each in ("content-encoding", "transfer-encoding"))
    if response.status_code != 200 or is_encoded or not length.isdecimal():
        return
    if not cache.allocate(file, size := int(length)):
        return
    file.head = head_of(response)
    check = _Check(digest)
    received = 0
    async for piece in response.aiter_raw():
        file.content[received : received + len(piece)] = piece
        received += len(piece)
        check.update(piece)
        on_progress(len(piece))
        if received < size:  # No sandbox gets all of it before it has been verified.
            file.readable = received
            file.wake_readers()
    check.verify(response.url)
    file.readable = size
    file.is_whole = True


class Transfer:
    """Passes a file on to a sandbox. If one source breaks off, the next continues the file."""

    def __init__(self, exchange: Exchange, digest: Digest | None) -> None:
        self.sent = 0
        self.head: Head | None = None
        self._exchange = exchange
        self._check = _Check(digest)

    async def pass_on_cached(self, file: CachedFile) -> bool:
        """Send a file of the cache as it arrives, and return whether all of it came."""
        while not file.has_failed:
            if self.head is None and file.head:
                self.head = file.head
                await self._exchange.response.begin(*file.head)
            elif self.sent < file.readable:
                piece = file.content[self.sent : min(self.sent + _PIECE_BYTES, file.readable)]
                self._exchange.wait.count_shared_progress(len(piece))
                await self._exchange.write_in_place(piece)
                self.sent += len(piece)
            elif file.is_whole:
                return True
            else:
                await file.wait_for_a_change()
        if self.sent:
            await run_blocking(self._check.update, file.content[: self.sent])
        return False

    async def pass_on(self, response: httpx.Response) -> None:
        """Send what the sandbox still lacks of an upstream's response."""
        head = head_of(response)
        if self.head is None:
            self.head = head
            if response.status_code != 200 or "content-encoding" in response.headers:
                self._check = _Check(None)
            await self._exchange.response.begin(*head)
        elif self.head != head:
            raise Failure(f"{response.url.host} changed the file while it was read")
        received = 0
        async for piece in response.aiter_raw():
            self._exchange.wait.count_progress(len(piece))
            received += len(piece)
            if received > self.sent:
                new = piece[self.sent - received :]
                self._check.update(new)
                if str(received) == response.headers.get("content-length"):
                    self._check.verify(response.url)  # before the sandbox has it all, and goes on
                await self._exchange.response.write(new)
                self.sent = received
        self._check.verify(response.url)
