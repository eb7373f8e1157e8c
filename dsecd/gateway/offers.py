"""Shared memory in which shards leave new sandboxes' settings, until the gateway needs them.

A node has one gateway, however many shards it has. A request for each create and each stop would
make that process the limit on the node's rate. So the gateway reads a sandbox's settings at its
first packet, and a shard can take back those that the gateway has never read.

After the offers comes one mark for each slot, which says that the gateway may have a sandbox there.
The gateway marks a slot before it reads the offer, and a shard withdraws an offer before it looks
at the mark. So a shard never takes an offer for unread that the gateway goes on to use.
"""

import contextlib
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import msgpack

from dsec.isolation.network.addresses import SLOTS

_CELL_BYTES = mmap.PAGESIZE
"""Each slot has one page, which takes memory only while it holds an offer."""
_MARKS_AT = SLOTS.stop * _CELL_BYTES
_HEADER = struct.Struct("II")
"""The size and the CRC-32 of the settings that follow, so that half-written ones are not taken."""


def create() -> int:
    """Create the shared memory, and return its descriptor."""
    fd = os.memfd_create("offers", os.MFD_CLOEXEC)
    os.pwrite(fd, bytes(SLOTS.stop), _MARKS_AT)
    return fd


class Offers:
    """The settings that wait for the gateway, by slot. Shards `put`, and the gateway `take`s.

    It takes over the descriptor, which is one of the memory that `create` has made.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        weakref.finalize(self, os.close, fd)
        self._pages = mmap.mmap(fd, _MARKS_AT)

    def put(self, slot: int, settings: Mapping[str, object]) -> bool:
        """Offer the settings of a slot's new sandbox, and return whether that could be done.

        It cannot if the slot has settings already, if these are too large, or if memory is short.
        """
        if self._is_marked(slot) or self._read(slot):
            return False
        data = msgpack.packb(settings)
        cell = _HEADER.pack(len(data), zlib.crc32(data)) + data
        if len(cell) <= _CELL_BYTES:
            with contextlib.suppress(OSError):
                return os.pwrite(self._fd, cell, slot * _CELL_BYTES) == len(cell)
        return False

    def take(self, slot: int) -> dict[str, Any] | None:
        """Return the settings that are offered for a slot, if any are, for the gateway to use."""
        if self._read(slot) is None:
            return None
        self.mark(slot)
        return self._read(slot)

    def take_back(self, slot: int) -> bool:
        """Withdraw any offer, and return whether the gateway surely knows nothing of the slot."""
        self.withdraw(slot)
        return not self._is_marked(slot)

    def mark(self, slot: int, *, is_known: bool = True) -> None:
        """Note that the gateway has a sandbox in the slot or is about to, or that it has none."""
        os.pwrite(self._fd, bytes([is_known]), _MARKS_AT + slot)

    def _is_marked(self, slot: int) -> bool:
        return os.pread(self._fd, 1, _MARKS_AT + slot) != b"\0"

    def _read(self, slot: int) -> dict[str, Any] | None:
        if slot not in SLOTS:
            return None
        cell = os.pread(self._fd, _CELL_BYTES, slot * _CELL_BYTES)
        size, checksum = _HEADER.unpack_from(cell)
        data = cell[_HEADER.size : _HEADER.size + size]
        if not size or zlib.crc32(data) != checksum:
            return None
        settings: dict[str, Any] = msgpack.unpackb(data)
        return settings

    def withdraw(self, slot: int) -> None:
        self._pages.madvise(mmap.MADV_REMOVE, slot * _CELL_BYTES, _CELL_BYTES)

    def slots(self) -> list[int]:
        """Return the slots that have an offer."""
        found = []
        offset = 0
        while (offset := os.lseek(self._fd, offset, os.SEEK_DATA)) < _MARKS_AT:
            # Where the host gives huge pages, empty cells count as data too.
            if self._read(offset // _CELL_BYTES):
                found.append(offset // _CELL_BYTES)
            offset += _CELL_BYTES
        return found
