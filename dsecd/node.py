"""The node's sandboxes: adopting, adding, finding and clearing away."""

import dataclasses
import hashlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator

import trio

from dsec.cpusched.placement import Place
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.core.call import derived_id
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.core.usage import Usage
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host.admission import Admission
from dsec.dsecd.host.metrics import Metrics
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.host.resources import Resources
from dsec.dsecd.lifecycle.creation import Creator, Recipe
from dsec.dsecd.lifecycle.events import Events, Traces
from dsec.dsecd.network.network import Network
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox, as_ended, ended_error, ttl_of
from dsec.dsecd.trajectories.folder import Trajectories
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.vms.vms import Vms
from dsec.isolation.backend import Backend
from dsec.lazyfs.importer import Importer
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots.taking import Snapshots
from dsec.memory import ksm
from libdsec import credentials
from libdsec.credentials import Credential
from libdsec.errors import (
    AlreadyExists,
    InvalidArgument,
    NotFound,
    SandboxLost,
)
from libdsec.results import NodeLoad, SandboxInfo

log = logging.getLogger("dsec.node")

MAX_FORKS = 4096
_ID_PREFIX = re.compile("[0-9a-f]{1,32}")
_HASH_BYTES = 10
_PAGE = _MOST_WARM = 256
_RECONNECT_GRACE_S = 2
_JUST_CHECKED_S = 1
_CLEANING_DELAY_S = 0.001  # so that the reply to a stop does not compete with it


def fork_requests(request_id: bytes, count: int) -> list[bytes]:
    return [derived_id(request_id, b"%d" % number) for number in range(count)]


class Node:
    def __init__(
        self,
        *,
        node_id: str,
        backend: Backend,
        cgroup_version: int,
        records: Records,
        replies: Replies,
        layers: NodeLayers,
        importer: Importer,
        admission: Admission,
        resources: Resources,
        disk: DiskWatch,
        metrics: Metrics,
        trajectories: Trajectories,
        rollouts: Rollouts,
        network: Network,
        judge: Judge,
        functions: Functions,
        vms: Vms,
        labels: dict[str, str],
        nursery: trio.Nursery,
    ) -> None:
        self.id = node_id
        self.cgroup_version = cgroup_version
        self.layers, self.importer = layers, importer
        self.sandboxes: dict[str, Sandbox] = {}
        self.admission, self.disk, self.metrics = admission, disk, metrics
        self.resources, self.replies = resources, replies
        self.trajectories, self.rollouts = trajectories, rollouts
        self.network, self.events = network, Events(layers, resources.memory, network)
        self.functions, self.vms, self.judge = functions, vms, judge
        self.snapshots = Snapshots(layers, importer, nursery)
        self.usage, self.labels = Usage(), labels
        self.warm: dict[str, None] = {}
        """The project and the name of each image and layer that has lately been used."""
        parts = (backend, vms, records, layers, importer, admission, resources, disk, judge)
        self._creator = Creator(*parts, self.usage, node_id, labels, self._note_end)
        self.creating: set[str] = set()
        self.cleaning = 0
        self._backend = backend
        self._records = records
        self.nursery = nursery
        self._cleaners = trio.CapacityLimiter(8)  # they mostly wait for the disk
        layers.link.on_lost = self._end_those_without_layers

    async def adopt(self, host_restarted: bool) -> None:
        recorded = self._records.running()
        survivors = await self._backend.adopt({info.id: info.qos for info, _ in recorded})
        of_vms = [info.id for info, setup in recorded if setup.machine]
        await self.vms.backend.adopt(survivors, of_vms)
        await self.layers.open(has_sandboxes=bool(survivors))
        for info, setup in recorded:
            if survivor := survivors.get(info.id):
                # Its client could not call while no daemon was there, so it gets a moment to.
                ttl = ttl_of(info, survivor.instance.aether.is_paused)
                idle_s = min(survivor.idle_s, ttl - _RECONNECT_GRACE_S)
                stack = self.layers.stacks.adopt([*setup.layers], [*setup.served_layers])
                self._add(
                    sandbox := Sandbox(
                        info, setup, survivor.instance, stack, self._note_end, idle_s
                    )
                )
                sandbox.trajectory = self.trajectories.find(info.id)
                if survivor.was_frozen and not survivor.instance.aether.is_paused:
                    self.judge.note_left_frozen(sandbox)
                self.layers.local.hold(setup.local_layers)
                self.admission.take_place_now()
                if not info.graded:
                    self.usage.add(
                        info.id, info.project, info.cpu_cores_limit, info.memory_limit_mb
                    )
                self.resources.gpus.hold(info.gpu_names, info.gpu_mode)
                self.resources.memory.of(sandbox.instance).bar_swap()
                self.resources.placer.count(Place(info.numa_node, setup.cpus), 1)
                if setup.layer_server != (stack.server and stack.server.id):
                    sandbox.end("layers_lost", "platform")
            else:
                detail = None if host_restarted else "no daemon was running at the time"
                reason = "node_restarted" if host_restarted else "aether_died"
                self._note_end(info := as_ended(info, reason, "platform", detail))
                if trajectory := self.trajectories.find(info.id):
                    secrets = Secrets(setup.secrets, setup.found_secrets)
                    for row in self.network.take_events(info.id):
                        trajectory.add_event(row, secrets)
                    trajectory.close(info, secrets)
        await self.network.adopt([*self.sandboxes.values()])
        self.layers.run()
        self.resources.run(self.sandboxes)
        self.nursery.start_soon(self.admission.run)
        self.nursery.start_soon(self.judge.run, self.sandboxes)
        self.nursery.start_soon(self.trajectories.keep_tidy, self.sandboxes)
        if recorded:
            lost = len(recorded) - len(survivors)
            log.info("adopted", extra={"sandboxes": len(survivors), "lost": lost})

    def _end_those_without_layers(self) -> None:
        for sandbox in self.sandboxes.values():
            if self.layers.stacks.is_lost(sandbox.stack):
                sandbox.end("layers_lost", "platform")

    def id_for(self, request_id: bytes) -> str:
        """So that a create that is sent again finds its sandbox.

        The hash leads, so that short prefixes are unique. The rest names the home node.
        """
        return hashlib.blake2s(request_id, digest_size=_HASH_BYTES).hexdigest() + self.id

    async def create(
        self, request_id: bytes, args: Recipe, deadline: float, report: Report
    ) -> Sandbox:
        sandbox_id = args.moved_id or self.id_for(request_id)
        if sandbox := self.sandboxes.get(sandbox_id):
            sandbox.aether.check()
            self.add_secrets(sandbox, credentials.find(args.origin), at_create=True)
            sandbox.trajectory = sandbox.trajectory or self.trajectories.begin(
                sandbox.info, request_id, args.origin, sandbox.secrets
            )
            return sandbox
        if sandbox_id in self.creating:
            raise AlreadyExists("a request with this id is in flight")
        self.creating.add(sandbox_id)
        try:
            sandbox = await self._creator.create(sandbox_id, args, deadline, report)
        finally:
            self.creating.remove(sandbox_id)
        self.add_secrets(sandbox, credentials.find(args.origin), at_create=True)
        brought = self.trajectories.find(sandbox_id) if args.moved_id else None
        sandbox.trajectory = brought or self.trajectories.begin(
            sandbox.info, request_id, args.origin, sandbox.secrets
        )
        self._add(sandbox)
        self.note_warm(args.caller.project, [args.image, *args.layers])
        log.debug("sandbox created", extra={"sandbox": sandbox_id, "image": args.image})
        return sandbox

    def note_warm(self, project: str, names: list[str]) -> None:
        for name in names:
            self.warm.pop(key := f"{project} {name}", None)
            self.warm[key] = None
        while len(self.warm) > _MOST_WARM:
            del self.warm[next(iter(self.warm))]

    def _add(self, sandbox: Sandbox) -> None:
        self.sandboxes[sandbox.info.id] = sandbox
        self.resources.add_sandbox(sandbox)
        self.nursery.start_soon(self._keep, sandbox)

    def _note_end(self, info: SandboxInfo) -> None:
        self._records.end(info)
        self.usage.remove(info.id)
        self.metrics.ended(info)
        level = (
            logging.WARNING
            if info.reason in ("aether_died", "layers_lost", "network_lost", "vm_lost")
            else logging.DEBUG
        )
        extra = {"sandbox": info.id, "reason": info.reason, "cause": info.detail}
        log.log(level, "sandbox ended", extra=extra)

    async def _keep(self, sandbox: Sandbox) -> None:
        sandbox_id = sandbox.info.id
        try:
            await sandbox.live(self.resources.pauser.pause_soon, self.judge.excuse_guest)
        except Exception as error:
            log.exception("cannot end a sandbox", extra={"sandbox": sandbox_id})
            sandbox.end("aether_died", "platform", repr(error))
        # A caller's `stop` has just done this, while aether could still be asked.
        is_checked = time.monotonic() - sandbox.faults.checked_until < _JUST_CHECKED_S
        if not (is_checked and sandbox.info.reason == "stopped"):
            await self.judge.update(sandbox)
        if sandbox.trajectory:
            sandbox.trajectory.close(sandbox.info, sandbox.secrets)
        if sandbox.setup.secrets or sandbox.setup.found_secrets:
            self._records.erase_old_versions()
        del self.sandboxes[sandbox_id]
        self.resources.memory.remove_tenant(sandbox.instance)
        self.layers.local.release(sandbox.setup.local_layers)
        self.layers.stacks.release(sandbox.stack, has_run=sandbox.info.fault != "platform")
        self.resources.placer.count(Place(sandbox.info.numa_node, sandbox.setup.cpus), -1)
        self.resources.gpus.give_back(sandbox.info.gpu_names, sandbox.info.gpu_mode)
        self.events.unfinished[sandbox_id] = trio.Event()
        sandbox.gone.set()
        traces: Traces = ((), ())

        def remove() -> None:
            nonlocal traces
            traces = self.events.traces(sandbox)
            sandbox.instance.remove()

        await self.clean_with(remove, lambda: self.events.finish(sandbox, traces))
        self.admission.free_place()
        sandbox.break_cycles()

    async def clean_with(
        self, remove: Callable[[], None], then: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.cleaning += 1
        try:
            await trio.sleep(_CLEANING_DELAY_S)
            await trio.to_thread.run_sync(remove, limiter=self._cleaners)
        except OSError as error:
            log.error("cannot remove a sandbox", extra={"cause": str(error)})
        if then:
            await then()
        self.cleaning -= 1

    def give_up(self, request_id: bytes, sandbox_id: str | None) -> None:
        """Ends what a request began under an earlier daemon. Without a sandbox, it was a create."""
        if sandbox_id is None:
            self.stop(self.id_for(request_id))
        elif sandbox := self.sandboxes.get(sandbox_id):
            sandbox.aether.forget(request_id)
            sandbox.aether.release(request_id, False, now=True)
        made_from = ((each.info.parent, each.info.graded) for each in self.sandboxes.values())
        if sandbox_id and any(sandbox_id in each for each in made_from):
            for each in fork_requests(request_id, MAX_FORKS):
                self.stop(self.id_for(each))

    def add_secrets(
        self, sandbox: Sandbox, found: Iterable[Credential], *, at_create: bool = False
    ) -> None:
        """Make credentials secrets of a sandbox, for this daemon and for any later one."""
        if sandbox.secrets.learn(found, at_create=at_create):
            known = [*sandbox.secrets.found]
            sandbox.setup = dataclasses.replace(sandbox.setup, found_secrets=known)
            self._records.update_soon(sandbox.info, sandbox.setup)

    def write_records(self) -> None:
        self._records.catch_up()

    async def watch_disk(self) -> None:
        await self.disk.run(self.sandboxes, lambda: not self.cleaning, self.write_records)

    def ids(self, prefix: str, project: str) -> list[str]:
        """Those of the project's that start so. Ended ones count only if no other does."""
        if not _ID_PREFIX.fullmatch(prefix):
            return []
        live = (each.info for key, each in self.sandboxes.items() if key.startswith(prefix))
        ours = [info.id for info in live if info.project == project]
        ended = () if ours else self._records.ended(prefix, prefix + "g", _PAGE)
        return ours or [info.id for info in ended if info.project == project]

    def find(self, prefix: object) -> Sandbox | SandboxInfo:
        """A sandbox that is on the node, or else the record of one that has ended."""
        if not isinstance(prefix, str):
            raise InvalidArgument("id must be text")
        if sandbox := self.sandboxes.get(prefix):
            return sandbox
        found: list[Sandbox] | list[SandboxInfo] = []
        if _ID_PREFIX.fullmatch(prefix):
            live = [each for key, each in self.sandboxes.items() if key.startswith(prefix)]
            found = live or self._records.ended(prefix, prefix + "g", 2)
        if not found and len(prefix) == 2 * _HASH_BYTES + len(self.id) and prefix.endswith(self.id):
            raise SandboxLost(f"the node no longer has a record of sandbox {prefix[:12]}")
        if not found:
            raise NotFound(f"there is no sandbox {prefix[:64]!r}")
        if len(found) > 1:
            raise InvalidArgument(f"several sandboxes' ids start with {prefix!r}; give more of it")
        return found[0]

    def stop(self, sandbox_id: str) -> None:
        if sandbox := self.sandboxes.get(sandbox_id):
            sandbox.end("stopped", "caller")

    def undo_creates(self, *ids: str) -> Undo:
        def stop_all() -> None:
            for each in ids:
                self.stop(each)

        return Undo(stop_all, lambda: any(each in self.sandboxes for each in ids))

    def undo_start(self, sandbox_id: str, target: bytes) -> Undo:
        """Of a process or a session. It holds the id alone, so an ended sandbox is freed."""

        def forget() -> None:
            if sandbox := self.sandboxes.get(sandbox_id):
                sandbox.aether.forget(target)

        return Undo(forget, lambda: sandbox_id in self.sandboxes)

    def running(self, prefix: object) -> Sandbox:
        found = self.find(prefix)
        if isinstance(found, SandboxInfo):
            raise ended_error(found)
        return found

    async def awake(self, prefix: object) -> Sandbox:
        sandbox = self.running(prefix)
        if sandbox.info.state == "paused":
            await self.resources.pauser.resume([sandbox])
        return sandbox

    def load(self) -> NodeLoad:
        """It may be called from any thread."""
        memory = self.resources.memory
        return NodeLoad(
            paused=sum(each.info.state == "paused" for each in [*self.sandboxes.values()]),
            waiting=self.admission.waiting,
            memory_bytes=memory.capacity,
            available_bytes=memory.read().available,
            swapped_bytes=memory.cgroup.swapped(),
            merged_bytes=ksm.saved_bytes() if self.resources.scanner else 0,
            memory_pressure=memory.pressure(),
        )

    def infos(self, include_ended: bool) -> Iterator[SandboxInfo]:
        """Lazy, since there may be very many records. Each sandbox comes once."""
        infos = {key: sandbox.info for key, sandbox in self.sandboxes.items()}
        yield from (info for info in infos.values() if include_ended or info.state != "ended")
        after = ""
        while include_ended and (page := self._records.ended(after, "g", _PAGE)):
            yield from (info for info in page if info.id not in infos)
            after = page[-1].id + " "

    async def end_all(self) -> None:
        """Calls in flight raise SandboxLost. Have creates refused first."""
        while self.sandboxes or self.cleaning or self.admission.launching:
            for sandbox in self.sandboxes.values():
                sandbox.end("node_stopped", "platform")
            await trio.sleep(0.01)
