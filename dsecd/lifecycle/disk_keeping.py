"""Takes the changes of a container that has ended, as its run argument `keep_disk` asks."""

import contextlib
import logging

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.job_pool import ignore_progress
from dsec.dsecd.host.host import Host
from dsec.dsecd.outcomes import rules
from dsec.dsecd.outcomes.kept_disks import KeptDisks
from dsec.dsecd.outcomes.outcomes import Outcomes
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Overlay
from dsec.lazyfs.snapshots.taking import SourceSandbox
from libdsec.errors import DSecError, Unavailable
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec.node")


def is_wanted(info: SandboxInfo, outcomes: Outcomes) -> bool:
    """Say whether the disk of a sandbox that has just ended is to be kept."""
    if info.keep_disk != "failed":
        return info.keep_disk == "always"
    summary = outcomes.get(info.id)
    return info.fault == "agent" or bool(summary and rules.has_failed(summary))


class DiskKeeping:
    """One container's disk, between the container's end and the removal of its files.

    Its root can be opened only while its first process lives, and copied exactly only once no
    process does. So `open` comes before the kill, and `copy` after the stop has been answered.
    """

    def __init__(self, host: Host, disks: KeptDisks, sandbox: Sandbox) -> None:
        self._host = host
        self._disks = disks
        self._sandbox = sandbox
        self._held = contextlib.ExitStack()
        self._overlay: Overlay | None = None

    def _note_failure(self, error: Exception) -> None:
        log.warning("disk not kept", extra={"sandbox": self._sandbox.info.id, "cause": str(error)})

    async def open(self) -> None:
        sandbox = self._sandbox
        processes = sandbox.instance.host_processes
        assert processes
        self._held.enter_context(self._host.images.layers.local.held(sandbox.setup.local_layers))
        try:
            self._overlay = await run_blocking(processes.open_overlay, self._held)
        except (DSecError, OSError) as error:
            self._note_failure(error)

    async def copy(self) -> None:
        try:
            if self._overlay:
                await self._copy(self._overlay)
        except Exception as error:  # Whatever goes wrong, the sandbox has to be removed.
            self._note_failure(error)
        finally:
            self._held.close()

    async def _copy(self, overlay: Overlay) -> None:
        sandbox, images = self._sandbox, self._host.images
        largest = self._disks.largest
        size, _ = await run_blocking(sandbox.instance.disk_usage, (largest, float("inf")))
        if size >= largest:
            raise Unavailable("its changes are larger than kept_disks_mb allows")
        found = sandbox.setup.found_images()
        stack = await images.layers.stacks.acquire(found, ignore_progress)
        self._held.callback(images.layers.stacks.release, stack, has_run=False)
        source = SourceSandbox(
            id=sandbox.info.id,
            project=sandbox.info.project,
            images=found,
            stack=stack,
            local=sandbox.setup.local_layers,
            freeze=lambda: contextlib.nullcontext(overlay),
            kept_free=self._host.disk.kept_free,
            variables=sandbox.setup.environment,
            has_ended=lambda: True,
        )
        async with contextlib.AsyncExitStack() as held:
            self._disks.add(sandbox, await images.snapshots.copy_for_forks(source, held))
