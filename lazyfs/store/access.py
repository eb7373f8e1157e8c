"""Gives async access to the store. Each call runs in a thread, and is retried until a deadline."""

import errno
import functools
import json
import random
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.lazyfs.store import index, urls
from dsec.lazyfs.store.index import Corrupt, Index, layer_key
from dsec.lazyfs.store.objects import MARKER, Listed
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.versions import check_version

FORMAT = 1
_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_HEAD_BYTES = 16 << 10

T = TypeVar("T")
R = TypeVar("R")


def pause_after(failures: int) -> float:
    """Return the seconds to wait before a retry, which back off exponentially with jitter."""
    return min(0.02 * 2.0 ** min(failures, 10), 1) * random.uniform(0.5, 1)


def encode_record(**fields: object) -> bytes:
    return json.dumps({"format": FORMAT, **fields}).encode()


def _decode_record(key: str, parse: Callable[[dict[str, Any]], T], data: bytes) -> T:
    try:
        record = json.loads(data)
        check_version(key, found=record.pop("format"), supported=FORMAT)
        return parse(record)
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
        raise Corrupt(f"{key} is corrupt") from None


class Store:
    """The shared store, with retries and a check of its format.

    Its methods raise DSecErrors. `call` and `packs_of` also let FileNotFoundError pass.

    An empty location is initialized as a store, unless `if_missing` gives the error to raise in
    that case.
    """

    def __init__(self, url: str, timeout_s: float, if_missing: str | None = None) -> None:
        self.url = url
        self._if_missing = if_missing
        self.objects = urls.open_objects(url)
        self.timeout_s = timeout_s
        self._is_checked = False
        self._threads = trio.CapacityLimiter(64)  # its own, since a dead mount keeps them

    def _check_format(self) -> None:
        if self._is_checked:
            return
        if self.objects.is_empty():
            if self._if_missing:
                raise OSError(errno.ESTALE, self._if_missing)
            self.objects.write(MARKER, b"%d\n" % FORMAT)
        try:
            found = self.objects.read(MARKER).decode(errors="replace").strip()
        except FileNotFoundError:
            raise InvalidArgument(
                f"{self.url} is not a DSec store, and not empty; choose another"
            ) from None
        if found != str(FORMAT):
            raise Unsupported(f"the store {self.url} has format {found[:20]!r}; upgrade DSec")
        self._is_checked = True

    async def check(self, timeout_s: float) -> None:
        await self.call(self._check_format, timeout_s)

    async def call(self, work: Callable[[], T], timeout_s: float | None = None) -> T:
        """Run blocking work on the store in a thread, and retry it until the timeout."""

        def attempt() -> T:
            self._check_format()
            return work()

        timeout_s = timeout_s or self.timeout_s
        cause = f"no answer in {timeout_s:g} s"
        failures = 0
        with trio.move_on_after(timeout_s):
            while True:
                try:
                    return await run_blocking(
                        attempt, abandon_on_cancel=True, limiter=self._threads
                    )
                except FileNotFoundError:
                    raise
                except OSError as error:
                    cause = str(error)
                    if error.errno in _LASTING_ERRORS:
                        break
                except Unavailable as error:  # no thread can be started
                    cause = str(error)
                failures += 1
                await trio.sleep(pause_after(failures))
        raise Unavailable(f"the store {self.url} failed: {cause}")

    async def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        timeout_s = self.timeout_s + len(data) / 1e6
        try:
            write = functools.partial(self.objects.write, key, data, durable=durable)
            await self.call(write, timeout_s)
        except FileNotFoundError as error:
            raise Unavailable(f"the store {self.url} has gone: {error}") from None

    async def remove(self, key: str) -> None:
        await self.call(lambda: self.objects.remove(key))

    async def exists(self, key: str) -> bool:
        return await self.call(lambda: self.objects.exists(key))

    async def listing(self, directory: str, timeout_s: float | None = None) -> list[Listed]:
        try:
            return await self.call(lambda: [*self.objects.list(directory)], timeout_s)
        except FileNotFoundError as error:
            raise Unavailable(f"the store {self.url} has gone: {error}") from None

    async def _read(self, key: str, decode: Callable[[bytes], T], if_sound: bool) -> T | None:
        def read() -> T | None:
            try:
                return decode(self.objects.read(key))
            except FileNotFoundError:
                return None
            except Corrupt:
                if if_sound:
                    return None
                raise

        return await self.call(read)

    async def record(
        self, key: str, parse: Callable[[dict[str, Any]], T], *, if_sound: bool = False
    ) -> T | None:
        """Read and parse a JSON record, or return None if there is none.

        With `if_sound`, a corrupt record counts as missing.
        """
        return await self._read(key, functools.partial(_decode_record, key, parse), if_sound)

    async def index(self, digest: str, *, if_sound: bool = False) -> Index | None:
        """Read a layer's index. A missing or corrupt one is treated as in `record`."""
        decode = functools.partial(Index.decode, digest=digest)
        return await self._read(layer_key(digest), decode, if_sound)

    async def packs_of(self, key: str) -> list[str]:
        """Return the packs that a layer uses, reading only the head of its index."""

        def read() -> list[str]:
            data = self.objects.read(key, 0, _HEAD_BYTES)
            if index.head_size(data) > len(data):
                data = self.objects.read(key)
            return index.decode_packs(data)

        return await self.call(read)
