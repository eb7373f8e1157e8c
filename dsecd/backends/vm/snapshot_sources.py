"""Keeps the directories that VMs start from: templates, and copies for forks and saved VMs.

A VM holds its memory file open and has its own copy of the disks. So a directory can be removed
while VMs that started from it are running.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Hashable
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.common.single_flight import Report, SingleFlight
from dsec.isolation.vm import copies
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.runtime import BOOT_TIMEOUT_S, BootFiles, VmRuntime
from dsec.isolation.vm.snapshot_source import SnapshotSource
from libdsec.errors import Unavailable

_MAX_TEMPLATES = 16
_NEW_PREFIX = "new-"
"""This starts the name of a template, or of a copy that is not yet complete."""


class SnapshotSources:
    """Makes a node's snapshot sources, and keeps the templates that were used most recently."""

    def __init__(self, runtime: VmRuntime, nursery: trio.Nursery) -> None:
        self._runtime = runtime
        self._nursery = nursery
        self._directory = runtime.directory / "seeds"
        self._templates: dict[Hashable, SnapshotSource] = {}
        self._booting = SingleFlight[Hashable, SnapshotSource](nursery)
        # A fork that an earlier daemon began may be asked for again, and goes on from its copy.
        for leftover in self._directory.glob("*"):
            is_complete_copy = not leftover.name.startswith(_NEW_PREFIX)
            nursery.start_soon(self._remove, leftover, BOOT_TIMEOUT_S if is_complete_copy else 0)

    async def _remove(self, directory: Path, after_s: float = 0) -> None:
        await trio.sleep(after_s)
        with contextlib.suppress(OSError):
            await run_cleanup(remove_tree, directory)

    @contextlib.asynccontextmanager
    async def _new_directory(self) -> AsyncIterator[Path]:
        """Make a directory, which is removed again if the block fails."""
        directory = self._directory / f"{_NEW_PREFIX}{secrets.token_hex(8)}"
        try:
            directory.mkdir(0o700, parents=True)
            yield directory
        except BaseException as error:
            self._nursery.start_soon(self._remove, directory)
            if isinstance(error, OSError):
                raise Unavailable(f"cannot keep a VM's copy: {error}") from None
            raise

    async def template(
        self, key: Hashable, boot_files: BootFiles, report: Report
    ) -> SnapshotSource:
        """Return the template for a key. If there is none, boot one, once for all who ask."""

        async def boot(report: Report) -> SnapshotSource:
            async with self._new_directory() as directory:
                made = await self._runtime.make_template(boot_files, directory)
                self._templates[key] = made
            if len(self._templates) > _MAX_TEMPLATES:
                oldest = self._templates.pop(next(iter(self._templates)))
                # A VM may still be starting from it.
                self._nursery.start_soon(self._remove, oldest.directory, BOOT_TIMEOUT_S)
            return made

        found = self._templates.pop(key, None) or await self._booting.join(key, boot, report)
        self._templates[key] = found
        return found

    @contextlib.asynccontextmanager
    async def copy_of(
        self, machine: Machine, name: str, *, with_memory: bool
    ) -> AsyncIterator[SnapshotSource]:
        """Copy a VM for as long as the block lasts. An earlier copy of that name is used again."""
        directory = self._directory / name
        try:
            if not directory.exists():
                async with self._new_directory() as draft:
                    await copies.copy_to(machine.guest, draft, with_memory=with_memory)
                    draft.rename(directory)
            yield SnapshotSource(directory, machine.hardware, has_processes=with_memory)
        finally:
            self._nursery.start_soon(self._remove, directory)
