"""The stacks of layers that sandboxes run on: mounted at first use, and unmounted when unused."""

import abc
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import trio

from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.mounts import Mount
from dsec.lazyfs.server_client import LayerServerClient, RunningServer
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import DSecError, InvalidArgument

MAX_STACK_LAYERS = 127
"""The most stored layers under one sandbox. An overlay takes one more, for a fix-up layer."""
_MAX_UNUSED = 256
_CHECK_FOR_WHOLE_EVERY_S = 1


@dataclass(eq=False)
class Stack:
    """The mounted layers of one combination of images, which all its sandboxes share."""

    digests: list[str]
    """The digests of the stored layers, lowest first."""
    mounts: list[Mount] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    served: list[str] = field(default_factory=list)
    """The layers that are read through `server`."""
    server: RunningServer | None = None
    users: int = 0
    key: tuple[str, ...] = ()
    is_built: trio.Event = field(default_factory=trio.Event, init=False)
    has_run: trio.Event = field(default_factory=trio.Event, init=False)
    prefetching: trio.CancelScope = field(default_factory=trio.CancelScope, init=False)
    is_recording: bool = field(default=False, init=False)
    checked_at: float = field(default_factory=time.monotonic, init=False)
    """When it was last known that none of `served` is whole in the cache."""
    files: list[str] = field(default_factory=list)
    """The file that is mounted at each of `directories`."""


def without_repeats(digests: Sequence[str]) -> list[str]:
    """Return some layers, lowest first. One that occurs twice counts only at its upper position."""
    return [*dict.fromkeys(reversed(digests))][::-1]


def layers_of(images: Sequence[Image]) -> dict[str, str]:
    """Map each layer's digest, lowest first, to the name of the image that it came with."""
    pairs = [(digest, image.name) for image in images for digest in image.layers]
    layers = dict(pairs)
    order = without_repeats([digest for digest, _ in pairs])
    if len(order) > MAX_STACK_LAYERS:
        raise InvalidArgument(
            f"these come to {len(order)} layers, and the limit is {MAX_STACK_LAYERS}"
        )
    return {digest: layers[digest] for digest in order}


class Stacks(abc.ABC):
    """Builds stacks on demand, shares them among sandboxes, and drops those that go unused.

    `MountedStacks` builds them itself, and `BorrowedStacks` gets them from the supervisor.
    """

    def __init__(
        self,
        cache: CacheDirectory,
        server_client: LayerServerClient,
        nursery: trio.Nursery,
        unmount_after_s: float,
    ) -> None:
        self.before_drop: Callable[[Stack], Awaitable[None]] | None = None
        """If set, this is to end whatever has a stack's layers mounted without being its user."""
        self._cache = cache
        self._nursery = nursery
        self._server_client = server_client
        self._unmount_after_s = unmount_after_s
        self._ready: dict[tuple[str, ...], Stack] = {}
        self._building = SingleFlight[tuple[str, ...], Stack](nursery)
        self._unused: dict[Stack, float] = {}
        self._has_unused = trio.Event()
        self._dropping = trio.Lock()

    @abc.abstractmethod
    async def _build(self, images: Sequence[Image], report: Report) -> Stack:
        """Return a new stack of these images' layers, whose directories are mounted."""

    @abc.abstractmethod
    async def _take_apart(self, stack: Stack) -> None:
        """Give back all that a stack holds. It has no user."""

    async def acquire(self, images: Sequence[Image], report: Report) -> Stack:
        """Return the images' stack, which the caller must release.

        Concurrent callers share one build, which continues if they are cancelled.
        """
        key = tuple([image.digest for image in images])
        while (stack := self._ready.get(key)) is None or self.is_lost(stack):
            await self._building.join(key, lambda report: self._add(key, images, report), report)
        if self._has_a_layer_become_whole(stack):
            stack.checked_at = math.inf
            self._nursery.start_soon(self._replace, stack, images)
        stack.users += 1
        self._unused.pop(stack, None)
        return stack

    def _has_a_layer_become_whole(self, stack: Stack) -> bool:
        """Say whether a new stack would need the layer server less. This seldom looks."""
        if not stack.served or time.monotonic() < stack.checked_at + _CHECK_FOR_WHOLE_EVERY_S:
            return False
        stack.checked_at = time.monotonic()
        return any(map(self._cache.has_sealed, stack.served))

    async def _replace(self, old: Stack, images: Sequence[Image]) -> None:
        """Build a stack anew for later users. The old one serves until then, and keeps its own."""
        build = functools.partial(self._add, old.key, images)
        with contextlib.suppress(DSecError):  # as when the store is away
            await self._building.join(old.key, build, lambda progress: None)
        old.checked_at = time.monotonic()

    async def _add(self, key: tuple[str, ...], images: Sequence[Image], report: Report) -> Stack:
        stack = self._ready[key] = await self._build(images, report)
        stack.key = key
        self._mark_unused(stack)
        return stack

    def is_lost(self, stack: Stack) -> bool:
        """Return whether the layer server that served this stack has died."""
        return stack.server is not None and stack.server is not self._server_client.running

    def adopt(self, digests: list[str], served: list[str]) -> Stack:
        """Return a stack that keeps the layers of a sandbox which an earlier daemon started."""
        server = self._server_client.running if served else None
        return Stack(digests, served=served, server=server, users=1)

    def release(self, stack: Stack, *, has_run: bool) -> None:
        """Drop one use of a stack. `has_run` ends the recording of its first run's reads."""
        if has_run:
            stack.has_run.set()
        stack.users -= 1
        if not stack.users:
            self._mark_unused(stack)

    def _mark_unused(self, stack: Stack) -> None:
        self._unused[stack] = trio.current_time()
        if len(self._unused) in (1, _MAX_UNUSED + 1):
            self._has_unused.set()

    async def _drop(self, stack: Stack) -> None:
        if self._ready.get(stack.key) is stack:
            del self._ready[stack.key]
        with trio.CancelScope(shield=True):
            if self.before_drop:
                await self.before_drop(stack)
            await self._take_apart(stack)

    async def drop_unused(self, unused_for_s: float = 0) -> None:
        async with self._dropping:
            while self._unused:
                stack, since = next(iter(self._unused.items()))
                if len(self._unused) <= _MAX_UNUSED and trio.current_time() < since + unused_for_s:
                    break
                del self._unused[stack]
                await self._drop(stack)

    async def run(self) -> None:
        """Drop stacks that have gone unused for long enough, until cancelled."""
        while True:
            self._has_unused = trio.Event()
            oldest = next(iter(self._unused.values()), math.inf)
            with trio.move_on_at(oldest + self._unmount_after_s):
                await self._has_unused.wait()
            await trio.sleep(0.5)  # so that a run of creates and stops seldom wakes it
            await self.drop_unused(self._unmount_after_s)
