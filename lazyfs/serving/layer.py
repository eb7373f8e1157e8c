"""One open layer: reads from it, and the fetches that they share."""

import contextlib
import math
import os
import time
from bisect import bisect_left, bisect_right
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.serving import fetch_plan
from dsec.lazyfs.serving.chunk_files import ChunkFile
from dsec.lazyfs.serving.counters import Counter, Counters
from dsec.lazyfs.serving.outage_log import OutageLog, Wait
from dsec.lazyfs.serving.space import Space
from dsec.lazyfs.store.access import Store, pause_after
from dsec.lazyfs.store.chunks import unpack
from dsec.lazyfs.store.index import Index, layer_key
from libdsec.errors import Unavailable

Chunk = bytes | bytearray
OnGroup = Callable[[list[int]], Awaitable[None]]

_RECENT_CHUNKS = 256
_LEAST_FETCHES_AT_ONCE = 6
_COMPLETING_FETCHES_AT_ONCE = 2
"""Few, so that they leave the link to the reads that a program waits for."""
_HOT_SHARE = 0.5
"""A layer is completed in the background once the cache has this share of its chunks."""
_ASK_AGAIN_AFTER_S = 5.0
# The kernel asks again for what has failed, and a program goes on to its next file. So for a
# moment after a failure, and until a fetch succeeds, a read is given little time.
_FAIL_FAST_FOR_S = 0.25
_SHORT_TIMEOUT_S = 0.1


@dataclass
class Shared:
    """The state that all open layers share. A new daemon may replace `store`."""

    store: Store
    space: Space
    counters: Counters
    outage_log: OutageLog
    nursery: trio.Nursery
    recent: OrderedDict[bytes, Chunk] = field(default_factory=OrderedDict)
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    background: trio.Semaphore = field(init=False)
    fetchers: trio.Semaphore = field(default_factory=lambda: trio.Semaphore(128))
    threads: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(math.inf))

    def __post_init__(self) -> None:
        self.background = trio.Semaphore(min(max(16, 2 * self.cores), 96))

    def remember(self, chunk_hash: bytes, data: Chunk) -> None:
        self.recent[chunk_hash] = data
        self.recent.move_to_end(chunk_hash)
        if len(self.recent) > _RECENT_CHUNKS:
            self.recent.popitem(last=False)


@dataclass(eq=False)
class _Pending:
    """A chunk that is being fetched, or waited for."""

    retry_at: float = 0
    changed: trio.Event = field(default_factory=trio.Event)
    data: bytes | None = None
    users: int = 0
    failures: int = 0
    cause: str = "the store did not answer"

    def wake(self) -> None:
        self.changed.set()
        self.changed = trio.Event()


async def _ignore(group: list[int]) -> None:
    pass


class Layer:
    """Serves reads of one layer from the cache, and fetches missing chunks from the store."""

    def __init__(self, shared: Shared, digest: str, file: ChunkFile) -> None:
        self.digest = digest
        self.file = file
        self.completing = trio.CancelScope()
        """Cancelling this ends the fetching of the rest of a hot layer."""
        self.metadata_bytes = file.starts[file.index.metadata_chunks]
        self._is_hot = False
        self._expected: dict[int, list[int]] = {}
        """For each chunk of a prefetch list, those that are fetched with it."""
        self._shared = shared
        self._index = file.index
        self._pending: dict[int, _Pending] = {}
        self._fail_fast_until = 0.0
        self._is_sealing = False

    async def read(self, offset: int, size: int) -> list[memoryview]:
        """Return bytes of the layer, in pieces. Raise Unavailable if they do not come in time."""
        starts = self.file.starts
        end = min(offset + size, self.file.size)
        numbers = self.chunks_at(offset, size)
        self._fetch_with_neighbours(numbers)
        self.fetch_ahead(offset, size)
        pieces = []
        for number in numbers:
            data = memoryview(await self._chunk(number, is_demand=True))
            pieces.append(data[max(0, offset - starts[number]) : end - starts[number]])
        if end > starts[-1]:
            pieces.append(memoryview(bytes(max(0, end - max(offset, starts[-1])))))
        return pieces

    def chunks_at(self, offset: int, size: int) -> range:
        starts = self.file.starts
        first = max(0, bisect_right(starts, offset) - 1)
        return range(first, min(bisect_left(starts, offset + size), len(starts) - 1))

    def has(self, number: int) -> bool:
        return self.file.has(number) or self._index.hash(number) in self._shared.recent

    def _is_absent(self, number: int) -> bool:
        return not (self.has(number) or number in self._pending)

    def expect(self, numbers: list[int]) -> None:
        """Note the chunks of a prefetch list, so that nothing near them is fetched on a guess."""
        self._expected |= {number: group for group in self._reads(numbers) for number in group}

    def _reads(self, numbers: Iterable[int]) -> list[list[int]]:
        """Return those of the chunks that are absent, grouped into reads of the store."""
        least = self._shared.store.objects.least_read_bytes
        return fetch_plan.reads(self._index, filter(self._is_absent, numbers), least)

    def _fetch_with_neighbours(self, numbers: range) -> None:
        """Start fetching the chunks that a read needs, and those that come at little more cost."""
        shared = self._shared
        if absent := [*filter(self._is_absent, numbers)]:
            least = shared.store.objects.least_read_bytes
            near = [
                number
                for each in absent
                for number in self._expected.get(each)
                or fetch_plan.neighbours(self._index, each, least)
            ]
            for group in self._reads(absent + near):
                if not {*group}.isdisjoint(absent):
                    shared.nursery.start_soon(self._fetch, self._claim(group))

    def fetch_ahead(self, offset: int, size: int) -> None:
        """Start fetching the chunks that are likely to be read after these bytes."""
        shared = self._shared
        numbers = self.chunks_at(offset, size)
        if numbers and offset >= self.metadata_bytes and numbers[-1] not in self._expected:
            for group in self._reads(fetch_plan.ahead(self._index, numbers[-1], self.file.ranks)):
                if shared.background.value:
                    shared.background.acquire_nowait()
                    shared.nursery.start_soon(self._fetch_ahead, self._claim(group))

    async def _fetch_ahead(self, claimed: dict[int, _Pending]) -> None:
        try:
            await self._fetch(claimed)
        finally:
            self._shared.background.release()

    async def _chunk(self, number: int, *, is_demand: bool) -> Chunk:
        shared = self._shared
        chunk_hash = self._index.hash(number)
        data = shared.recent.get(chunk_hash)
        if data is None and self.file.has(number):
            try:
                data = self.file.read(number, os.RWF_NOWAIT)
            except BlockingIOError:
                data = await run_blocking(self.file.read, number)
        if is_demand:
            shared.counters.add(Counter.MISSES if data is None else Counter.HITS)
        if data is None:
            with shared.outage_log.waiting(self.digest) as wait:
                data = await self._wait_for(number, wait)
        shared.remember(chunk_hash, data)
        return data

    async def _wait_for(self, number: int, wait: Wait) -> bytes:
        """Wait for a chunk, and retry its fetch until the store's timeout has passed."""
        timeout_s = self._shared.store.timeout_s
        fails_fast = wait.start < self._fail_fast_until
        deadline = wait.start + (_SHORT_TIMEOUT_S if fails_fast else timeout_s)
        pending = self._use(number)
        try:
            while pending.data is None:
                now = time.monotonic()
                wait.has_failed = bool(pending.failures)
                if now >= deadline or (fails_fast and pending.failures):
                    self._fail_fast_until = now + _FAIL_FAST_FOR_S
                    raise Unavailable(f"{pending.cause}, for {timeout_s:g} s")
                if now >= pending.retry_at:
                    self._shared.nursery.start_soon(self._fetch, self._claim([number]))
                with trio.move_on_after(min(pending.retry_at, deadline) - now):
                    await pending.changed.wait()
            return pending.data
        finally:
            self._leave(number)

    def _use(self, number: int) -> _Pending:
        pending = self._pending.get(number) or self._pending.setdefault(number, _Pending())
        pending.users += 1
        return pending

    def _leave(self, number: int) -> None:
        self._pending[number].users -= 1
        if not self._pending[number].users:
            del self._pending[number]

    def _claim(self, group: list[int]) -> dict[int, _Pending]:
        """Mark chunks as pending, for `_fetch`. From now on, reads of them wait for that fetch."""
        claimed = {number: self._use(number) for number in group}
        for pending in claimed.values():
            pending.retry_at = math.inf  # while it waits its turn, a second try would not help
        return claimed

    def _download(
        self, numbers: list[int], reload_index: bool
    ) -> tuple[dict[int, bytes], int, float]:
        """Read chunks from the store, blocking until they arrive.

        Return the chunks that are intact, the number of bytes read, and the seconds that the store
        took.
        """
        objects = self._shared.store.objects
        index = self._index
        if reload_index:  # another publisher may have put the same chunks in other packs
            with contextlib.suppress(OSError):
                self._index = index = Index.decode(
                    objects.read(layer_key(self.digest)), self.digest
                )
        chunks = {}
        size = 0
        seconds = 0.0
        for group in fetch_plan.reads(index, numbers, objects.least_read_bytes):
            pack, start, _ = index.place(group[0])
            began = time.monotonic()
            with self._shared.outage_log.store_request():
                end = sum(index.place(group[-1])[1:])
                stored = objects.read(index.packs[pack], start, end - start)
            size = size + len(stored)
            seconds = seconds + time.monotonic() - began
            for number in group:
                _, offset, length = index.place(number)
                piece = memoryview(stored)[offset - start : offset - start + length]
                if data := unpack(piece, index.sizes[number], index.hash(number)):
                    chunks[number] = data
        return chunks, size, seconds

    async def _try(self, wanted: dict[int, _Pending]) -> dict[int, bytes]:
        """Download the chunks, tell each one's readers the outcome, and return those that came."""
        shared = self._shared
        chunks: dict[int, bytes] = {}
        cause = "the store gave a corrupt chunk"
        timeout_s = min(_ASK_AGAIN_AFTER_S, shared.store.timeout_s / 2)
        for pending in wanted.values():
            pending.retry_at = time.monotonic() + timeout_s
            pending.wake()
        try:
            reload_index = any(pending.failures % 16 == 2 for pending in wanted.values())
            chunks, size, seconds = await run_blocking(
                self._download,
                [*wanted],
                reload_index,
                abandon_on_cancel=True,
                limiter=shared.threads,
            )
        except Exception as error:
            cause = str(error) or repr(error)
            shared.counters.add(Counter.FETCH_ERRORS)
        else:
            shared.counters.note_fetch(size, seconds)
            shared.counters.add(Counter.CORRUPT_CHUNKS, len(wanted) - len(chunks))
        for number, pending in wanted.items():
            if number in chunks:
                pending.data = chunks[number]
                self._fail_fast_until = 0
                shared.remember(self._index.hash(number), chunks[number])
            else:
                pending.failures = pending.failures + 1
                pending.cause = cause
                pending.retry_at = time.monotonic() + pause_after(pending.failures)
            pending.wake()
        return chunks

    async def _fetch(self, claimed: dict[int, _Pending]) -> None:
        """Try once to fetch and cache the chunks. Readers that wait for one do the retrying."""
        try:
            async with self._shared.fetchers:
                wanted = {n: pending for n, pending in claimed.items() if pending.data is None}
                chunks = await self._try(wanted) if wanted else {}
            with contextlib.suppress(Unavailable):  # no thread can be started
                await run_blocking(self.file.write, chunks)
        finally:
            for number in claimed:
                self._leave(number)
        self.seal_if_complete()
        if chunks and not self._is_hot and self.file.missing_share <= 1 - _HOT_SHARE:
            self._is_hot = True
            self._shared.nursery.start_soon(self._complete)

    async def _complete(self) -> None:
        """Fetch the rest of the layer, unless that would push anything out of the cache."""
        missing = [number for number in range(len(self._index)) if not self.file.has(number)]
        size = sum(self._index.sizes[number] for number in missing)
        with self.completing, contextlib.suppress(OSError, Unavailable):
            if missing and size <= await run_blocking(self._shared.space.directory.free_space):
                await self._prefetch(missing, _ignore, _COMPLETING_FETCHES_AT_ONCE)

    def seal_if_complete(self) -> None:
        async def seal() -> None:
            with contextlib.suppress(OSError, Unavailable), self._pinned():
                await run_blocking(self.file.seal, self._shared.cores)
            self._is_sealing = False

        if (
            not (self._is_sealing or self.file.is_sealed or self.file.pins)
            and self.file.is_complete
        ):
            self._is_sealing = True
            self._shared.nursery.start_soon(seal)

    @contextlib.contextmanager
    def _pinned(self) -> Iterator[None]:
        self.file.pins += 1
        try:
            yield
        finally:
            self.file.pins -= 1

    async def prefetch(self, numbers: Iterable[int], on_step: OnGroup) -> None:
        """Try once to fetch each of the chunks, in a few large reads.

        A read that needs one of them sooner does not wait for the prefetch to reach it.
        """
        await self._prefetch(numbers, on_step, max(_LEAST_FETCHES_AT_ONCE, self._shared.cores))

    async def _prefetch(self, numbers: Iterable[int], on_step: OnGroup, at_once: int) -> None:
        async def fetch(group: list[int]) -> None:
            async with self._shared.background:
                if absent := [*filter(self._is_absent, group)]:
                    done = trio.Event()
                    self._shared.nursery.start_soon(run, self._claim(absent), done)
                    with trio.move_on_after(_ASK_AGAIN_AFTER_S):
                        await done.wait()
            await on_step(group)

        async def run(claimed: dict[int, _Pending], done: trio.Event) -> None:
            await self._fetch(claimed)  # not cancelled with the caller, since reads may wait on it
            done.set()

        await for_each(self._reads(numbers), fetch, at_once)

    async def require_metadata(self) -> None:
        await self._require(range(self._index.metadata_chunks), _ignore)

    async def _require(self, numbers: range, on_step: OnGroup) -> None:
        """Bring chunks into the cache as `prefetch` does, but wait and retry as a read does."""
        for start in numbers[::4096]:  # in parts, so that an absent store is soon found out
            part = range(start, min(start + 4096, numbers.stop))
            await self.prefetch(part, on_step)
            while missing := [number for number in part if not self.file.has(number)]:
                data = await self._chunk(missing[0], is_demand=False)
                await run_blocking(self.file.write, {missing[0]: bytes(data)})
                if not self.file.has(missing[0]):
                    raise OSError(f"the cache cannot be written: {self.file.write_error}")
                await self.prefetch(missing[1:], on_step)

    async def make_whole(self, on_step: OnGroup = _ignore) -> None:
        """Fetch the whole layer into the cache, and seal its file."""
        with self._pinned():
            for _ in range(3):  # the check finds out what was damaged on the disk
                await self._require(range(len(self._index)), on_step)
                if await run_blocking(self.file.seal, self._shared.cores):
                    return
        raise OSError("the cache's disk does not keep what is written to it")
