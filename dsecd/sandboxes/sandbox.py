"""One sandbox's life on the node, from ready to removed."""

import dataclasses
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

import trio

from dsec.dsecd.core.tally import Row, Tally
from dsec.dsecd.sandboxes.fault_record import FaultRecord, Readings
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import Trajectory
from dsec.isolation.aether import Aether
from dsec.isolation.aether_frames import BadFrame
from dsec.isolation.backend import Instance
from dsec.isolation.vm.machine import Machine
from dsec.lazyfs.stacks import Stack
from libdsec.errors import SandboxEnded, SandboxLost
from libdsec.results import Fault, PlatformFault, SandboxInfo, State

_NONE: Mapping[str, str] = {}
_REASONS = {
    "stopped": "it was stopped",
    "ttl": "it was idle for longer than ttl_running_stop",
    "paused_ttl": "it was paused for longer than ttl_paused_stop",
    "node_stopped": "its node was shut down",
    "node_restarted": "its node's host was restarted",
    "disk_full": "it filled the node's disk",
    "node_disk_full": "the node ran out of disk space",
    "unhealthy": "it never became ready",
    "aether_died": "its aether died",
    "layers_lost": "the process that served its layers died",
    "network_lost": "the node could not keep its network",
    "guest_crashed": "its guest crashed",
    "guest_broken": "its guest no longer does as it is asked",
    "moved": "it has moved to another node",
    "vm_lost": "the node could not keep its VM running",
}


def ending_error(sandbox_id: str, reason: str, fault: Fault, detail: str | None) -> SandboxEnded:
    message = f"sandbox {sandbox_id[:12]} has ended: {_REASONS.get(reason, reason)}"
    message += f" ({detail})" if detail else ""
    return (SandboxLost if fault == "platform" else SandboxEnded)(message, reason, fault)


def ended_error(info: SandboxInfo) -> SandboxEnded:
    return ending_error(info.id, info.reason or "stopped", info.fault or "caller", info.detail)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the node keeps beside a sandbox's info. A command is shell text, or a list of words."""

    environment: dict[str, str]
    shell_init: str
    main: str | list[str] | None
    healthcheck: str | list[str] | None
    free_at_start: Sequence[float] = (0, 0)
    """The bytes and entries that the node's disk had."""
    layers: Sequence[str] = ()
    """The digests of the file systems in its root."""
    served_layers: Sequence[str] = ()
    """Those of them that are read through the layer server with the id `layer_server`."""
    layer_server: str | None = None
    cpus: Sequence[int] = ()
    """Those that it was given, if not all."""
    images: Sequence[dict[str, Any]] = ()
    """The fields of its image, and of each of its `layers`."""
    local_layers: Sequence[str] = ()
    """What a fork has over those, lowest first."""
    secrets: Sequence[str] = ()
    found_secrets: Sequence[Sequence[str]] = ()
    """The credentials that it has been given and that `secrets` does not list, as `Found`s."""
    slot: int | None = None
    """Its place in the router, once it has a link."""
    rule_class: int = 0
    service_hosts: dict[str, str] = dataclasses.field(default_factory=dict)
    machine: dict[str, Any] | None = None
    """The fields of its VmSettings."""
    faults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The stored form of its FaultRecord."""


def as_ended(info: SandboxInfo, reason: str, fault: Fault, detail: str | None) -> SandboxInfo:
    now, faults = time.time(), info.platform_faults
    if fault == "platform":
        cause = _REASONS.get(reason, reason) + (f" ({detail})" if detail else "")
        faults = [*faults, PlatformFault(cause, now, now, "node")]
    return dataclasses.replace(
        info,
        state="ended",
        ended_at=now,
        reason=reason,
        fault=fault,
        detail=detail,
        platform_faults=faults,
    )


def ttl_of(info: SandboxInfo, is_paused: bool) -> float:
    return info.ttl_paused_stop if is_paused else info.ttl_running_stop


class Sandbox:
    """A `with` block marks it as in use, which holds off its idle limit."""

    __slots__ = (
        "_alarm",
        "_calls",
        "_group",
        "_idle_since",
        "_on_end",
        "_tally",
        "changes_of_state",
        "clocks",
        "connected_at",
        "faults",
        "gone",
        "info",
        "instance",
        "is_starting",
        "last_snapshot",
        "secrets",
        "service_variables",
        "setup",
        "stack",
        "trajectory",
        "unattended",
        "unlogged_events",
    )

    def __init__(
        self,
        info: SandboxInfo,
        setup: Setup,
        instance: Instance,
        stack: Stack,
        on_end: Callable[[SandboxInfo], None],
        idle_s: float = 0,
    ) -> None:
        is_paused = instance.aether.is_paused
        self.info = dataclasses.replace(info, state="paused") if is_paused else info
        self.setup = setup
        self.instance = instance
        self.stack = stack
        self.clocks: dict[trio.CancelScope, float] = {}
        """Timeouts that a pause stops, and what was left of each at the last one."""
        self.connected_at: dict[bytes, float] = {}
        """When each open connection to a port began, on the monotonic clock."""
        self.secrets = Secrets(setup.secrets, setup.found_secrets)
        self.trajectory: Trajectory | None = None
        self.unattended = 0
        """How many of its uses are the node's own, which do not hold off its idle limit."""
        self.last_snapshot: Sequence[str] = ()
        """The layers that it added."""
        self.is_starting, self.changes_of_state = False, 0
        self.faults = FaultRecord.from_stored(setup.faults, info.created_at)
        self.gone = trio.Event()
        """Set once no process of it is left."""
        self._on_end = on_end
        self._alarm = trio.CancelScope()
        self._calls = 0
        self._idle_since = trio.current_time() - idle_s
        self.service_variables: Mapping[str, str] = _NONE
        self.unlogged_events: Sequence[Row] = ()
        self._tally: Tally | None = None
        self._group: list[Sandbox] | None = None

    @property
    def tally(self) -> Tally:
        self._tally = self._tally or Tally(self.write_event)
        return self._tally

    def write_event(self, row: Row) -> None:
        if not (self.trajectory and self.trajectory.add_event(row, self.secrets)):
            self.unlogged_events = [*self.unlogged_events, row]

    @property
    def members(self) -> Sequence["Sandbox"]:
        """Those that idle and pause as one with it, itself included."""
        return self._group or (self,)

    def join(self, group: list["Sandbox"]) -> None:
        group.append(self)
        self._group = group

    def leave(self) -> list["Sandbox"]:
        """Gives the rest of its group."""
        others, self._group = self._group or [self], None
        others.remove(self)
        for each in others:
            each._idle_since = max(each._idle_since, self._idle_since)
        return [*others]

    @property
    def aether(self) -> Aether:
        return self.instance.aether

    @property
    def qos(self) -> str:
        return self.info.qos

    @property
    def readings(self) -> Readings:
        return self.faults.readings

    @property
    def machine(self) -> Machine | None:
        return self.instance if isinstance(self.instance, Machine) else None

    def __enter__(self) -> Self:
        self._calls += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._calls -= 1
        self.touch()

    def touch(self) -> None:
        self._idle_since = trio.current_time()

    def last_used(self) -> float:
        return math.inf if self.is_busy() else self._idle_since

    def is_busy(self) -> bool:
        return self._calls > 0 and self.info.state == "running"

    def set_paused(self, paused: bool) -> None:
        state: State = "paused" if paused else "running"
        if self.info.state not in (state, "ended"):
            self.info = dataclasses.replace(self.info, state=state)
            self.changes_of_state += 1
            self.aether.set_paused(paused)
            self._idle_since = now = trio.current_time()
            self._alarm.deadline = now + self._ttl()
            for scope, left in self.clocks.items():
                self.clocks[scope] = scope.deadline - now
                scope.deadline = math.inf if paused else now + left

    def _ttl(self) -> float:
        return max(ttl_of(each.info, self.info.state == "paused") for each in self.members)

    def _idle_until(self) -> float:
        """When its idle limit passes, unless it is used again."""
        is_in_use = any(each._calls > each.unattended for each in self.members)
        since = trio.current_time() if is_in_use else max(each._idle_since for each in self.members)
        return since + self._ttl()

    def end(self, reason: str, fault: Fault, detail: str | None = None) -> None:
        """The first cause stands. It is on record before the kill, in case the daemon dies."""
        if self.info.state != "ended":
            detail = detail and self.secrets.shown_text(detail)
            self.info = info = as_ended(self.info, reason, fault, detail)
            self._on_end(info)
            self.instance.kill()
            self.aether.close(lambda: ended_error(info))

    async def _serve(self, pause: Callable[[Self], None]) -> None:
        """Returns when its channel ends."""
        while self.info.state != "ended":  # one wake-up for each TTL, however busy it is
            with trio.move_on_at(self._idle_until()) as self._alarm:
                await self.aether.pump()
                return
            if trio.current_time() < self._idle_until():
                continue
            if self.info.state == "paused":
                self.end("paused_ttl", "caller")
            elif any(each.info.on_idle == "pause" for each in self.members):
                pause(self)
            else:
                self.end("ttl", "caller")

    def break_cycles(self) -> None:
        """Once it has been cleared away, so that a container is freed without a full collection."""
        self._tally = None
        self.aether.report_refusals(lambda kind, subject, times: None)

    def _note_refusal(self, kind: str, subject: str, times: int) -> None:
        self.tally.note(kind, subject, times)

    async def live(
        self,
        pause: Callable[[Self], None],
        excuse_guest: Callable[[Self], Awaitable[str | None]],
    ) -> None:
        """Returns once it has ended, for any cause, and its processes are gone.

        `excuse_guest` gives the platform fault, if any, that may have brought its guest down.
        """
        self.aether.report_refusals(self._note_refusal)
        try:
            await self._serve(pause)
        except BadFrame as error:
            self.end("aether_died", "platform", f"it sent a bad frame: {error}")
        if self.info.state != "ended" and self.machine and (ending := self.machine.runner.ending):
            cause = await excuse_guest(self) if ending.fault == "agent" else None
            self.end("vm_lost", "platform", cause) if cause else self.end(*ending)
        if self.info.state != "ended":
            self.instance.kill()
        with trio.CancelScope(shield=True):
            self.end("aether_died", "platform", await self.instance.wait())
