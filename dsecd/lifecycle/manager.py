"""The one owner of each sandbox's life: it creates or adopts the sandbox, and removes it."""

import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import trio

from dsec.dsecd.backends.base import Backend
from dsec.dsecd.common.board import Figure
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.core.tally import Row
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.faults import evidence
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.host import volumes
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.reservation import Reservation
from dsec.dsecd.lifecycle import disk_keeping, startup
from dsec.dsecd.lifecycle.cleaner import Cleaner
from dsec.dsecd.lifecycle.disk_keeping import DiskKeeping
from dsec.dsecd.lifecycle.events import Events, Traces
from dsec.dsecd.lifecycle.launch import Launching
from dsec.dsecd.lifecycle.linking import Linker
from dsec.dsecd.lifecycle.spec import SandboxSpec
from dsec.dsecd.network.network import Network
from dsec.dsecd.outcomes.kept_disks import KeptDisks
from dsec.dsecd.outcomes.outcomes import Outcomes
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.registry import Registry, fork_requests
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup, as_ended, ttl_of
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import StepWriter
from dsec.isolation import adoption
from dsec.isolation.backend import Survivor
from dsec.isolation.container import ContainerRuntime
from libdsec import credentials
from libdsec.errors import CANCELLED, AlreadyExists, DSecError, Unavailable, error_to_wire
from libdsec.protocol.fields import MAX_FORKS
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec.node")

_RECONNECT_GRACE_S = 2
_JUST_CHECKED_S = 1
_LOST_BY_THE_NODE = ("aether_died", "layers_lost", "network_lost", "vm_lost")


class Manager:
    """Creates sandboxes, adopts those of an earlier daemon, and removes each when it has ended.

    Every sandbox has one task here, `_supervise`, from when it runs until nothing is left of it.
    Anyone may end a sandbox with `Sandbox.end`, and that task does the rest.
    """

    def __init__(
        self,
        *,
        host: Host,
        sandboxes: Registry,
        backends: Mapping[str, Backend],
        judge: Judge,
        network: Network,
        trajectories: Trajectories,
        outcomes: Outcomes,
        kept_disks: KeptDisks,
        pauser: Pauser,
        nursery: trio.Nursery,
    ) -> None:
        self._host = host
        self._sandboxes = sandboxes
        self._records = sandboxes.records
        self._judge = judge
        self._network = network
        self._trajectories = trajectories
        self._outcomes = outcomes
        self._disks_to_keep: dict[str, DiskKeeping] = {}
        self._nursery = nursery
        self.kept_disks = kept_disks
        self.backends = backends
        self.pauser = pauser
        self.linker = Linker(network, judge, pauser)
        self.events = Events(host.images.layers, host.memory, network)
        self.cleaner = Cleaner(host.role.cores)
        self.creating: set[str] = set()
        """The ids of the sandboxes that are being launched, or are waiting for room."""
        host.images.layers.server_client.on_lost = self._end_those_without_layers

    def backend_of(self, sandbox: Sandbox) -> Backend:
        return self.backends[sandbox.info.backend]

    def can_move(self, sandbox: Sandbox) -> bool:
        """Return whether it is a paused VM that shares nothing with sandboxes that stay."""
        info = sandbox.info
        is_alone = not (info.group or info.rollout or info.graded)
        return self.backend_of(sandbox).can_be_saved and info.state == "paused" and is_alone

    # Creating.

    async def create(self, spec: SandboxSpec, deadline: float | None, report: Report) -> Sandbox:
        """Make a sandbox, and return once it is ready. If this raises, it has been stopped.

        A request that comes again finds the sandbox that it made, and finishes its start.
        """
        asked_at = time.monotonic()
        needs_link = await self.linker.needs_link(spec.rules, is_in_group=bool(spec.info.group))
        sandbox = await self._find_or_launch(spec, deadline or math.inf, report, needs_link)
        sandbox.waited_s += time.monotonic() - asked_at
        began = sandbox.faults.checked_until  # its launch, unless the request has come again
        step = None
        if sandbox.trajectory and not spec.has_moved:
            step = StepWriter(sandbox.trajectory, spec.request_id, sandbox.secrets, is_whole=False)
            step.resume(None)
        try:
            await self._make_ready(sandbox, spec, deadline, needs_link=needs_link)
            await self._raise_platform_fault(sandbox, began, has_failed=False)
        except BaseException as error:
            if step:
                step.end(None, error_to_wire(error) if isinstance(error, DSecError) else CANCELLED)
            sandbox.end("stopped", "caller")
            if isinstance(error, DSecError) and not error.retryable:
                await self._raise_platform_fault(sandbox, began, has_failed=True)
            raise
        if step:
            step.end(sandbox.info.id, None)
        return sandbox

    async def _find_or_launch(
        self, spec: SandboxSpec, deadline: float, report: Report, needs_link: bool
    ) -> Sandbox:
        if sandbox := self._sandboxes.by_id.get(spec.id):
            sandbox.aether.check()
            self._begin_trajectory(sandbox, spec)
            return sandbox
        if spec.id in self.creating:
            raise AlreadyExists("a request with this id is in flight")
        reservation = Reservation(self._host, spec.id)
        launching = Launching(
            host=self._host,
            records=self._records,
            judge=self._judge,
            backend=self.backends[spec.info.backend],
            spec=spec,
            reservation=reservation,
            deadline=deadline,
            report=report,
            needs_link=needs_link,
        )
        self.creating.add(spec.id)
        try:
            sandbox = await launching.run()
        except BaseException:
            reservation.roll_back()
            raise
        finally:
            self.creating.remove(spec.id)
        self._outcomes.note_new(sandbox.info)
        self._add(sandbox, reservation)
        if spec.has_moved:
            sandbox.trajectory = self._trajectories.find(spec.id)
            self._nursery.start_soon(self._outcomes.take_over, sandbox.info)
        self._begin_trajectory(sandbox, spec)
        image = spec.info.container_image
        self._host.images.note_warm(spec.caller.project, [image, *spec.info.layers])
        log.debug("sandbox created", extra={"sandbox": spec.id, "image": image})
        return sandbox

    def _begin_trajectory(self, sandbox: Sandbox, spec: SandboxSpec) -> None:
        self._sandboxes.add_secrets(sandbox, credentials.find(spec.origin), at_create=True)
        if not sandbox.trajectory:
            sandbox.trajectory = self._trajectories.begin(
                sandbox.info, spec.request_id, spec.origin, sandbox.secrets
            )

    async def _make_ready(
        self, sandbox: Sandbox, spec: SandboxSpec, deadline: float | None, *, needs_link: bool
    ) -> None:
        """Give a running sandbox its network, and start its main process."""
        if sandbox.info.key and not sandbox.trajectory:
            raise Unavailable("the node cannot write the log that a key needs")
        if needs_link:
            with sandbox:
                await self.linker.connect(sandbox, spec.rules, None)
                await self.pauser.resume([sandbox])  # the rest of its group
        if spec.state and spec.state.has_processes:
            # Its programs have waited for their link. Those of a VM that has moved stay paused.
            if not spec.has_moved:
                sandbox.aether.set_paused(sandbox.aether.is_paused)
        elif sandbox.setup.main or sandbox.setup.healthcheck:
            await startup.start(sandbox, deadline, self._judge)

    async def _raise_platform_fault(
        self, sandbox: Sandbox, began: float, *, has_failed: bool
    ) -> None:
        work = evidence.of_work_since(began, has_failed=has_failed)
        if cause := await self._judge.cause_of_fault(sandbox, work):
            raise Unavailable(cause) from None

    # Adopting.

    async def adopt(self, containers: ContainerRuntime, discard: Callable[[Path], None]) -> None:
        """Take over the sandboxes that this shard's predecessors left. Call this before any create.

        `discard` is to remove a directory in the background.
        """
        recorded = self._records.running()
        classes = {info.id: info.qos for info, _ in recorded}
        shared = [name for info, _ in recorded for name in volumes.directory_names(info)]
        self._host.volumes.hold(shared)  # until it is known which of their sandboxes still run
        found = await adoption.adopt(containers, classes, set(shared), discard)
        survivors: dict[str, Survivor] = {}
        for info, _ in recorded:
            if info.id in found:
                survivor = await self.backends[info.backend].adopt(found[info.id])
                if survivor:
                    survivors[info.id] = survivor
        await self._host.images.layers.open(has_sandboxes=bool(survivors))
        self._host.board[Figure.KSM_SANDBOXES].own = 0
        self._host.admission.adopt(len(survivors))
        for info, setup in recorded:
            if info.id in survivors:
                self._adopt_one(info, setup, survivors[info.id])
            else:
                self._note_lost(info, setup)
        self._host.volumes.release(shared)
        await self._network.adopt([*self._sandboxes.by_id.values()])
        if recorded:
            lost = len(recorded) - len(survivors)
            log.info("adopted", extra={"sandboxes": len(survivors), "lost": lost})

    def _adopt_one(self, info: SandboxInfo, setup: Setup, survivor: Survivor) -> None:
        instance = survivor.instance
        reservation = Reservation.adopt(self._host, info, setup, instance)
        stack = reservation.stack
        assert stack
        # Its client could not call while no daemon was there, so it gets a moment to.
        ttl = ttl_of(info, instance.aether.is_paused)
        idle_s = min(survivor.idle_s, ttl - _RECONNECT_GRACE_S)
        sandbox = Sandbox(info, setup, instance, stack, idle_s)
        sandbox.trajectory = self._trajectories.find(info.id)
        self._outcomes.note(info)
        self._add(sandbox, reservation)
        if survivor.was_frozen and not instance.aether.is_paused:
            self._judge.note_left_frozen(sandbox)
        if setup.layer_server != (stack.server and stack.server.id):
            sandbox.end("layers_lost", "platform")

    def _note_lost(self, info: SandboxInfo, setup: Setup) -> None:
        """Record the end of a sandbox that died while no daemon was running."""
        if self._host.cgroups.host_restarted:
            info = as_ended(info, "node_restarted", "platform", None)
        else:
            info = as_ended(info, "aether_died", "platform", "no daemon was running at the time")
        self._record_end(info)
        if trajectory := self._trajectories.find(info.id):
            secrets = Secrets(setup.secrets, setup.found_secrets)
            for row in self._network.take_events(info.id):
                trajectory.add_event(row, secrets)
            trajectory.close(info, secrets)

    # Running, and removing.

    async def wake(self, sandbox: Sandbox) -> None:
        """Resume a sandbox if it is paused."""
        if sandbox.info.state == "paused":
            await self.pauser.resume([sandbox])

    def _add(self, sandbox: Sandbox, reservation: Reservation) -> None:
        sandbox.on_end = functools.partial(self._on_end, reservation)
        # What a grader runs into is its agent's doing.
        sandbox.on_event = functools.partial(self._on_event, sandbox.info.graded or sandbox.info.id)
        self._sandboxes.add(sandbox)
        reservation.take_memory(sandbox)
        self._nursery.start_soon(self._supervise, sandbox, reservation)

    def _on_end(self, reservation: Reservation, info: SandboxInfo) -> None:
        self._record_end(info)
        reservation.release_quota()
        sandbox = self._sandboxes.by_id.get(info.id)
        if (
            sandbox
            and info.reason != "aether_died"
            and disk_keeping.is_wanted(info, self._outcomes)
        ):
            keeping = DiskKeeping(self._host, self.kept_disks, sandbox)
            self._disks_to_keep[info.id] = keeping
            sandbox.before_kill = keeping.open

    def _on_event(self, sandbox_id: str, row: Row) -> None:
        self._outcomes.note_events(sandbox_id, [(row.kind, row.subject)])

    def _record_end(self, info: SandboxInfo) -> None:
        self._records.end(info)
        self._host.metrics.ended(info)
        level = logging.WARNING if info.reason in _LOST_BY_THE_NODE else logging.DEBUG
        extra = {"sandbox": info.id, "reason": info.reason, "cause": info.detail}
        log.log(level, "sandbox ended", extra=extra)

    async def _supervise(self, sandbox: Sandbox, reservation: Reservation) -> None:
        """Serve a sandbox until it ends, close its log, and give back all that it held."""
        sandbox_id = sandbox.info.id
        if sandbox.trajectory:
            sandbox.trajectory.is_live = True
        try:
            await sandbox.live(self.pauser.pause_soon, self._judge.excuse_crash)
        except Exception as error:
            log.exception("cannot end a sandbox", extra={"sandbox": sandbox_id})
            sandbox.end("aether_died", "platform", repr(error))
        await self._close_records(sandbox)

        self._sandboxes.remove(sandbox)
        reservation.release_resources(has_run=sandbox.info.fault != "platform")
        self.events.unfinished[sandbox_id] = trio.Event()
        sandbox.gone.set()
        self._host.images.snapshots.forget(sandbox_id)

        with self.cleaner.counting():
            await self._remove(sandbox)
        reservation.release_slot()
        sandbox.break_cycles()

    async def _remove(self, sandbox: Sandbox) -> None:
        traces = Traces()

        def read_and_remove() -> None:
            nonlocal traces
            traces = self.events.read_traces(sandbox)
            sandbox.instance.remove()

        info = sandbox.info
        self._outcomes.note(info, waited_s=sandbox.waited_s)
        if info.graded and info.platform_faults and sandbox.setup.verify_step:
            self._outcomes.amend(info.graded, grader_fault=info.platform_faults[0].cause)
        if keeping := self._disks_to_keep.pop(sandbox.info.id, None):
            await keeping.copy()
        await self.cleaner.run(read_and_remove)
        if traces.memory_peak_bytes is not None:
            self._outcomes.note(sandbox.info, memory_peak_bytes=traces.memory_peak_bytes)
        await self.events.finish(sandbox, traces)
        if namespace := sandbox.instance.network_namespace:
            namespace.release()

    async def _close_records(self, sandbox: Sandbox) -> None:
        # A caller's `stop` has just looked for faults, while aether could still be asked.
        is_checked = time.monotonic() - sandbox.faults.checked_until < _JUST_CHECKED_S
        if not (is_checked and sandbox.info.reason == "stopped"):
            await self._judge.update(sandbox)
        if sandbox.trajectory:
            sandbox.trajectory.close(sandbox.info, sandbox.secrets)
        if sandbox.setup.secrets or sandbox.setup.found_secrets:
            self._records.erase_old_versions()

    async def wait_until_finished(self, sandbox_id: str) -> None:
        """Wait until an ended sandbox's last events are noted, and any disk of it is kept."""
        if sandbox := self._sandboxes.by_id.get(sandbox_id):
            await sandbox.gone.wait()
        if sandbox_id in self.events.unfinished:
            await self.events.unfinished[sandbox_id].wait()

    # Ending.

    def stop(self, sandbox_id: str) -> None:
        """End a sandbox on its caller's behalf, if it is here."""
        if sandbox := self._sandboxes.by_id.get(sandbox_id):
            sandbox.end("stopped", "caller")

    def undo_creates(self, *ids: str) -> Undo:
        """Return the means to stop those sandboxes, for a call that turns out to be cancelled."""

        def stop_all() -> None:
            for each in ids:
                self.stop(each)

        return Undo(stop_all, lambda: any(each in self._sandboxes.by_id for each in ids))

    def undo_start(self, sandbox_id: str, target: bytes) -> Undo:
        """Return the same for a process or a session. It keeps no ended sandbox in memory."""

        def forget() -> None:
            if sandbox := self._sandboxes.by_id.get(sandbox_id):
                sandbox.aether.forget(target)

        return Undo(forget, lambda: sandbox_id in self._sandboxes.by_id)

    def abandon(self, request_id: bytes, sandbox_id: str | None) -> None:
        """End what a request began under an earlier daemon. With no sandbox, it was a create."""
        sandboxes = self._sandboxes
        if sandbox_id is None:
            self.stop(sandboxes.id_for(request_id))
            return
        if sandbox := sandboxes.by_id.get(sandbox_id):
            sandbox.aether.forget(request_id)
            sandbox.aether.release(request_id, False, now=True)
        if sandboxes.has_copies_of(sandbox_id):
            for each in fork_requests(request_id, MAX_FORKS):
                self.stop(sandboxes.id_beside(each, sandbox_id))

    async def end_all(self) -> None:
        """End every sandbox, and wait until all are removed. Have creates refused first."""
        sandboxes = self._sandboxes.by_id
        while sandboxes or self.cleaner.pending or self._host.admission.launching:
            for sandbox in sandboxes.values():
                sandbox.end("node_stopped", "platform")
            await trio.sleep(0.01)

    def _end_those_without_layers(self) -> None:
        for sandbox in self._sandboxes.by_id.values():
            if self._host.images.layers.stacks.is_lost(sandbox.stack):
                sandbox.end("layers_lost", "platform")
