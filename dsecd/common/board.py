"""The figures that a node's processes share in memory, so that a create has to ask no other."""

import contextlib
import enum
import fcntl
import mmap
import os
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple, NoReturn, Self

import trio

from dsec.dsecd.common.role import Role

_SLOT_TABLE_BYTES = 1 << 16


class Figure(enum.IntEnum):
    """The figures on the board. Each starts at 0, and times are on the monotonic clock.

    Each process has its own value of a figure, except of those that are said to be the node's.
    """

    SANDBOXES = 0
    SANDBOXES_WANTED_SINCE = enum.auto()
    FUNCTION_CALLS = enum.auto()
    FUNCTION_CALLS_WANTED_SINCE = enum.auto()
    """`SharedSlots` keeps these four."""
    IS_DRAINING = enum.auto()
    """The node's."""
    PROMISED_BYTES = enum.auto()
    PROMISED_UNTIL = enum.auto()
    """The memory that is set aside for new sandboxes, and when the last of it is free again."""

    LARGEST_LIMIT = enum.auto()
    LARGEST_NEED = enum.auto()
    WANTED_BYTES = enum.auto()
    CANNOT_RECLAIM = enum.auto()
    KERNEL_LIMIT = enum.auto()
    KERNEL_THROTTLE = enum.auto()
    PEAK_SANDBOXES = enum.auto()
    UNCHARGED_BYTES = enum.auto()
    """`NodeMemory` keeps these eight. The last four are the node's."""
    LOAN = enum.auto()
    LOAN_BID = enum.auto()
    LARGEST_HELD_GROWTH = enum.auto()
    HAS_BUSY_TENANT = enum.auto()
    """`Lender` keeps these four."""
    KSM_SANDBOXES = enum.auto()
    CONNECTIONS = enum.auto()

    DISK_CHANGES = enum.auto()
    """The node's count of the changes to its disk's history."""
    CACHE_BYTES = enum.auto()
    """The size of the node's layer cache."""
    LOG_BYTES = enum.auto()

    NEXT_NETWORK_SLOT = enum.auto()
    """The node's."""
    GATEWAY_STARTED_AT = enum.auto()
    """When the gateway that a shard last used was started."""
    STALLS_ACCOUNTED_UNTIL = enum.auto()
    """How far a shard has recorded the gateway's stalls, or 0 if it does not use the gateway."""


_ENDING_WITH_A_SHARD = (
    Figure.SANDBOXES_WANTED_SINCE,
    Figure.FUNCTION_CALLS,
    Figure.FUNCTION_CALLS_WANTED_SINCE,
    Figure.CONNECTIONS,
    Figure.PROMISED_BYTES,
    Figure.WANTED_BYTES,
    Figure.LOAN,
    Figure.LOAN_BID,
    Figure.LARGEST_HELD_GROWTH,
    Figure.HAS_BUSY_TENANT,
)
"""The other figures describe its sandboxes, and so stand until its successor has adopted those."""


class Column:
    """One figure, with a value for each shard and then one for the supervisor."""

    __slots__ = ("_row", "values")

    def __init__(self, values: "memoryview[float]", row: int) -> None:
        self.values = values
        self._row = row

    @property
    def own(self) -> float:
        return self.values[self._row]

    @own.setter
    def own(self, value: float) -> None:
        self.values[self._row] = value

    @property
    def of_node(self) -> float:
        """The value of a figure that the node has only one of."""
        return self.values[0]

    @of_node.setter
    def of_node(self, value: float) -> None:
        self.values[0] = value

    def total(self) -> float:
        return sum(self.values)

    def largest(self) -> float:
        return max(self.values)

    def others(self) -> list[float]:
        return [value for row, value in enumerate(self.values) if row != self._row]


class BoardFiles(NamedTuple):
    """The descriptors behind a board, which each shard inherits."""

    memory: int
    bells: tuple[int, ...]
    """An eventfd for each shard."""


class Board:
    """One process's view of the shared figures. A `with` block keeps the other processes out.

    A block must be short, and must not await. The kernel lifts the lock of a process that dies.
    """

    def __init__(self, role: Role, files: BoardFiles) -> None:
        self.role = role
        self.files = files
        self._rows = rows = role.shard_count + (not role.is_alone)
        self.row = role.shard_count if role.shard is None else role.shard
        memory = memoryview(mmap.mmap(files.memory, 0, offset=_SLOT_TABLE_BYTES)).cast("d")
        self._columns = [Column(memory[n * rows : (n + 1) * rows], self.row) for n in Figure]
        self.slot_table = mmap.mmap(files.memory, _SLOT_TABLE_BYTES)
        """A byte for each of the router's slots: 0 if it is free, or else its shard plus 1."""
        self._listeners: list[Callable[[], None]] = []

    @classmethod
    def create(cls, role: Role) -> Self:
        memory = os.memfd_create("board")
        os.ftruncate(memory, _SLOT_TABLE_BYTES + 8 * len(Figure) * (role.shard_count + 1))
        count = 0 if role.is_alone else role.shard_count
        bells = (os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(count))
        return cls(role, BoardFiles(memory, tuple(bells)))

    def __getitem__(self, figure: Figure) -> Column:
        return self._columns[figure]

    def __enter__(self) -> None:
        if self._rows > 1:
            fcntl.lockf(self.files.memory, fcntl.LOCK_EX)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._rows > 1:
            fcntl.lockf(self.files.memory, fcntl.LOCK_UN)

    def forget_shard(self, shard: int) -> None:
        """Clear what a shard that has died was waiting for, or had for itself."""
        for figure in _ENDING_WITH_A_SHARD:
            self[figure].values[shard] = 0
        self.wake_others()

    def wake(self, shard: int) -> None:
        """Have a shard call its listeners, since there is something for it on the board."""
        os.eventfd_write(self.files.bells[shard], 1)

    def wake_others(self) -> None:
        for shard in range(len(self.files.bells)):
            if shard != self.row:
                self.wake(shard)

    def listen(self, on_wake: Callable[[], None]) -> None:
        self._listeners.append(on_wake)

    async def run(self) -> NoReturn:
        """Call the listeners whenever this shard is woken."""
        bell = self.files.bells[self.row]
        while True:
            await trio.lowlevel.wait_readable(bell)
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(bell)
            for listener in self._listeners:
                listener()
