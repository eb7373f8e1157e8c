"""The daemon's side of the layer server, which outlives it."""

import contextlib
import importlib.util
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.helper_process import HelperProcess, answer, ask, spawn
from dsec.dsecd.common.messages import VERSION, Channel
from dsec.lazyfs.serving.counters import Counter, Counters
from dsec.lazyfs.serving.trouble import LEAST_SLOW_S
from libdsec.errors import DSecError, Unavailable, Unsupported

log = logging.getLogger("dsec.layers")

_START_TIMEOUT_S = 120
_RESTART_PAUSE_S = 1


def check_lazy_loading() -> None:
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


class RunningServer(HelperProcess):
    def __init__(self, about: dict[str, Any], fuse: Path) -> None:
        self.id: str = about["id"]
        self.files = Path(f"/proc/{about['pid']}/root{fuse}")
        self.counters = Counters(f"/proc/{about['pid']}/fd/{about['counters']}")
        super().__init__(about["pid"])

    def last_heartbeat(self) -> float:
        return self.counters.values[Counter.HEARTBEAT]

    def has_had_trouble_since(self, moment: float) -> bool:
        """Whether it is worth asking which layers' reads have failed or stalled."""
        values = self.counters.values
        if max(values[Counter.LAST_FAILURE], values[Counter.LAST_STALL]) >= moment:
            return True
        is_waiting = 0 < values[Counter.OLDEST_WAIT] < time.monotonic() - LEAST_SLOW_S
        return is_waiting or not self.last_heartbeat()  # an old server does not tell of stalls


class ServerLink:
    """`move_to_helpers` moves a new server out of the daemon's service, so that it outlives it."""

    def __init__(
        self,
        folder: Path,
        mounts: Path,
        settings: dict[str, Any],
        move_to_helpers: Callable[[int], None],
        nursery: trio.Nursery,
        *,
        lazy: bool,
    ) -> None:
        self.is_lazy = lazy
        self.running: RunningServer | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self._socket, self._fuse, self._mounts = folder / "socket", folder / "files", mounts
        self._settings = settings
        self._move_to_helpers = move_to_helpers
        self._nursery = nursery
        self._starting = trio.Lock()
        self._is_closing = False
        self._fuse.mkdir(mode=0o700, parents=True, exist_ok=True)

    async def adopt(self) -> None:
        """Takes over an earlier daemon's server, if that is still there."""
        with contextlib.suppress(OSError, trio.BrokenResourceError):
            await self._attach()

    async def _attach(self) -> RunningServer:
        channel = await ask(self._socket, "attach", {"settings": self._settings})
        try:
            with trio.move_on_after(_START_TIMEOUT_S):
                about = await answer(channel)
                if about["version"] > VERSION:
                    raise Unsupported("a newer release's layer server is running; go back to it")
                self.running = server = RunningServer(about, self._fuse)
                self._nursery.start_soon(self._watch, server, channel)
                return server
            raise Unavailable("the layer server does not answer; kill it")
        except BaseException:
            channel.stream.socket.close()
            raise

    def _spawn(self) -> int:
        job = {"settings": self._settings, "mounts": str(self._mounts)}
        job["fuse"] = str(self._fuse) if self.is_lazy else ""
        return spawn("dsec.lazyfs.serving", job, self._socket, os.environ)

    async def start(self) -> RunningServer:
        async with self._starting:
            if self.running:
                return self.running
            if self._is_closing:
                raise Unavailable("the node is shutting down")
            pid = 0
            try:
                with trio.CancelScope(shield=True):
                    pid = self._spawn()
                    await run_blocking(self._move_to_helpers, pid)
                    return await self._attach()
            except (OSError, trio.BrokenResourceError, DSecError) as error:
                if pid:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                cause = str(error) or "it exited, and the daemon's log says why"
                raise Unavailable(f"the layer server did not start: {cause}") from None
        raise AssertionError("a shielded scope was cancelled")

    async def _watch(self, server: RunningServer, channel: Channel) -> None:
        with channel.stream.socket, contextlib.suppress(trio.BrokenResourceError):
            while True:
                log.error("a layer cannot be read", extra=(await channel.receive())[1])
        self.notice_death(server)
        with trio.CancelScope(shield=True):
            await server.reap()
        if self.is_lazy and not self._is_closing:
            await trio.sleep(_RESTART_PAUSE_S)
            with contextlib.suppress(DSecError):  # the next create tries again, and says why
                await self.start()

    def notice_death(self, server: RunningServer) -> None:
        if self.running is server:
            self.running = None
            if not self._is_closing:
                log.error("the layer server has died", extra={"pid": server.pid})
            self.on_lost()

    @contextlib.asynccontextmanager
    async def request(
        self, operation: str, on_event: Callable[[Any], None] = lambda event: None, **arguments: Any
    ) -> AsyncIterator[Any]:
        """Gives the answer. What it opened stays open for the block."""
        await self.start()
        with contextlib.ExitStack() as stack:
            try:
                channel = await ask(self._socket, operation, arguments)
                stack.enter_context(channel.stream.socket)
                reply = await answer(channel, on_event)
            except (OSError, trio.BrokenResourceError) as error:
                raise Unavailable(f"the layer server has gone {error}".strip()) from None
            yield reply

    async def close(self) -> None:
        """For when no sandbox is left."""
        self._is_closing = True
        async with self._starting:
            if server := self.running:
                server.kill()
                await server.gone.wait()
