"""One running sandbox: its state, its idle limit, and how it ends."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import trio

from dsec.dsecd._native import measure_tree
from dsec.dsecd.core.tally import Row, Tally
from dsec.dsecd.sandboxes.fault_record import FaultRecord, Readings
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import Trajectory
from dsec.isolation.aether import Aether
from dsec.isolation.aether_frames import BadFrame
from dsec.isolation.backend import Ending, Instance
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import SandboxEnded, SandboxLost
from libdsec.results import Fault, PlatformFault, SandboxInfo, State, from_wire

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
    """Return the error that calls on an ended sandbox raise. It is retryable if we lost it."""
    message = f"sandbox {sandbox_id[:12]} has ended: {_REASONS.get(reason, reason)}"
    message += f" ({detail})" if detail else ""
    return (SandboxLost if fault == "platform" else SandboxEnded)(message, reason, fault)


def ended_error(info: SandboxInfo) -> SandboxEnded:
    return ending_error(info.id, info.reason or "stopped", info.fault or "caller", info.detail)


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the node stores of a sandbox beside its info, and does not show to clients.

    The fields' names are those of the stored record. A command is shell text, or a list of words.
    """

    environment: dict[str, str]
    shell_init: str
    main: str | list[str] | None
    healthcheck: str | list[str] | None
    free_at_start: Sequence[float] = (0, 0)
    """The bytes and the entries that were free on the node's disk when it was made."""
    layers: Sequence[str] = ()
    """The digests of the file systems in its root."""
    served_layers: Sequence[str] = ()
    """The digests among those that are read through the layer server `layer_server`."""
    layer_server: str | None = None
    cpus: Sequence[int] = ()
    """The CPUs that it may run on, if not all."""
    images: Sequence[dict[str, Any]] = ()
    """The fields of its image, and of each of its info's `layers`."""
    local_layers: Sequence[str] = ()
    """The layers with the changes that a fork or a grader started from, lowest first."""
    volumes: Sequence[str] = ()
    """The directories of the volumes that it shares with its group."""
    secrets: Sequence[str] = ()
    found_secrets: Sequence[Sequence[str]] = ()
    """The credentials that it has been given and that `secrets` does not list, as `Found`s."""
    slot: int | None = None
    """Its number in the node's router, once it has a link."""
    rule_class: int = 0
    """The firewall chain that it shares with the sandboxes that have equal rules."""
    service_hosts: dict[str, str] = dataclasses.field(default_factory=dict)
    """The host names that lead to one of the node's package services, each with that service."""
    machine: dict[str, Any] | None = None
    """Its backend's own settings."""
    faults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The stored form of its FaultRecord."""
    note: str = ""
    """A text that a client keeps here. It is not logged, and goes when the sandbox ends."""
    verify_step: str = ""
    """Until a grader has given its verdict, the id of the `verify` in its agent's log."""
    awaits_report: bool = False
    """Whether a grader's verdict comes from its client, and not from its command alone."""

    def found_images(self) -> list[Image]:
        """Return its image and its layers, as they were when it was made."""
        return [from_wire(Image, fields) for fields in self.images]


def as_ended(info: SandboxInfo, reason: str, fault: Fault, detail: str | None) -> SandboxInfo:
    """Return the info of a sandbox that ends now."""
    now = time.time()
    faults = info.platform_faults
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


def _ignore(news: object) -> None:
    pass


class Sandbox:
    """A sandbox that is on the node. The manager makes one, and the registry finds it.

    It joins what clients see (`info`), what the node stores (`setup`) and what runs (`instance`).
    A `with` block marks it as in use, which holds off its idle limit.
    """

    __slots__ = (
        "_alarm",
        "_group",
        "_idle_since",
        "_paused_ones",
        "_tally",
        "_timeouts",
        "_unattended_uses",
        "_uses",
        "before_kill",
        "changes_of_state",
        "connected_at",
        "faults",
        "gone",
        "info",
        "instance",
        "is_starting",
        "on_end",
        "on_event",
        "secrets",
        "service_variables",
        "setup",
        "stack",
        "trajectory",
        "unlogged_events",
        "waited_s",
    )

    def __init__(
        self, info: SandboxInfo, setup: Setup, instance: Instance, stack: Stack, idle_s: float = 0
    ) -> None:
        is_paused = instance.aether.is_paused
        self.info = dataclasses.replace(info, state="paused") if is_paused else info
        self.setup = setup
        self.instance = instance
        self.stack = stack
        self.secrets = Secrets(setup.secrets, setup.found_secrets)
        self.faults = FaultRecord.from_stored(setup.faults, info.created_at)
        self.trajectory: Trajectory | None = None
        self.unlogged_events: Sequence[Row] = ()
        """The events that could not be written to its trajectory."""
        self.on_end: Callable[[SandboxInfo], None] = _ignore
        """Called when it ends, before anything is killed."""
        self.before_kill: Callable[[], Awaitable[None]] | None = None
        """If `on_end` sets this, the kill waits for it."""
        self.on_event: Callable[[Row], None] = _ignore
        self.waited_s = 0.0
        """How long it has waited for the platform, under this daemon."""
        self.gone = trio.Event()
        """Set once no process of it is left."""
        self.is_starting = False
        """True until its main process runs and is healthy. It cannot be paused before then."""
        self.changes_of_state = 0
        """How often it has been paused or resumed."""
        self.connected_at: dict[bytes, float] = {}
        """When each open connection to a port began, on the monotonic clock."""
        self.service_variables: Mapping[str, str] = _NONE
        """The variables that point its package managers at the node's services."""
        self._uses = 0
        self._unattended_uses = 0
        self._idle_since = trio.current_time() - idle_s
        self._alarm = trio.CancelScope()
        self._timeouts: dict[trio.CancelScope, float] = {}
        """The timeouts that a pause stops, each with what was left of it at the last pause."""
        self._tally: Tally | None = None
        self._group: list[Sandbox] | None = None
        self._paused_ones: set[Sandbox] | None = None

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
    def has_disk_limit(self) -> bool:
        """Whether all that it can write is bounded. No limit applies to a volume."""
        return self.info.disk_limit_mb is not None and not self.setup.volumes

    def holders_of(self, volume: str) -> list["Sandbox"]:
        """Return the sandboxes that have one of its volumes and have not ended, oldest first."""
        living = (each for each in self.members if each.info.state != "ended")
        holders = (each for each in living if volume in each.setup.volumes)
        return sorted(holders, key=lambda each: each.info.created_at)

    def disk_usage(
        self, volumes: Sequence[str], enough: Sequence[float] = (math.inf, math.inf)
    ) -> tuple[int, int]:
        """Do as `Instance.disk_usage` does, and count some of its volumes too. This blocks."""
        parts = [self.instance.disk_usage(enough)]
        parts += (measure_tree(each, enough) for each in volumes)
        processes = self.instance.host_processes
        if processes and self.setup.volumes and self.info.disk_limit_mb:
            with contextlib.suppress(OSError):  # Its own disk is another than that of its volumes.
                parts.append(processes.find_deleted_files(self.setup.volumes[0])[:2])
        return sum(size for size, _ in parts), sum(entries for _, entries in parts)

    # Its events.

    @property
    def tally(self) -> Tally:
        """Counts its events. It is made on first use, since most sandboxes have none."""
        self._tally = self._tally or Tally(self.write_event)
        return self._tally

    def write_event(self, row: Row) -> None:
        self.on_event(row)
        if not (self.trajectory and self.trajectory.add_event(row, self.secrets)):
            self.unlogged_events = [*self.unlogged_events, row]

    def _note_refusal(self, kind: str, subject: str, times: int) -> None:
        self.tally.note(kind, subject, times)

    # Its group.

    @property
    def members(self) -> Sequence["Sandbox"]:
        """The sandboxes of its group, itself included. They idle and pause as one."""
        return self._group or (self,)

    def join(self, group: list["Sandbox"]) -> None:
        group.append(self)
        self._group = group

    def leave(self) -> list["Sandbox"]:
        """Take it out of its group, and return the others."""
        others = self._group or [self]
        self._group = None
        others.remove(self)
        for each in others:
            each._idle_since = max(each._idle_since, self._idle_since)
        return [*others]

    # Use, idleness and pauses.

    def __enter__(self) -> Self:
        self._uses += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._uses -= 1
        self.touch()

    @contextlib.contextmanager
    def unattended(self) -> Iterator[None]:
        """Count one use as the node's own work, which does not hold off the idle limit."""
        self._unattended_uses += 1
        try:
            yield
        finally:
            self._unattended_uses -= 1

    def touch(self) -> None:
        """Start its idle time again."""
        self._idle_since = trio.current_time()

    def last_used(self) -> float:
        return math.inf if self.is_busy() else self._idle_since

    def is_busy(self) -> bool:
        return self._uses > 0 and self.info.state == "running"

    @contextlib.contextmanager
    def timeout_while_running(self, seconds: float) -> Iterator[trio.CancelScope]:
        """Give a scope, still to be entered, whose clock stands still while this is paused."""
        scope = trio.CancelScope()
        if self.info.state != "paused":
            scope.deadline = trio.current_time() + seconds
        self._timeouts[scope] = seconds
        try:
            yield scope
        finally:
            del self._timeouts[scope]

    def count_pauses_in(self, paused_ones: set["Sandbox"]) -> None:
        """From now on, be in that set exactly while paused."""
        self._paused_ones = paused_ones
        self._note_state()

    def _note_state(self) -> None:
        if self._paused_ones is not None:
            self._paused_ones.discard(self)
            if self.info.state == "paused":
                self._paused_ones.add(self)

    def set_paused(self, paused: bool) -> None:
        """Freeze or thaw its commands. The `Pauser` calls this, and sees to its memory."""
        state: State = "paused" if paused else "running"
        if self.info.state in (state, "ended"):
            return
        self.info = dataclasses.replace(self.info, state=state)
        self.changes_of_state += 1
        self._note_state()
        self.aether.set_paused(paused)
        now = trio.current_time()
        self._idle_since = now
        self._alarm.deadline = now + self._ttl()
        for scope, left in self._timeouts.items():
            self._timeouts[scope] = scope.deadline - now
            scope.deadline = math.inf if paused else now + left

    def _ttl(self) -> float:
        return max(ttl_of(each.info, self.info.state == "paused") for each in self.members)

    def _idle_until(self) -> float:
        """Return the time at which its idle limit passes, unless it is used again."""
        if any(each._uses > each._unattended_uses for each in self.members):
            return trio.current_time() + self._ttl()
        return max(each._idle_since for each in self.members) + self._ttl()

    # Its life and its end.

    async def live(
        self,
        pause: Callable[[Self], None],
        excuse_crash: Callable[[Self, Ending], Awaitable[str | None]],
    ) -> None:
        """Pass on what its aether sends. Returns once it has ended, and its processes are gone.

        `excuse_crash` names the platform fault, if any, behind an end that looks like the agent's.
        """
        self.aether.report_refusals(self._note_refusal)
        try:
            await self._serve(pause)
        except BadFrame as error:
            self.end("aether_died", "platform", f"it sent a bad frame: {error}")
        ending = self.instance.own_ending() if self.info.state != "ended" else None
        if ending:
            cause = await excuse_crash(self, ending) if ending.fault == "agent" else None
            if cause:
                self.end("vm_lost", "platform", cause)
            else:
                self.end(ending.reason, ending.fault, ending.detail)
        with trio.CancelScope(shield=True):
            try:
                if self.before_kill:
                    await self.before_kill()
            finally:
                if self.before_kill or self.info.state != "ended":
                    self.instance.kill()
            self.end("aether_died", "platform", await self.instance.wait())

    async def _serve(self, pause: Callable[[Self], None]) -> None:
        """Enforce the idle limit until the connection to aether ends.

        This wakes once for each TTL, however busy the sandbox is.
        """
        while self.info.state != "ended":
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

    def end(self, reason: str, fault: Fault, detail: str | None = None) -> None:
        """End it, unless it has ended already.

        The cause is put on record before the kill, in case the daemon dies in between.
        """
        if self.info.state == "ended":
            return
        detail = detail and self.secrets.shown_text(detail)
        info = as_ended(self.info, reason, fault, detail)
        self.info = info
        self._note_state()
        self.on_end(info)
        if not self.before_kill:
            self.instance.kill()
        self.aether.close(lambda: ended_error(info))

    def break_cycles(self) -> None:
        """Drop its references to itself, so that it is freed without a full garbage collection."""
        self._tally = None
        self.before_kill = None
        self.aether.report_refusals(lambda kind, subject, times: None)
