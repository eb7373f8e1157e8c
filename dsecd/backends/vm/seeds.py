"""The folders that VMs start from. A VM holds its memory file open, so they can go at any time."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Hashable
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.isolation.vm.backend import BOOT_TIMEOUT_S, BootFiles, VmRuntime
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.seed import Seed
from libdsec.errors import Unavailable

_MOST_TEMPLATES = 16


class Seeds:
    def __init__(self, backend: VmRuntime, nursery: trio.Nursery) -> None:
        self._backend, self._nursery = backend, nursery
        self._folder = backend.folder / "seeds"
        self._templates: dict[Hashable, Seed] = {}
        self._booting = SingleFlight[Hashable, Seed](nursery)
        # A fork that an earlier daemon began may be asked for again, and goes on from its copy.
        for left in self._folder.glob("*"):
            nursery.start_soon(self._remove, left, 0 if "-" in left.name else BOOT_TIMEOUT_S)

    async def _remove(self, folder: Path, after_s: float = 0) -> None:
        await trio.sleep(after_s)
        with contextlib.suppress(OSError, RuntimeError):
            await trio.to_thread.run_sync(remove_tree, folder)

    @contextlib.asynccontextmanager
    async def _new_folder(self) -> AsyncIterator[Path]:
        try:
            (folder := self._folder / f"new-{secrets.token_hex(8)}").mkdir(0o700, parents=True)
            yield folder
        except BaseException as error:
            self._nursery.start_soon(self._remove, folder)
            if isinstance(error, OSError):
                raise Unavailable(f"cannot keep a VM's copy: {error}") from None
            raise

    async def template(self, key: Hashable, parts: BootFiles, report: Report) -> Seed:
        async def boot(report: Report) -> Seed:
            async with self._new_folder() as folder:
                self._templates[key] = made = await self._backend.make_template(parts, folder)
            if len(self._templates) > _MOST_TEMPLATES:
                oldest = self._templates.pop(next(iter(self._templates)))
                self._nursery.start_soon(self._remove, oldest.folder, BOOT_TIMEOUT_S)
            return made

        found = self._templates.pop(key, None) or await self._booting.join(key, boot, report)
        self._templates[key] = found
        return found

    @contextlib.asynccontextmanager
    async def copy_of(
        self, machine: Machine, name: str, *, with_memory: bool
    ) -> AsyncIterator[Seed]:
        folder = self._folder / name
        try:
            if not folder.exists():
                async with self._new_folder() as draft:
                    await machine.copy_to(draft, with_memory=with_memory)
                    draft.rename(folder)
            yield Seed(folder, machine.hardware, with_memory)
        finally:
            self._nursery.start_soon(self._remove, folder)
