"""What a shard knows of the node's disk. It asks the supervisor only while that is short."""

from collections.abc import Callable, Mapping
from typing import Literal

import trio

from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.disk import blame, writers
from dsec.dsecd.disk.gauge import BYTES, ENTRIES, KINDS, DiskGauge
from dsec.dsecd.disk.history import Episode
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.errors import NoCapacity

_INTERVAL_S = 0.1


class DiskView:
    """Admits creates by the disk's free space, and follows the history that `DiskWatch` keeps."""

    def __init__(self, gauge: DiskGauge, watch: DiskWatch, board: Board) -> None:
        self.gauge = gauge
        self._watch = watch
        self._is_watched_here = board.role.is_supervisor
        self._changes = board[Figure.DISK_CHANGES]
        self._known_changes = 0.0
        self._episodes: list[Episode] = []

    @property
    def kept_free(self) -> float:
        """The bytes that the node leaves free when it writes files of its own, such as logs."""
        return 2 * self.gauge.reserve[BYTES]

    def spare_bytes(self) -> float:
        """Return the bytes that the node's own files may still take, by the last look."""
        return self.gauge.free[BYTES] - self.kept_free

    async def admit(self, limit: int) -> list[float]:
        """Raise NoCapacity unless a sandbox with that disk limit, in bytes, may be created.

        With twice the reserve free, no sandbox can fill the disk alone without holding enough to
        be found. Return what is available, which belongs in the sandbox's `Setup`.
        """
        gauge = self.gauge
        needed = self.kept_free + limit
        if gauge.level < 2:
            await self._watch.wait_for_space()
            gauge.look()
        if gauge.free[BYTES] < needed or gauge.level < 2:
            raise NoCapacity(
                f"the node's disk has {gauge.free[BYTES] / 2**20:.0f} MiB and "
                f"{gauge.free[ENTRIES]} entries free, and a new sandbox needs "
                f"{needed / 2**20:.0f} MiB and {2 * gauge.reserve[ENTRIES]:.0f} (twice "
                "disk_reserve_mb, and its disk_limit_mb)"
            )
        return [gauge.available(kind) for kind in KINDS]

    async def catch_up(self) -> None:
        """Look at the disk now. If it is short, return only once the cause has been sought."""
        if self.gauge.look() < 1 or self._changes.of_node != self._known_changes:
            self._known_changes, episodes = await self._watch.catch_up(self._known_changes)
            if episodes is not None:
                self._episodes = episodes

    def episodes_since(self, moment: float) -> list[Episode]:
        """Return the episodes that ended at that moment or later, as of the last `catch_up`."""
        return [each for each in self._episodes if each.end >= moment]

    async def cause_of_shortage(self, sandbox: Sandbox) -> Literal["itself", "others"] | None:
        """Return who keeps the disk under twice its reserve, from one container's point of view.

        Return None if the disk is not that short.
        """
        gauge = self.gauge
        if gauge.level >= 2:
            return None
        kind = gauge.scarcer_kind
        held, may_hide_files = await writers.measure_frozen(sandbox, gauge, kind)
        if gauge.level >= 2:
            return None
        most_free = gauge.most_free(sandbox.info.created_at, sandbox.setup.free_at_start, kind)
        footprint = blame.Footprint(held, most_free, has_limit=False, growth=None)
        has_used_it_up = blame.has_used_it_up(footprint, gauge.available(kind), gauge.reserve[kind])
        return "itself" if has_used_it_up or may_hide_files else "others"

    async def run(self, sandboxes: Mapping[str, Sandbox], on_tick: Callable[[], None]) -> None:
        """Keep the gauge fresh for ever, and call `on_tick` regularly.

        First the disk is judged, and then the sandboxes that aether held while no daemon ran are
        released.
        """
        await self.catch_up()
        for sandbox in sandboxes.values():
            sandbox.aether.end_disk_hold()
        while True:
            if not self._is_watched_here:
                self.gauge.look()
                self.gauge.remember()
            on_tick()
            await trio.sleep(_INTERVAL_S)
