"""A call that makes sandboxes, from its quota and its claim to a node that takes it.

It is driven by callbacks, since a task for each create would cost more than all the rest.
"""

import itertools
import math
import random
from collections.abc import Callable
from typing import Any

import msgpack
import trio

from dsec.cluster import fan_out
from dsec.cluster.claims import Claim, Standing, digest_of
from dsec.cluster.placement import Needs
from dsec.cluster.quotas import Amounts, lineage
from dsec.cluster.route import Request, Route, RouteClient
from dsec.cluster.view import FORGOTTEN
from dsec.cluster.watcher import SETTLING_S, TIMEOUT_S, Charge, Member
from libdsec import checks, memory_limits, wire
from libdsec.errors import NODE_IS_FULL, DSecError, InvalidArgument, NoCapacity, Unsupported, again

_MOST_REFUSALS = 4


def parts_of(request: Request) -> list[dict[str, Any]]:
    """The arguments of each sandbox that it makes, as far as it has them."""
    if request.operation == "restore":
        return []
    if not isinstance(args := request.arguments.get("args"), dict):
        raise InvalidArgument("args must be a map")
    if request.operation != "start_rollout":
        return [args]
    return [part for name in ("worker", "sandbox") if isinstance(part := args.get(name), dict)]


def needs_of(project: str, parts: list[dict[str, Any]]) -> Needs:
    backends, gpus, labels, memory_mb = [], 0, dict[str, str](), 0
    for part in parts:
        backends.append(checks.text("backend", part.get("backend", "container"), 64))
        if part.get("gpus"):
            gpus = max(gpus, checks.integer("gpus", part["gpus"], 0, 1 << 16))
        if part.get("memory_limit_mb") is not None:
            memory_mb = max(memory_mb, memory_limits.checked(part["memory_limit_mb"]))
        if part.get("node_labels"):
            labels |= checks.text_map("node_labels", part["node_labels"], 64, 1024)
    return Needs(project, (*backends,) or ("microvm",), gpus, (*labels.items(),), memory_mb)


def _size(value: object, usual: float) -> float:
    """The node refuses what is no size."""
    return value if isinstance(value, int | float) and 0 <= value < 1e12 else usual


def _amounts_of(parts: list[dict[str, Any]]) -> Amounts:
    cores = memory = 0.0
    for part in parts:
        cores += _size(part.get("cpu_cores_limit"), 0)
        memory += _size(part.get("memory_limit_mb"), memory_limits.SANDBOX_DEFAULT_MB)
    return (len(parts) or 1, cores, memory, len(parts) or 1)


class Charged(Route):
    """The node judges the quota, since only it knows whether the call has been done already."""

    amounts: Amounts
    _charge: Charge | None = None
    _charged: Member | None = None
    headroom: list[float] | None = None

    def fits_quota(self) -> bool:
        left = self.headroom = self.view.quotas.headroom(self.request.holder.project)
        return not left or all(has + 1e-6 >= x for has, x in zip(left, self.amounts, strict=True))

    def charge(self, member: Member) -> None:
        self.discharge()
        if self.fits_quota():
            self._charge, self._charged = Charge(self.request.holder.project, self.amounts), member
            self.view.watcher.charge(member, self._charge)

    def discharge(self) -> None:
        if self._charge and self._charged:
            self.view.watcher.discharge(self._charged, self._charge)
        self._charge = self._charged = None

    def when_sized(self, start: Callable[[], None]) -> None:
        """For a call whose size only its node knows. Under a quota, those take turns."""

        async def in_turn() -> None:
            async with self.view.unsized_turns[lineage(project)[-2:][0]]:
                await self.view.watcher.refresh()
                start()
                self.view.writes.flush()
                await trio.sleep_forever()

        left = self.view.quotas.headroom(project := self.request.holder.project)
        self.go_on_with(in_turn) if left else start()

    def send_to(self, member: Member, may_refuse: bool, claim: Claim | None, packed: bytes) -> None:
        if member is not self._charged:
            self.charge(member)
        preface = (self.request.holder.project, self.headroom, may_refuse, claim)
        self.forward(member, preface, packed)
        if self._charge:
            self._charge.counted_from = trio.current_time() + SETTLING_S

    def from_node(self, kind: int, body: memoryview) -> None:
        if kind == wire.REPLY and self._charge:
            self._charge.counted_from, self._charge = -math.inf, None  # any later report has it
        super().from_node(kind, body)

    def close(self) -> None:
        self.discharge()
        super().close()


class Forking(Charged):
    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        count = _size(request.arguments.get("count"), 0)
        self.amounts = (count, 0, 0, count)

    def go_to(self, member: Member, packed: bytes) -> None:
        self.when_sized(lambda: self.send_to(member, False, None, packed))


class Creating(Charged):
    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        project, parts = request.holder.project, parts_of(request)
        args = request.arguments["args"] if parts else {}
        self._needs, self.amounts = needs_of(project, parts), _amounts_of(parts)
        image = parts and parts[-1].get("container_image")
        self._parts, self._image = parts, image[:1024] if isinstance(image, str) else ""
        job, key = args.get("job"), args.get("key")
        self._is_keyed = isinstance(key, str)
        job = job if isinstance(job, str) else None
        self._digest = digest_of(
            project, *((request.operation, job, key) if self._is_keyed else (request.id,))
        )
        group = next((x["group"] for x in parts if isinstance(x.get("group"), str)), None)
        self._group = None if group is None else digest_of(project, "group", job, group)
        self._group_name = (project, job and job[:1024], group and group[:1024])
        self._attempt, self._group_attempt, self._refused = 0, 0, set[Member]()
        self._unable: set[Member] = set()
        """Those that have refused for more than being full."""
        self._may_refuse = self._is_placing = self._is_cancelled = False
        self._doubt: DSecError | None = None
        """Set if nodes that are down may have a later claim than the one that was found."""
        self._pools: list[str] | None = None
        self._began = trio.current_time()

    def start(self) -> None:
        self._set_placing(True)
        if not self._parts:
            self.when_sized(self._look)
        elif not self.fits_quota():
            self.go_on_with(self._start_after_a_refresh)
        else:
            self._look()

    async def _start_after_a_refresh(self) -> None:
        await self.view.watcher.refresh()
        self._look()

    def _set_placing(self, is_placing: bool) -> None:
        self.view.placing += is_placing - self._is_placing
        self._is_placing = is_placing

    def _look(self) -> None:
        if self._is_keyed or self.request.resumed:
            self.view.claims.find(self._digest, self._found, is_lasting=self._is_keyed)
        else:
            self._place()

    def _holds(self, stands: Standing | None) -> bool:
        return stands is not None and FORGOTTEN + stands[0] not in self.view.etcd.records

    def _found(self, stands: Standing | None, doubt: DSecError | None) -> None:
        if stands and self._holds(stands):
            self._may_refuse, self._doubt = not self._group, doubt
            # Its first try may have ended before the claim had all its copies.
            self.view.claims.put((self._digest, *stands, self._is_keyed), self._go, self.fail)
        elif doubt:
            self.fail(doubt)
        else:
            self._attempt = stands[1] + 1 if stands else 0
            self._place()

    def _place(self) -> None:
        if self._group:
            self.view.claims.find(self._group, self._found_group, is_lasting=True)
        else:
            self._choose()

    def _found_group(self, stands: Standing | None, doubt: DSecError | None) -> None:
        """A group stays on its node, unless that has been forgotten."""
        if stands and self._holds(stands):
            self._grouped(stands)
        elif doubt:
            self.fail(doubt)
        else:
            self._group_attempt = stands[1] + 1 if stands else 0
            self._choose()

    def _names(self) -> tuple[str, ...]:
        roots = (x.get("container_image") or x.get("disk_image") for x in self._parts)
        layers = (y for x in self._parts if isinstance(x.get("layers"), list) for y in x["layers"])
        kernel = ["dsec-kernel"] * ("microvm" in self._needs.backends)
        names = itertools.islice((*roots, *kernel, *layers), 512)
        return tuple(each[:1024] if isinstance(each, str) else "" for each in names)

    async def _ask_the_pools(self) -> None:
        self._pools = await self.view.overflow.pools_with(self._needs.project, self._names())
        self._choose()

    def _choose(self) -> None:
        if self.is_over:
            return
        placer, needs, member = self.view.placer, self._needs, None
        is_last = len(self._refused) >= _MOST_REFUSALS
        if self._parts and not is_last and placer.is_overflowing(needs):
            if self._pools is None:
                self.go_on_with(self._ask_the_pools)
                return
            for pool in random.sample(self._pools, len(self._pools)):
                member = member or placer.choose(needs, self._image, pool, self._refused)
        if not member and not is_last:
            member = placer.choose(needs, self._image, None, self._refused)
        # Where all have refused, it waits in one's queue.
        self._may_refuse = bool(member) and not self._group
        if not (member := member or placer.choose(needs, self._image, None, self._unable)):
            self.go_on_with(self._wait_for_a_node)
        elif self._group:
            self.charge(member)
            claim = (self._group, member.id, self._group_attempt, True)
            self.view.claims.put(claim, self._grouped, self.fail)
        else:
            self._claim(member)

    def _grouped(self, stands: Standing) -> None:
        if member := self.view.watcher.members.get(stands[0]):
            self._group_attempt = stands[1]
            self._claim(member)
        else:
            self._go(None)

    def _has_a_node(self) -> bool:
        return any(each not in self._unable for each in self.view.placer.able(self._needs))

    async def _wait_for_a_node(self) -> None:
        self._set_placing(False)
        timeout = _size(self.request.arguments.get("timeout"), math.inf)
        while not self._has_a_node():
            self.view.placer.check_memory(self._needs)
            if self.view.placer.is_hopeless(self._needs):
                raise Unsupported(f"no node that the project can use has {self._wanted()}")
            if trio.current_time() > self._began + min(timeout, TIMEOUT_S):
                raise NoCapacity(f"no node is up and takes sandboxes with {self._wanted()}")
            await trio.sleep(0.1 + (trio.current_time() - self._began) / 8)
        self._choose()

    def _wanted(self) -> str:
        backend, gpus, labels = self._needs.backends[-1], self._needs.gpus, dict(self._needs.labels)
        return (
            f"the backend {backend}" + f", {gpus} GPUs" * bool(gpus) + f", {labels}" * bool(labels)
        )

    def _claim(self, member: Member) -> None:
        if not self.is_over:
            self.charge(member)
            claim = (self._digest, member.id, self._attempt, self._is_keyed)
            self.view.claims.put(claim, self._go, self.fail)

    def _go(self, stands: Standing | None) -> None:
        self._set_placing(False)
        if not stands or not (member := self.view.watcher.members.get(stands[0])):
            self.end(wire.ERROR, again("a node was lost while the sandbox was being placed"))
        elif not self.is_over:
            self._attempt = stands[1]
            self.send_to(member, self._may_refuse, (self._digest, *stands, self._is_keyed), b"")

    async def _move_group(self, refusal: dict[str, Any]) -> None:
        assert self.member
        question = ("has_group", bytes(16), {"group": self._group_name})
        if (await fan_out.call(self.member, question))[0]:
            return self.end(wire.ERROR, refusal)
        self._group_attempt += 1
        return self._choose()

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        self._is_cancelled |= kind == wire.CANCEL
        super().from_client(kind, body)

    def from_node(self, kind: int, body: memoryview) -> None:
        """A node that refuses has made nothing, and has no such key."""
        may_move = kind == wire.ERROR and not self._is_cancelled
        if may_move and (error := msgpack.unpackb(body))["type"] in ("NoCapacity", "Unsupported"):
            assert self.member
            if self._doubt:  # An earlier try may have gone on from there, to a node that is down.
                return self.fail(self._doubt)
            self._refused.add(self.member)
            if error["message"] != NODE_IS_FULL:
                self._unable.add(self.member)
            timeout = _size(self.request.arguments.get("timeout"), math.inf)
            has_time = trio.current_time() < self._began + timeout or self._may_refuse
            if has_time and len(self._unable) <= _MOST_REFUSALS and self._has_a_node():
                self._attempt, self.upstream = self._attempt + 1, None
                self.discharge()
                if self._group:
                    return self.go_on_with(lambda: self._move_group(error))
                return self._choose()
        return super().from_node(kind, body)

    def close(self) -> None:
        self._set_placing(False)
        super().close()
