"""The stacks of layers that sandboxes run on: mounted at first use, and unmounted when unused."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs import composition, page_cache
from dsec.lazyfs.mounts import LayerMounts, Mount
from dsec.lazyfs.server_client import LayerServerClient, RunningServer
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Image
from dsec.lazyfs.store.index import layer_key
from dsec.lazyfs.store.leases import Lease
from dsec.lazyfs.store.outage import OutageWatch
from libdsec.errors import DSecError, InvalidArgument, NotFound, Unavailable

MAX_STACK_LAYERS = 127
"""The most stored layers under one sandbox. An overlay takes one more, for a fix-up layer."""
_MAX_UNUSED = 256
_LONGEST_RECORDING_S = 120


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
    files: list[str] = field(default_factory=list)
    """The file that is mounted at each of `directories`."""


def layers_of(images: Sequence[Image]) -> dict[str, str]:
    """Map each layer's digest, lowest first, to the name of the image that it came with.

    A layer that occurs twice counts only at its upper position.
    """
    pairs = [(digest, image.name) for image in images for digest in image.layers]
    layers = dict(pairs)
    order = dict.fromkeys(digest for digest, _ in reversed(pairs))
    if len(order) > MAX_STACK_LAYERS:
        raise InvalidArgument(
            f"these come to {len(order)} layers, and the limit is {MAX_STACK_LAYERS}"
        )
    return {digest: layers[digest] for digest in reversed(order)}


class Stacks:
    """Builds stacks on demand, shares them among sandboxes, and drops those that go unused."""

    def __init__(
        self,
        store: Store,
        outage: OutageWatch,
        lease: Lease,
        mounts: LayerMounts,
        server_client: LayerServerClient,
        nursery: trio.Nursery,
        unmount_after_s: float,
    ) -> None:
        self._store = store
        self._lease = lease
        self._mounts = mounts
        self._server_client = server_client
        self._outage = outage
        self._nursery = nursery
        self._unmount_after_s = unmount_after_s
        self._ready: dict[tuple[str, ...], Stack] = {}
        self._building = SingleFlight[tuple[str, ...], Stack](nursery)
        self._unused: dict[Stack, float] = {}
        self._has_unused = trio.Event()
        self._dropping = trio.Lock()

    async def acquire(self, images: Sequence[Image], report: Report) -> Stack:
        """Return the images' stack, which the caller must release.

        Concurrent callers share one build, which continues if they are cancelled.
        """
        key = tuple([image.digest for image in images])
        while (stack := self._ready.get(key)) is None or self.is_lost(stack):
            await self._building.join(key, lambda report: self._build(key, images, report), report)
        stack.users += 1
        self._unused.pop(stack, None)
        return stack

    def is_lost(self, stack: Stack) -> bool:
        """Return whether the layer server that served this stack has died."""
        return stack.server is not None and stack.server is not self._server_client.running

    def adopt(self, digests: list[str], served: list[str]) -> Stack:
        """Return a stack that keeps the layers of a sandbox which an earlier daemon started."""
        mounts = [self._mounts.keep_cached(digest) for digest in digests if digest not in served]
        self._lease.add(map(layer_key, digests))
        server = self._server_client.running if served else None
        return Stack(digests, mounts=mounts, served=served, server=server, users=1)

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

    async def _hold(self, digests: list[str]) -> None:
        """Protect the layers from `gc` with the node's lease, and check that they still exist."""

        async def check(digest: str) -> None:
            if not await self._store.exists(layer_key(digest)):
                raise NotFound(f"the layer {digest} is no longer in the store")

        with trio.move_on_after(3 * self._store.timeout_s):
            await self._lease.announce()
            await self._lease.await_sweeps({*map(layer_key, digests)})
            await for_each(digests, check, 16)
            return
        raise Unavailable("a layer is being removed from the store, or the store does not answer")

    async def _hold_unless_cached(self, digests: list[str]) -> None:
        """Call `_hold`, but skip it if the store is down and all the layers are cached.

        The lease lists them in any case, and reaches the store when that is back.
        """
        if await self._outage.run_unless_down(lambda: self._hold(digests)):
            return
        if await run_blocking(self._mounts.not_sealed, digests):
            await self._hold(digests)

    async def _build(self, key: tuple[str, ...], images: Sequence[Image], report: Report) -> Stack:
        names = layers_of(images)
        stack = Stack([*names], key=key)
        mounts: dict[str, Mount] = {}

        async def step(digest: str | None) -> None:
            if digest is None:
                await self._hold_unless_cached(stack.digests)
            else:
                mounts[digest] = mount = await self._mounts.acquire(digest, report)
                stack.mounts.append(mount)

        self._lease.add(map(layer_key, names))
        try:
            if self._server_client.is_lazy:
                self._nursery.start_soon(self._prefetch, stack)
            await for_each([None, *names], step, 16)
            stack.directories = [mounts[digest].directory for digest in names]
            stack.files = [mounts[digest].file for digest in names]
            stack.served = [digest for digest in names if mounts[digest].server]
            for digest in stack.served:
                stack.server = mounts[digest].server
                if self.is_lost(stack):
                    raise Unavailable("the layer server has died")
            if len(images) > 1:
                await self._fix_up(
                    stack, [*map(composition.Part, stack.directories, names.values())]
                )
        except BaseException:
            await self._drop(stack)
            raise
        self._ready[key] = stack
        stack.is_built.set()
        self._mark_unused(stack)
        return stack

    async def _fix_up(self, stack: Stack, parts: list[composition.Part]) -> None:
        """Put a fix-up layer on top of the stack, if any directory's metadata needs correcting."""
        try:
            tree = await run_blocking(composition.fixup_layer, parts)
        except OSError as error:
            raise Unavailable(f"cannot read the layers' directories: {error}") from None
        if tree:
            stack.mounts.append(await self._mounts.mount_tree(tree))
            stack.directories.append(stack.mounts[-1].directory)
            stack.files.append(stack.mounts[-1].file)

    async def _prefetch(self, stack: Stack) -> None:
        """Prefetch the layers that have a prefetch list, and record the others' first run."""
        unlisted: list[str] = []
        arrivals, arrived = trio.open_memory_channel[dict[str, Any]](math.inf)

        def on_event(event: dict[str, Any]) -> None:
            unlisted.extend(event.get("unlisted", ()))
            if "files" in event:
                arrivals.send_nowait(event)

        with stack.prefetching, contextlib.suppress(DSecError):
            absent = await run_blocking(self._mounts.not_sealed, stack.digests)
            if not absent:
                return
            where: dict[str, Any] = {"stack": stack.digests, "digests": absent}
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._warm, stack, arrived)
                with arrivals, contextlib.suppress(DSecError):
                    async with self._server_client.request("prefetch", on_event, **where):
                        stack.is_recording = bool(unlisted)
            if not unlisted:
                return
            try:
                with trio.move_on_after(_LONGEST_RECORDING_S):
                    await stack.has_run.wait()
                where["digests"] = [digest for digest in unlisted if digest in stack.served]
                if where["digests"]:
                    async with self._server_client.request("record", **where):
                        pass
            finally:
                stack.is_recording = False

    async def _warm(self, stack: Stack, arrived: trio.MemoryReceiveChannel[dict[str, Any]]) -> None:
        """Read prefetched parts of files into the page cache as they arrive."""
        async for event in arrived:
            await stack.is_built.wait()
            if event["layer"] in stack.served:
                directory = stack.directories[stack.digests.index(event["layer"])]
                with contextlib.suppress(Unavailable):  # no thread can be started
                    await run_blocking(
                        page_cache.warm_files, directory, event["files"], abandon_on_cancel=True
                    )

    async def _drop(self, stack: Stack) -> None:
        if self._ready.get(stack.key) is stack:
            del self._ready[stack.key]
        with trio.CancelScope(shield=True):
            with trio.move_on_after(2):
                while stack.is_recording and stack.has_run.is_set():
                    await trio.sleep(0.005)
            stack.prefetching.cancel()
            for mount in stack.mounts:
                await self._mounts.release(mount)
        self._lease.drop(map(layer_key, stack.digests))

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
