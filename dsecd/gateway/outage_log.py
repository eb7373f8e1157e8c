"""The record of when the network failed each sandbox. The gateway and the daemon both write it.

It outlives both of them, and has two files. `outages` is mapped into memory, and holds each slot's
first and last times, so the daemon learns with no I/O that nothing has happened. `outage-spans`
is a sparse file with the causes and the times. A gateway of release 0.1.0 writes only the first
file, and so does any gateway when the disk is full.

For each slot and kind of outage, the details are the latest outage and one span that covers all
the earlier failures. A sandbox may go through any number of outages between two calls, and the
first may be the only one that found a process to harm. The span covers the gaps between them too,
so after several outages it errs towards the platform's fault.

Each writer has details of its own, because a lock could be held by a gateway that has stalled.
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
Writer = Literal["gateway", "daemon"]

_KINDS: list[tuple[Writer, NetworkPart, bool]] = [
    *itertools.product(get_args(Writer), get_args(NetworkPart), (False, True))
]
_SPAN = struct.Struct("dd240s")  # the start, the end and the cause
_KIND_BYTES = 2 * _SPAN.size  # the earlier outages, and the latest
_SLOT_BYTES = len(_KINDS) * _KIND_BYTES
_MERGED_WITHIN_S = 1


class Entry(NamedTuple):
    """One outage, with its times on the monotonic clock."""

    part: NetworkPart
    cause: str
    start: float
    end: float
    is_delay: bool = False
    """The part was slow, but the sandbox waited, and got its answer."""


class _Span(NamedTuple):
    """An outage as it is stored. One that has never been written is all zeros."""

    start: float
    end: float
    cause: bytes


class OutageLog:
    """Reads and writes each slot's latest outages. A slot is the index of a sandbox's link."""

    def __init__(self, directory: Path, writer: Writer) -> None:
        self._writer = writer
        flags = os.O_RDWR | os.O_CREAT
        with open(os.open(directory / "outages", flags, 0o600), "r+b") as file:
            size = SLOTS.stop * 16  # two doubles for each slot
            os.posix_fallocate(file.fileno(), 0, size)
            self._times = memoryview(mmap.mmap(file.fileno(), size)).cast("d")
        self._details = os.open(directory / "outage-spans", flags, 0o600)

    def note(
        self, slot: int, part: NetworkPart, cause: str, start: float, *, is_delay: bool = False
    ) -> None:
        """Record an outage that has lasted from `start` until now."""
        offset = slot * _SLOT_BYTES + _KINDS.index((self._writer, part, is_delay)) * _KIND_BYTES
        earlier, latest = self._read_spans(offset, _KIND_BYTES)
        if latest.end and start <= latest.end + _MERGED_WITHIN_S:
            start = min(start, latest.start)
        elif latest.end and not is_delay:  # A span would make delays seem longer than they were.
            first = min(earlier.start, latest.start) if earlier.end else latest.start
            earlier = latest._replace(start=first)
        # A reader skips what ended before its last read. So the end is taken a second time, once
        # the entry can be seen.
        for _ in range(2):
            end = time.monotonic()
            details = _SPAN.pack(*earlier) + _SPAN.pack(start, end, cause.encode())
            try:
                os.pwrite(self._details, details, offset)
            except OSError:
                if is_delay:  # without its details, it would be taken for a failure
                    return
            self._times[2 * slot] = min(self._times[2 * slot] or start, start)
            self._times[2 * slot + 1] = end

    def _read_spans(self, offset: int, size: int) -> list[_Span]:
        data = os.pread(self._details, size, offset).ljust(size, b"\0")
        return [_Span(*fields) for fields in _SPAN.iter_unpack(data)]

    def _read(self, slot: int) -> list[Entry]:
        entries = []
        for index, span in enumerate(self._read_spans(slot * _SLOT_BYTES, _SLOT_BYTES)):
            if span.end:
                _, part, is_delay = _KINDS[index // 2]
                cause = span.cause.rstrip(b"\0").decode(errors="ignore")
                entries.append(Entry(part, cause, span.start, span.end, is_delay))
        return entries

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
