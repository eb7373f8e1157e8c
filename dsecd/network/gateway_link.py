"""Starts the gateway, or takes over an earlier daemon's, and asks things of it."""

import contextlib
import fcntl
import os
import signal
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.helper_process import HelperProcess, answer, ask, spawn
from dsec.dsecd.common.messages import Channel
from dsec.dsecd.gateway import shared, vitals
from libdsec.errors import Unavailable, Unsupported

_TIMEOUT_S = 120
_TAKEOVER_TIMEOUT_S = 10
_FLOCK = struct.Struct("hhqqi4x")
_RESOLVER_OPTIONS = "timeout:1 attempts:5"
"""By default the C library waits 5 s before it asks a second server, as long as a sandbox does."""
_GONE = (OSError, trio.BrokenResourceError, trio.TooSlowError)


class Gateway(HelperProcess):
    def __init__(self, socket: Path, channel: Channel, about: dict[str, Any]) -> None:
        self.vitals: vitals.Vitals | None = None
        """A gateway of release 0.1.0 has none."""
        if "vitals_fd" in about:
            with open(f"/proc/{about['pid']}/fd/{about['vitals_fd']}", "r+b") as file:
                self.vitals = vitals.attach(file.fileno())
        super().__init__(about["pid"])
        self.earlier_slots: list[int] = about["slots"]
        self.services: set[str] = set()
        """Those that it has been told of."""
        self._socket, self._channel = socket, channel

    async def call(self, operation: str, **arguments: Any) -> Any:
        try:
            with trio.fail_after(_TIMEOUT_S):
                channel = await ask(self._socket, operation, arguments)
                with channel.stream.socket:
                    return await answer(channel)
        except _GONE as error:
            raise Unavailable(f"the network's gateway does not answer {error}".strip()) from None

    def cpu_s(self) -> float:
        """The CPU time that it has used, or 0 once it has gone."""
        try:
            return time.clock_gettime(~self.pid << 3 | 2)  # as clock_getcpuclockid(3) makes it
        except OSError:
            return 0

    def open_router(self) -> int:
        fd = os.open(f"/proc/{self.pid}/fd/{shared.ROUTER_FD}", os.O_RDONLY)
        if os.path.samestat(os.fstat(fd), os.stat("/proc/self/ns/net")):
            os.close(fd)
            raise OSError("the gateway's router is the host's own network")
        return fd

    async def wait(self) -> None:
        with self._channel.stream.socket, contextlib.suppress(trio.BrokenResourceError):
            await self._channel.receive()
        with trio.CancelScope(shield=True):
            await self.reap()


class GatewayStarter:
    """`move_to_helpers` moves a new gateway out of the daemon's service, so that it outlives it."""

    def __init__(
        self,
        folder: Path,
        mounts: Path,
        user: int,
        move_to_helpers: Callable[[int], None],
        *,
        is_tied: bool,
    ) -> None:
        self.folder, self._socket, self._user, self._move_to_helpers = (
            folder,
            folder / "socket",
            user,
            move_to_helpers,
        )
        self._job = {"folder": str(folder), "mounts": str(mounts), "user": user, "is_tied": is_tied}

    async def take_over(self) -> Gateway | None:
        """Attach to an earlier daemon's gateway. One that does not answer is killed."""
        if gateway := await self._attach(_TAKEOVER_TIMEOUT_S):
            return gateway
        with contextlib.suppress(OSError):  # there is none, or it has just gone
            if pid := self._lock_holder():
                await HelperProcess(pid).reap()
        return None

    def _lock_holder(self) -> int:
        """Return 0 if no gateway runs."""
        with open(self.folder / shared.LOCK_FILE, "rb") as file:
            asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            return max(0, int(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))[-1]))

    async def _attach(self, timeout_s: float) -> Gateway | None:
        with (
            contextlib.suppress(*_GONE),
            contextlib.ExitStack() as stack,
            trio.fail_after(timeout_s),
        ):
            channel = await ask(self._socket, "attach", {})
            stack.enter_context(channel.stream.socket)
            if (about := await answer(channel))["version"] > shared.VERSION:
                raise Unsupported("a newer release's gateway is running; go back to it")
            gateway = Gateway(self._socket, channel, about)
            stack.pop_all()
            return gateway
        return None

    async def start(self, router_fd: int) -> Gateway:
        os.chown(self.folder / "events", self._user, self._user)
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("AWS_")
        }
        environment.setdefault("RES_OPTIONS", _RESOLVER_OPTIONS)
        pid = spawn("dsec.dsecd.gateway", self._job, self._socket, environment, [router_fd])
        with contextlib.suppress(OSError):
            await run_blocking(self._move_to_helpers, pid)
            if gateway := await self._attach(_TIMEOUT_S):
                return gateway
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise Unavailable("the network's gateway did not start; the daemon's log says why")
