"""The daemon's client of the layer server, a process that outlives the daemon."""

import contextlib
import functools
import importlib.util
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service import (
    GONE,
    START_TIMEOUT_S,
    AttachedProcess,
    OnEvent,
    Service,
    ignore_event,
    restart,
)
from dsec.lazyfs.serving import VERSION
from dsec.lazyfs.serving.counters import Counter, Counters
from dsec.lazyfs.serving.outage_log import LEAST_SLOW_S
from libdsec.errors import Unavailable, Unsupported

log = logging.getLogger("dsec.layers")


def check_lazy_loading() -> None:
    """Raise Unsupported if this host lacks what is needed to load layers on demand."""
    if not all(map(importlib.util.find_spec, ("pyfuse3", "prctl"))):
        raise Unsupported(
            "loading layers on demand needs the `node` extra: pip install '.[node]'. "
            "Or set lazy_load = false"
        )
    for device in ("/dev/fuse", "/dev/loop-control"):
        if not os.path.exists(device):
            raise Unsupported(
                f"loading layers on demand needs {device}: run `modprobe -a fuse loop`. "
                "Or set lazy_load = false"
            )


class RunningServer(AttachedProcess):
    """One process of the layer server, with its FUSE files and its shared counters."""

    def __init__(self, about: dict[str, Any], channel: Channel, fuse: Path) -> None:
        self.id: str = about["id"]
        self.files = Path(f"/proc/{about['pid']}/root{fuse}")
        self.counters = Counters(f"/proc/{about['pid']}/fd/{about['counters']}")
        super().__init__(about["pid"], channel)

    def last_heartbeat(self) -> float:
        return self.counters.values[Counter.HEARTBEAT]

    def may_have_outages_since(self, moment: float) -> bool:
        """Return whether it is worth asking which layers' reads have failed or stalled."""
        values = self.counters.values
        if max(values[Counter.LAST_FAILURE], values[Counter.LAST_STALL]) >= moment:
            return True
        is_waiting = 0 < values[Counter.OLDEST_WAIT] < time.monotonic() - LEAST_SLOW_S
        return is_waiting or not self.last_heartbeat()  # an old server does not tell of stalls


class LayerServerClient:
    """Keeps a layer server running, and sends it requests.

    With lazy loading there always is one. Otherwise the first request starts it. A shard's client
    starts none, but asks the `supervisor`'s client to, and attaches to that one.
    """

    def __init__(
        self,
        directory: Path,
        mounts: Path,
        settings: dict[str, Any],
        move_to_helpers: Callable[[int], None],
        nursery: trio.Nursery,
        *,
        lazy: bool,
        supervisor: "LayerServerClient | None",
    ) -> None:
        self._supervisor = supervisor
        self.is_lazy = lazy
        self.running: RunningServer | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self._service = Service(
            name="the layer server",
            module="dsec.lazyfs.serving",
            version=VERSION,
            socket_path=directory / "socket",
            mounts=mounts,
        )
        self._fuse = directory / "files"
        self._settings = settings
        self._move_to_helpers = move_to_helpers
        self._nursery = nursery
        self._starting = trio.Lock()
        self._is_closing = False
        self._fuse.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def adopt(self) -> None:
        """Take over an earlier daemon's server, if that is still there."""
        with contextlib.suppress(*GONE):
            await self._attach()

    async def _attach(self) -> RunningServer:
        make = functools.partial(RunningServer, fuse=self._fuse)
        try:
            server = await self._service.attach(make, START_TIMEOUT_S, settings=self._settings)
        except trio.TooSlowError:
            raise Unavailable("the layer server does not answer; kill it") from None
        self.running = server
        self._nursery.start_soon(self._watch, server)
        return server

    async def start(self) -> RunningServer:
        """Return the running server, after starting one if there is none."""
        async with self._starting:
            if self.running:
                return self.running
            if self._is_closing:
                raise Unavailable("the node is shutting down")
            if self._supervisor:
                await self._supervisor.ensure_running()
                try:
                    return await self._attach()
                except GONE:
                    raise Unavailable("the layer server has died") from None
            startup = {"settings": self._settings, "fuse": str(self._fuse) if self.is_lazy else ""}
            with trio.CancelScope(shield=True):
                return await self._service.start(
                    startup, lambda pid: self._attach(), self._move_to_helpers
                )
        raise AssertionError("a shielded scope was cancelled")

    async def ensure_running(self) -> None:
        if self.running and not self.running.is_alive():
            self.notice_death(self.running)
        await self.start()

    async def _watch(self, server: RunningServer) -> None:
        await server.read_events(lambda event: log.error("a layer cannot be read", extra=event))
        self.notice_death(server)
        with trio.CancelScope(shield=True):
            await server.reap()
        await restart(self.start, lambda: self.is_lazy and not self._is_closing)

    def notice_death(self, server: RunningServer) -> None:
        if self.running is server:
            self.running = None
            if not (self._is_closing or self._supervisor):
                log.error("the layer server has died", extra={"pid": server.pid})
            self.on_lost()

    @contextlib.asynccontextmanager
    async def request(
        self, operation: str, on_event: OnEvent = ignore_event, **arguments: object
    ) -> AsyncIterator[Any]:
        """Send a request, and yield its reply. What it has opened stays open for the block."""
        await self.start()
        async with self._service.request(operation, arguments, on_event) as reply:
            yield reply

    async def close(self) -> None:
        """End the server. Call this only when no sandbox is left."""
        self._is_closing = True
        async with self._starting:
            if server := self.running:
                server.kill()
                await server.gone.wait()
