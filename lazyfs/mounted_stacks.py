"""Mounts the layers of stacks, protects them in the store, and prefetches what they will read."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs import composition, page_cache
from dsec.lazyfs.mounts import LayerMounts, Mount
from dsec.lazyfs.server_client import LayerServerClient
from dsec.lazyfs.stacks import Stack, Stacks, layers_of
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.catalog import Image
from dsec.lazyfs.store.index import layer_key
from dsec.lazyfs.store.leases import Lease
from dsec.lazyfs.store.outage import OutageWatch
from libdsec.errors import DSecError, NotFound, Unavailable

_LONGEST_RECORDING_S = 120


class MountedStacks(Stacks):
    """The supervisor's stacks. It alone mounts stored layers, so each has one page cache."""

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
        super().__init__(mounts.cache, server_client, nursery, unmount_after_s)
        self._store = store
        self._lease = lease
        self._mounts = mounts
        self._outage = outage

    def adopt(self, digests: list[str], served: list[str]) -> Stack:
        stack = super().adopt(digests, served)
        stack.mounts = [self._mounts.keep_cached(each) for each in digests if each not in served]
        self._lease.add(map(layer_key, digests))
        return stack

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

    async def _build(self, images: Sequence[Image], report: Report) -> Stack:
        names = layers_of(images)
        stack = Stack([*names])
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
            await self._take_apart(stack)
            raise
        stack.is_built.set()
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

    async def _take_apart(self, stack: Stack) -> None:
        with trio.CancelScope(shield=True):
            with trio.move_on_after(2):
                while stack.is_recording and stack.has_run.is_set():
                    await trio.sleep(0.005)
            stack.prefetching.cancel()
            for mount in stack.mounts:
                await self._mounts.release(mount)
        self._lease.drop(map(layer_key, stack.digests))
