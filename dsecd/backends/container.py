"""The backend for containers. `isolation/container.py` starts them."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from typing import Any, ClassVar

import trio

from dsec.dsecd.backends.base import Copy, Facilities, Launch, Request, Settings
from dsec.dsecd.backends.changes import snapshot_subject
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance, Overlay, PrepareHost, Spec, Survivor
from dsec.isolation.ready_made import ReadyMade
from dsec.lazyfs.stacks import Stack
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import Unavailable, Unsupported


class _ContainerLaunch:
    """A container needs nothing prepared, so one of these serves for all."""

    extra_disk_mb = 0
    is_emulated = False

    def __init__(self, ready_made: ReadyMade) -> None:
        self._ready_made = ready_made

    async def start(self, spec: Spec, prepare_host: PrepareHost, deadline: float) -> Instance:
        return await self._ready_made.create(spec, prepare_host)


class ContainerBackend:
    """Runs sandboxes on the host's kernel, in namespaces. `Backend` describes its methods."""

    pulls_images: ClassVar[bool] = True
    can_be_saved: ClassVar[bool] = False

    def __init__(self, facilities: Facilities) -> None:
        self._host = facilities.host
        self._launch = _ContainerLaunch(facilities.ready_made)

    def is_available(self) -> bool:
        return True

    @staticmethod
    def check_arguments(args: Mapping[str, Any]) -> Settings:
        return None

    def memory_limit_within(self, stored: Settings, host_mb: int) -> int:
        return host_mb

    async def extra_layers(
        self, request: Request, deadline: float, report: Report
    ) -> tuple[Settings, list[Image]]:
        return None, []

    async def prepare(
        self,
        request: Request,
        images: Sequence[Image],
        stack: Stack,
        held: ExitStack,
        deadline: float,
        report: Report,
    ) -> Launch:
        return self._launch

    async def adopt(self, survivor: Survivor) -> Survivor | None:
        return survivor

    def changes(self, sandbox: Sandbox, below: Stack) -> AbstractAsyncContextManager[Overlay]:
        processes = sandbox.instance.host_processes
        assert processes
        return processes.frozen_changes()

    def check_has_layers(self) -> None:
        """A container's root always is a stack of layers."""

    @contextlib.asynccontextmanager
    async def copy_for_forks(
        self, parent: Sandbox, name: str, deadline: float, report: Report, *, with_processes: bool
    ) -> AsyncIterator[Copy]:
        """Turn the container's changes into local layers, which its forks share."""
        if with_processes:
            raise Unsupported("a container's processes cannot be copied; fork it without them")
        snapshots = self._host.images.snapshots
        async with AsyncExitStack() as held:
            subject = await held.enter_async_context(
                snapshot_subject(self._host, self, parent, report)
            )
            layers = None
            with trio.move_on_at(deadline):
                layers = await snapshots.copy_for_forks(subject, held)
            if layers is None:
                raise Unavailable("the timeout passed while the changes were being copied")
            yield Copy(local_layers=layers)
