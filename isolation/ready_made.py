"""Makes containers ahead of time, while the shard is idle, so that a lone create need not wait.

There are two kinds. A *blank* suits any image, and lacks only the limits and the root. A *spare* is
a whole container, for arguments that have lately been asked for more than once, and lacks only its
name. Nothing has ever run in either, and each serves one sandbox.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import trio

from dsec.isolation.backend import Limits, PrepareHost, Spec
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.container import Blank, ContainerRuntime
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import ContainerPlanner
from dsec.isolation.network.reuse import Namespace
from libdsec.errors import DSecError, Unavailable

log = logging.getLogger("dsec.node")

NAME_PREFIX = "ready"
_BLANKS = 2
_SPARES_OF_A_KIND = 2
_MAX_KINDS = 8
"""So a shard has at most 18 containers waiting, of about 1 MiB each."""
_MAX_REMEMBERED = 256
_QUIET_S = 0.02
"""The shard counts as idle once no create has been under way for this long."""
_KEPT_S = 60
"""Spares, and the namespaces that a burst has left, go after this long without a create."""
_PAUSE_AFTER_FAILURE_S = 5
_BLANK = Spec(
    id="",
    layers=(),
    limits=Limits(memory_bytes=0, cpu_cores=None, pids=0, shm_bytes=0, disk_bytes=None),
    qos=CLASSES[0],
    hostname="",
    user="",
    workdir="",
    is_made_ahead=True,
)


@dataclass
class _Kind:
    """The spares for one spec, and when that was last asked for."""

    asked_at: float
    spares: list[Container] = field(default_factory=list)


class ReadyMade:
    """Starts a shard's containers, from whatever has been made for them, and makes more.

    It makes nothing unless `may_make` returns true. `link` links a spare's network namespace to
    the router, with a chain of the firewall.
    """

    def __init__(
        self,
        runtime: ContainerRuntime,
        may_make: Callable[[], bool],
        link: Callable[[Namespace, str], Awaitable[None]],
    ) -> None:
        self._runtime = runtime
        self._may_make = may_make
        self._link = link
        self._blanks: list[Blank] = []
        self._kinds: dict[Spec, _Kind] = {}
        """The specs that get spares. The one that was asked for longest ago comes first."""
        self._asked_once: dict[Spec, float] = {}
        self._unwanted: list[Container] = []
        self._creating = 0
        self._last_create_at = -math.inf
        self._has_work = trio.Event()
        self._working = trio.Lock()

    @property
    def is_busy(self) -> bool:
        """Whether it is making or removing a container, or is about to look if it should."""
        return self._has_work.is_set()

    async def create(self, spec: Spec, prepare_host: PrepareHost) -> Container:
        """Start a container, as `ContainerRuntime.create` does."""
        if not ContainerPlanner.fits_a_blank(spec):
            return await self._runtime.create(spec, prepare_host)
        self._creating += 1
        try:
            container = await self._take(spec)
            if container and await self._assign(container, spec, prepare_host):
                return container
            return await self._runtime.create(spec, prepare_host)
        finally:
            self._creating -= 1
            self._last_create_at = trio.current_time()
            self._has_work.set()

    async def _take(self, spec: Spec) -> Container | None:
        """Return a spare for the spec, or a container that has been made of a blank, or None."""
        unnamed = dataclasses.replace(spec, id="", hostname="", is_made_ahead=True)
        kind = self._note_request(unnamed) if spec.is_repeatable else None
        if kind and kind.spares:
            return kind.spares.pop()
        if self._blanks and spec.qos == _BLANK.qos:
            blank = self._blanks.pop()
            with contextlib.suppress(Unavailable):  # It may have been killed while it waited.
                named = dataclasses.replace(unnamed, id=blank.name, hostname=blank.name)
                return await self._runtime.complete(blank, named)
        return None

    async def _assign(self, container: Container, spec: Spec, prepare_host: PrepareHost) -> bool:
        """Make it the sandbox, and return True, unless it turns out to have died."""
        is_assigned = False
        try:
            with contextlib.suppress(OSError):
                if not container.has_exited():
                    container.assign(spec.id, spec.hostname)
                    prepare_host(container)
                    is_assigned = True
        finally:
            if not is_assigned:
                with trio.CancelScope(shield=True):
                    await container.destroy()
        return is_assigned

    def _note_request(self, spec: Spec) -> _Kind | None:
        """Record that a spec has been asked for, and return its kind if it gets spares."""
        now = trio.current_time()
        kind = self._kinds.pop(spec, None)
        if kind is None and self._asked_once.pop(spec, -math.inf) < now - _KEPT_S:
            self._asked_once[spec] = now
            if len(self._asked_once) > _MAX_REMEMBERED:
                del self._asked_once[next(iter(self._asked_once))]
            return None
        kind = self._kinds[spec] = kind or _Kind(now)
        kind.asked_at = now
        if len(self._kinds) > _MAX_KINDS:
            self._forget(next(iter(self._kinds)))
        return kind

    def _forget(self, spec: Spec) -> None:
        self._unwanted += self._kinds.pop(spec).spares

    async def run(self) -> NoReturn:
        """Make what is missing whenever the shard is idle, and remove what has grown old."""
        while True:
            oldest = min((each.asked_at for each in self._kinds.values()), default=math.inf)
            with trio.move_on_at(min(oldest, trio.current_time()) + _KEPT_S):
                await self._has_work.wait()
            if self._last_create_at <= trio.current_time() - _KEPT_S:
                self._runtime.namespaces.trim(_BLANKS)
            if not (self._has_work.is_set() or self._kinds):
                continue
            self._has_work.set()
            has_failed = False
            try:
                while await self._work_when_idle():
                    pass
            except (DSecError, OSError) as error:
                log.info("cannot make a container ahead", extra={"cause": str(error)})
                has_failed = True
            self._has_work = trio.Event()
            if has_failed:
                await trio.sleep(_PAUSE_AFTER_FAILURE_S)
                self._has_work = trio.Event()

    async def _work_when_idle(self) -> bool:
        """Wait until the shard is idle, and do one thing. Return False if there was none to do."""
        while self._creating or trio.current_time() < self._last_create_at + _QUIET_S:
            await trio.sleep(_QUIET_S)
        async with self._working:
            too_old = trio.current_time() - _KEPT_S
            for spec in [x for x, kind in self._kinds.items() if kind.asked_at <= too_old]:
                self._forget(spec)
            if self._unwanted:
                await self._unwanted.pop().destroy()
                return True
            return self._may_make() and await self._make_one()

    async def _make_one(self) -> bool:
        name = self._runtime.role.new_name(NAME_PREFIX)
        for spec, kind in reversed(self._kinds.items()):
            if len(kind.spares) < _SPARES_OF_A_KIND:
                await self._make_spare(spec, name)
                return True
        if len(self._blanks) < _BLANKS:
            blank = dataclasses.replace(_BLANK, id=name)
            self._blanks.append(await self._runtime.create_blank(blank))
            return True
        return False

    async def _make_spare(self, spec: Spec, name: str) -> None:
        named = dataclasses.replace(spec, id=name, hostname=name)
        try:
            spare = await self._runtime.create(named, lambda new: None)
        except DSecError:  # The creates that it was for may have failed in the same way.
            if spec in self._kinds:
                self._forget(spec)
            return
        self._unwanted.append(spare)  # until it is known to be wanted still
        spare.open_names()
        namespace = spare.network_namespace
        if spec.link_chain is not None and namespace and not namespace.link:
            await self._link(namespace, spec.link_chain)  # If this raises, the spare is removed.
        if kind := self._kinds.get(spec):
            self._unwanted.remove(spare)
            kind.spares.append(spare)

    async def drop(self, layers: Sequence[str]) -> None:
        """Remove the spares that have these layers' directories, which are to be unmounted."""
        for spec in [each for each in self._kinds if each.layers == tuple(layers)]:
            self._forget(spec)
        await self._remove_unwanted()

    async def clear(self) -> None:
        """Remove all that has been made ahead. More is made only if `may_make` allows."""
        async with self._working:
            for spec in [*self._kinds]:
                self._forget(spec)
            self._unwanted += (each.container for each in self._blanks)
            self._blanks.clear()
        await self._remove_unwanted()
        self._runtime.namespaces.trim(0)

    async def _remove_unwanted(self) -> None:
        async with self._working:
            while self._unwanted:
                try:
                    await self._unwanted.pop().destroy()
                except OSError as error:  # The next daemon tries again.
                    log.error("cannot remove a container", extra={"cause": str(error)})
