"""The daemon's side of the gateway: it starts or adopts the process, and sends it requests."""

import contextlib
import fcntl
import functools
import os
import struct
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.helper_process import HelperProcess
from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service import GONE, START_TIMEOUT_S, AttachedProcess, Pipeline, Service
from dsec.dsecd.gateway import liveness, shared
from dsec.dsecd.gateway.offers import Offers
from libdsec.errors import DSecError, Unavailable, Unsupported

_CALL_TIMEOUT_S = 120
_TAKEOVER_TIMEOUT_S = 10
_FLOCK = struct.Struct("hhqqi4x")
_RESOLVER_OPTIONS = "timeout:1 attempts:5"
"""By default the C library waits 5 s before it asks a second server, as long as a sandbox does."""


class Gateway(AttachedProcess):
    """One process of the gateway."""

    def __init__(self, about: dict[str, Any], channel: Channel, service: Service) -> None:
        self.liveness: liveness.Liveness | None = None
        """A gateway of release 0.1.0 has none."""
        if "vitals_fd" in about:
            with open(f"/proc/{about['pid']}/fd/{about['vitals_fd']}", "r+b") as file:
                self.liveness = liveness.attach(file.fileno())
        self._offers: Offers | None = None
        """A gateway of release 0.1.0 has none of these either."""
        if "offers_fd" in about:
            self._offers = Offers(
                os.open(f"/proc/{about['pid']}/fd/{about['offers_fd']}", os.O_RDWR)
            )
        super().__init__(about["pid"], channel)
        self.earlier_slots: list[int] = about["slots"]
        self.services: set[str] = set()
        """The names of the package services that it has been told of."""
        self.used_services: set[str] = set()
        """The names of those that this process has sent it as turned on."""
        self._service = service
        self._version: int = about["version"]
        self._pipeline: Pipeline | None = None

    async def open_pipeline(self, nursery: trio.Nursery) -> None:
        """Call this before `set_sandbox` and `remove_sandbox`."""
        if self._version >= shared.FIRST_WITH_PIPELINE:
            try:
                with trio.fail_after(_CALL_TIMEOUT_S):
                    self._pipeline = await self._service.open_pipeline(nursery)
            except (*GONE, trio.TooSlowError):
                raise Unavailable(f"{self._service.name} does not answer") from None

    def check_serves(self, service: shared.Service) -> None:
        """Raise Unsupported if it is from a release that lacks this kind of service."""
        if self._version < shared.FIRST_WITH_KIND.get(service.kind, 1):
            raise Unsupported(
                f"the node's gateway is from before an upgrade, and has no {service.kind} service; "
                "drain the node, and restart its daemon"
            )

    async def set_sandbox(self, slot: int, settings: dict[str, Any], *, may_offer: bool) -> None:
        """Give a slot's sandbox these settings. They hold when this returns.

        With `may_offer`, a new sandbox's are only left where the gateway finds them.
        """
        settings = {**settings, "slot": slot}
        if self._offers:
            if may_offer and self._offers.put(slot, settings):
                return
            self._offers.mark(slot)
        await self._call_in_order("set", settings)

    async def remove_sandbox(self, slot: int, *, may_have_sent: bool = True) -> None:
        """Have it forget a slot's sandbox. When this returns, that one's events are in its file.

        A gateway that fails to do so is killed, or the slot's next sandbox could get these rules.
        """
        if not may_have_sent and self._offers and self._offers.take_back(slot):
            return
        try:
            has_events = await self._call_in_order("remove", {"slot": slot})
        except DSecError:
            self.kill()
            raise
        if has_events:
            await self.call("flush", slot=slot)

    async def _call_in_order(self, operation: str, arguments: dict[str, Any]) -> Any:
        if self._pipeline is None:
            return await self.call(operation, **arguments)
        with trio.move_on_after(_CALL_TIMEOUT_S):
            return await self._pipeline.call(operation, arguments)
        raise Unavailable(f"{self._service.name} does not answer")

    async def call(self, operation: str, **arguments: Any) -> Any:
        """Send a request, and return its reply."""
        with trio.move_on_after(_CALL_TIMEOUT_S):
            async with self._service.request(operation, arguments) as reply:
                return reply
        raise Unavailable(f"{self._service.name} does not answer")

    def cpu_s(self) -> float:
        """Return the CPU time that it has used, or 0 once it has gone."""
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


class GatewayStarter:
    """Starts a gateway that runs as `user`, or takes over an earlier daemon's.

    A gateway that `is_tied` exits with the daemon. `cache_bytes` limits its cache of packages.
    """

    def __init__(
        self,
        directory: Path,
        mounts: Path,
        user: int,
        move_to_helpers: Callable[[int], None],
        *,
        is_tied: bool,
        cache_bytes: int,
        proxy_variables: Mapping[str, str],
        proxy_options: Mapping[str, bool],
    ) -> None:
        self.directory = directory
        self._user = user
        self._move_to_helpers = move_to_helpers
        self._settings = {
            "directory": str(directory),
            "user": user,
            "is_tied": is_tied,
            "cache_bytes": cache_bytes,
            "proxy_variables": proxy_variables,
            "proxy_options": proxy_options,
        }
        self._service = Service(
            name="the network's gateway",
            module="dsec.dsecd.gateway",
            version=shared.VERSION,
            socket_path=directory / "socket",
            mounts=mounts,
        )

    async def take_over(self) -> Gateway | None:
        """Attach to an earlier daemon's gateway. One that does not answer is killed."""
        with contextlib.suppress(*GONE, trio.TooSlowError):
            return await self._attach(_TAKEOVER_TIMEOUT_S)
        with contextlib.suppress(OSError):  # there is none, or it has just gone
            if pid := self._lock_holder():
                await HelperProcess(pid).reap()
        return None

    def _lock_holder(self) -> int:
        """Return the running gateway's process id, or 0 if there is none."""
        with open(self.directory / shared.LOCK_FILE, "rb") as file:
            asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            return max(0, int(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, asked))[-1]))

    async def attach(self) -> Gateway:
        """Attach to the gateway that the supervisor has running."""
        try:
            return await self._attach(START_TIMEOUT_S)
        except (*GONE, trio.TooSlowError):
            raise Unavailable(f"{self._service.name} has gone") from None

    async def _attach(self, timeout_s: float) -> Gateway:
        make = functools.partial(Gateway, service=self._service)
        return await self._service.attach(make, timeout_s)

    async def start(self, router_fd: int) -> Gateway:
        """Start a new gateway, which listens in the network namespace `router_fd`."""
        os.chown(self.directory / "events", self._user, self._user)
        return await self._service.start(
            self._settings,
            lambda pid: self._attach(START_TIMEOUT_S),
            self._move_to_helpers,
            fds=[router_fd],
            default_environment={"RES_OPTIONS": _RESOLVER_OPTIONS},
        )
