"""The layer server's answers to the daemon's requests."""

import contextlib
import os
import secrets
import threading
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service_main import Dispatcher
from dsec.dsecd.common.tasks import in_background
from dsec.lazyfs.cache import CacheDirectory, CacheLimits
from dsec.lazyfs.serving import VERSION, replay
from dsec.lazyfs.serving.counters import Counters
from dsec.lazyfs.serving.layer import Layer, Shared
from dsec.lazyfs.serving.open_layers import OpenLayers
from dsec.lazyfs.serving.outage_log import OutageLog
from dsec.lazyfs.serving.space import Space
from dsec.lazyfs.store import prefetch
from dsec.lazyfs.store.access import Store
from libdsec import wire
from libdsec.errors import DSecError

SMALL_LAYER_BYTES = 4 << 20
"""A layer that is no larger is fetched whole, which is quicker than setting up a device for it."""
_FIRST_TIMEOUT_S = 1


def _store(settings: dict[str, Any]) -> Store:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(settings["environment"])
    return Store(settings["store"], settings["store_patience_s"], if_missing="it is empty")


class Server:
    """Opens, prefetches and records layers. It exits once it has no daemon and no open layer."""

    def __init__(self, settings: dict[str, Any], nursery: trio.Nursery) -> None:
        cache = CacheDirectory(Path(settings["cache"]), CacheLimits(*settings["cache_limits"]))
        counters = Counters()
        self._shared = Shared(
            _store(settings), Space(cache), counters, OutageLog(counters), nursery
        )
        self.layers = OpenLayers(self._shared)
        self._settings = settings
        self._id = secrets.token_hex(8)
        self._daemons = 0
        self._events, self._unsent_events = trio.open_memory_channel[dict[str, str]](100)

    def note_failure(self, digest: str, cause: str) -> None:
        if self._shared.outage_log.note_failure(digest, cause):
            with contextlib.suppress(trio.WouldBlock):
                self._events.send_nowait({"layer": digest, "cause": cause})

    async def serve(self) -> None:
        threading.Thread(target=self._shared.outage_log.run_heartbeat, daemon=True).start()
        dispatcher = Dispatcher(
            calls={"outages": self._outages},
            streams={
                "attach": self._attach,
                "open": self._open,
                "prefetch": self._prefetch,
                "record": self._record,
            },
        )
        await dispatcher.serve()

    async def _attach(self, channel: Channel, settings: dict[str, Any]) -> None:
        shared = self._shared
        if settings != self._settings:
            shared.store = _store(settings)
            self._settings = settings
            shared.space.directory.limits = CacheLimits(*settings["cache_limits"])
        self._daemons += 1
        try:
            # A client's first request is slow, which no create should have to wait for.
            with contextlib.suppress(DSecError):
                await shared.store.check(_FIRST_TIMEOUT_S)
            about = {"version": VERSION, "id": self._id, "counters": shared.counters.fd}
            await channel.send(wire.REPLY, about | {"pid": os.getpid()})
            async for event in self._unsent_events:
                await channel.send(wire.EVENT, event)
        finally:
            self._daemons -= 1
            shared.nursery.start_soon(self._exit_when_unused)

    async def _exit_when_unused(self) -> None:
        while not self._daemons:
            if not self.layers.by_digest:
                os._exit(0)  # threads may be stuck on the store
            await trio.sleep(0.2)

    async def _open(self, channel: Channel, digest: str, whole: bool) -> None:
        """Hold a layer open, and reply whether it is sealed, and with its metadata's size."""
        async with self.layers.use(digest) as layer:
            size = layer.file.starts[-1]
            most = self._shared.space.directory.limits.most_bytes
            if whole:
                await self._make_whole(channel, layer)
            else:
                # With no space in the cache, even metadata is fetched on demand.
                with contextlib.suppress(OSError):
                    if size <= min(SMALL_LAYER_BYTES, most // 16):
                        await layer.make_whole()
                    await layer.require_metadata()
                layer.seal_if_complete()
            await channel.send(wire.REPLY, (layer.file.is_sealed, layer.metadata_bytes))
            await trio.sleep_forever()

    async def _make_whole(self, channel: Channel, layer: Layer) -> None:
        done = 0

        async def on_step(group: list[int]) -> None:
            nonlocal done
            done += sum(layer.file.index.sizes[number] for number in group)

        async def report() -> None:
            while True:
                with contextlib.suppress(trio.BrokenResourceError), trio.CancelScope(shield=True):
                    await channel.send(wire.EVENT, [done, layer.file.starts[-1]])
                await trio.sleep(0.2)

        async with in_background(report):
            await layer.make_whole(on_step)

    async def _prefetch(self, channel: Channel, stack: list[str], digests: list[str]) -> None:
        """Fetch what earlier runs read. Events name the unlisted layers, then the files fetched."""
        lists = await prefetch.read_lists(self._shared.store, stack)
        await channel.send(wire.EVENT, {"unlisted": [d for d in digests if d not in lists]})

        async def on_files(digest: str, files: list[replay.FilePart]) -> None:
            await channel.send(wire.EVENT, {"layer": digest, "files": files})

        await replay.fetch(self.layers, {d: lists[d] for d in digests if d in lists}, on_files)
        await channel.send(wire.REPLY, None)

    async def _record(self, channel: Channel, stack: list[str], digests: list[str]) -> None:
        lists = {}
        for digest in filter(self.layers.by_digest.__contains__, digests):
            async with self.layers.use(digest) as layer:
                lists[digest] = await replay.record(layer)
        await prefetch.add_lists(self._shared.store, stack, lists)
        await channel.send(wire.REPLY, None)

    async def _outages(self, digests: list[str], since: float) -> object:
        return self._shared.outage_log.outages(digests, since)
