"""Starts the gateway, or takes over an earlier daemon's, and asks things of it."""

import contextlib
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.gateway import shared
from dsec.lazyfs.helper_process import HelperProcess, answer, ask, spawn
from dsec.lazyfs.serving.messages import Channel
from libdsec.errors import Unavailable, Unsupported

_PATIENCE_S = 120
_GONE = (OSError, trio.BrokenResourceError, trio.TooSlowError)


class Gateway(HelperProcess):
    def __init__(self, socket: Path, channel: Channel, about: dict[str, Any]) -> None:
        super().__init__(about["pid"])
        self.earlier_slots: list[int] = about["slots"]
        self.services: set[str] = set()
        """Those that it has been told of."""
        self._socket, self._channel = socket, channel

    async def call(self, operation: str, **arguments: Any) -> Any:
        try:
            with trio.fail_after(_PATIENCE_S):
                channel = await ask(self._socket, operation, arguments)
                with channel.stream.socket:
                    return await answer(channel)
        except _GONE as error:
            raise Unavailable(f"the network's gateway does not answer {error}".strip()) from None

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
    """`shelter` moves a new gateway to where the end of the daemon's service does not reach it."""

    def __init__(
        self,
        folder: Path,
        mounts: Path,
        user: int,
        shelter: Callable[[int], None],
        *,
        is_tied: bool,
    ) -> None:
        self.folder, self._socket, self._user, self._shelter = (
            folder,
            folder / "socket",
            user,
            shelter,
        )
        self._job = {"folder": str(folder), "mounts": str(mounts), "user": user, "is_tied": is_tied}

    async def attach(self) -> Gateway | None:
        with (
            contextlib.suppress(*_GONE),
            contextlib.ExitStack() as stack,
            trio.fail_after(_PATIENCE_S),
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
        pid = spawn("dsec.dsecd.gateway", self._job, self._socket, environment, [router_fd])
        with contextlib.suppress(OSError):
            await trio.to_thread.run_sync(self._shelter, pid)
            if gateway := await self.attach():
                return gateway
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise Unavailable("the network's gateway did not start; the daemon's log says why")
