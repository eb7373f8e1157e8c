"""The record of when the network failed each sandbox. The gateway and the daemon both write it.

It outlives both of them, and has two files. `outages` is mapped into memory, and holds each slot's
first and last times, so the daemon learns with no I/O that nothing has happened. `outage-details`
is a sparse file with each slot's latest outage of every kind. A gateway of release 0.1.0 writes
only the first file, and so does any gateway when the disk is full.
"""

import contextlib
import itertools
import mmap
import os
import struct
import time
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from dsec.isolation.network.addresses import SLOTS

NetworkPart = Literal["gateway", "upstream", "resolver"]

_KINDS: list[tuple[NetworkPart, bool]] = [*itertools.product(get_args(NetworkPart), (False, True))]
_DETAIL = struct.Struct("dd240s")  # the start, the end and the cause
_SLOT_BYTES = len(_KINDS) * _DETAIL.size
_MERGED_WITHIN_S = 1


class Entry(NamedTuple):
    """One outage, with its times on the monotonic clock."""

    part: NetworkPart
    cause: str
    start: float
    end: float
    is_delay: bool = False
    """The part was slow, but the sandbox waited, and got its answer."""


class OutageLog:
    """Reads and writes each slot's latest outages. A slot is the index of a sandbox's link."""

    def __init__(self, directory: Path) -> None:
        flags = os.O_RDWR | os.O_CREAT
        with open(os.open(directory / "outages", flags, 0o600), "r+b") as file:
            size = SLOTS.stop * 16  # two doubles for each slot
            os.posix_fallocate(file.fileno(), 0, size)
            self._times = memoryview(mmap.mmap(file.fileno(), size)).cast("d")
        self._details = os.open(directory / "outage-details", flags, 0o600)

    def note(
        self, slot: int, part: NetworkPart, cause: str, start: float, *, is_delay: bool = False
    ) -> None:
        """Record an outage that has lasted from `start` until now."""
        for earlier in self._read(slot):
            is_same_kind = (earlier.part, earlier.is_delay) == (part, is_delay)
            if is_same_kind and start <= earlier.end + _MERGED_WITHIN_S:
                start = min(start, earlier.start)
        # A reader skips what ended before its last read. So the end is taken a second time, once
        # the entry can be seen.
        for _ in range(2):
            self._write(slot, Entry(part, cause, start, time.monotonic(), is_delay))

    def _write(self, slot: int, entry: Entry) -> None:
        offset = slot * _SLOT_BYTES + _KINDS.index((entry.part, entry.is_delay)) * _DETAIL.size
        try:
            os.pwrite(
                self._details, _DETAIL.pack(entry.start, entry.end, entry.cause.encode()), offset
            )
        except OSError:
            if entry.is_delay:  # without its details, it would be taken for a failure
                return
        self._times[2 * slot] = min(self._times[2 * slot] or entry.start, entry.start)
        self._times[2 * slot + 1] = entry.end

    def _read(self, slot: int) -> list[Entry]:
        data = os.pread(self._details, _SLOT_BYTES, slot * _SLOT_BYTES).ljust(_SLOT_BYTES, b"\0")
        details = zip(_KINDS, _DETAIL.iter_unpack(data), strict=True)
        return [
            Entry(part, cause.rstrip(b"\0").decode(errors="ignore"), start, end, is_delay)
            for (part, is_delay), (start, end, cause) in details
            if end
        ]

    def since(self, slot: int, moment: float) -> list[Entry]:
        """Return the slot's outages that ended at or after that moment."""
        last = self._times[2 * slot + 1]
        if not last or last < moment:
            return []
        entries = [each for each in self._read(slot) if each.end >= moment]
        if all(each.end < last for each in entries):
            start = max(self._times[2 * slot], moment)
            entries.append(Entry("gateway", "the gateway or an upstream failed", start, last))
        return entries

    def clear(self, slot: int) -> None:
        """Forget the outages of the slot's previous sandbox."""
        if self._times[2 * slot + 1]:
            self._times[2 * slot] = self._times[2 * slot + 1] = 0
            with contextlib.suppress(OSError):
                os.pwrite(self._details, bytes(_SLOT_BYTES), slot * _SLOT_BYTES)
