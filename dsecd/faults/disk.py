"""The node's disk as a source of outages."""

from dsec.dsecd.disk.history import FULL_CAUSE, Episode
from dsec.dsecd.disk.view import DiskView
from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.sandboxes.sandbox import Sandbox

_ENDINGS = ("disk_full", "node_disk_full")
_HELD_CAUSE = "the node ran out of disk space while its daemon was away"


def _is_harmful_to(sandbox: Sandbox, episode: Episode) -> bool:
    """Say whether a shortage of disk space touched the sandbox, and was not its own doing.

    A grader runs its agent's work, so what either of them does counts for both.
    """
    if episode.only is not None and sandbox.info.id not in episode.only:
        return False
    return episode.responsible.isdisjoint({sandbox.info.id, sandbox.info.graded})


class DiskSource:
    """Says when others' use of the node's disk may have cost a sandbox a write, or its time."""

    def __init__(self, disk: DiskView) -> None:
        self._disk = disk

    async def outages(self, sandbox: Sandbox, since: float) -> list[Outage]:
        """Return the outages that ended at or after `since`. On a sound disk this is one statvfs.

        Raise the sandbox's ending error if it has filled the disk itself.
        """
        if sandbox.info.reason not in _ENDINGS:  # an inquiry may wait for that one to be removed
            await self._disk.catch_up()
        if sandbox.info.reason in _ENDINGS:
            sandbox.aether.check()
        found = []
        for episode in self._disk.episodes_since(since):
            if _is_harmful_to(sandbox, episode):
                found.append(Outage("disk", episode.cause, episode.start, episode.end))
        noted_at = max(sandbox.aether.disk_held_at, sandbox.aether.space_refused_at)
        if noted_at >= since and sandbox.instance.is_aether_trusted:
            found += await self._noted_by_aether(sandbox, since, noted_at)
        return found

    async def _noted_by_aether(
        self, sandbox: Sandbox, since: float, noted_at: float
    ) -> list[Outage]:
        """Return an outage if aether has met a shortage of space that others caused.

        aether reports that it happened, and not when, so the outage reaches back to `since`.
        """
        aether = sandbox.aether
        aether.end_disk_hold()
        was_held = aether.disk_held_at >= since
        outage = Outage("disk", _HELD_CAUSE if was_held else FULL_CAUSE, since, noted_at)
        if sandbox.has_disk_limit:
            return [outage]  # its whole limit was free when it was created
        cause = await self._disk.cause_of_shortage(sandbox)
        # If space was refused and is there now, this sandbox may have been the one that had it.
        return [outage] if cause == "others" or (was_held and cause is None) else []
