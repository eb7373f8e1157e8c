"""The node's disk as a source of outages."""

import time

from dsec.dsecd.disk_watch import DiskWatch
from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.sandbox import Sandbox


class DiskSource:
    """Says when others kept the node's disk full."""

    def __init__(self, disk: DiskWatch) -> None:
        self._disk = disk

    async def outages(self, sandbox: Sandbox, since: float) -> list[Outage]:
        """Raises the sandbox's ending error if it filled the disk itself."""
        if await self._disk.was_full(sandbox, time.monotonic() - since):
            return [Outage("disk", "the node ran out of disk space", since, time.monotonic())]
        return []
