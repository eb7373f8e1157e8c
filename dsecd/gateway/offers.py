"""Shared memory in which shards leave new sandboxes' settings, until the gateway needs them.

A node has one gateway, however many shards it has. A request for each create and each stop would
make that process the limit on the node's rate. So the gateway reads a sandbox's settings at its
first packet, and never hears of one that sends none.
"""

import contextlib
import errno
import mmap
import os
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import msgpack

from dsec.isolation.network.addresses import SLOTS

_CELL_BYTES = mmap.PAGESIZE
"""Each slot has one page, which takes memory only while it holds an offer."""
_SIZE = SLOTS.stop * _CELL_BYTES
_HEADER = struct.Struct("II")
"""The size and the CRC-32 of the settings that follow, so that half-written ones are not taken."""


def create() -> int:
    """Create the shared memory, and return its descriptor."""
    fd = os.memfd_create("offers", os.MFD_CLOEXEC)
    os.ftruncate(fd, _SIZE)
    return fd


class Offers:
    """The settings that wait for the gateway, by slot. Shards `put` them, and the gateway reads.

    It takes over the descriptor, which is one of the memory that `create` has made.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._pages = mmap.mmap(fd, _SIZE)

    def close(self) -> None:
        self._pages.close()
        os.close(self._fd)

    def put(self, slot: int, settings: Mapping[str, object]) -> bool:
        """Offer a slot's settings. Return False if they are too large, or memory is short."""
        data = msgpack.packb(settings)
        cell = _HEADER.pack(len(data), zlib.crc32(data)) + data
        if len(cell) <= _CELL_BYTES:
            with contextlib.suppress(OSError):
                return os.pwrite(self._fd, cell, slot * _CELL_BYTES) == len(cell)
        return False

    def get(self, slot: int) -> dict[str, Any] | None:
        """Return the settings that are offered for a slot, if any are."""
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
        found: list[int] = []
        offset = 0
        while True:
            try:
                offset = os.lseek(self._fd, offset, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:  # There is no more data.
                    return found
                raise
            # Where the host gives huge pages, empty cells count as data too.
            if self.get(offset // _CELL_BYTES):
                found.append(offset // _CELL_BYTES)
            offset += _CELL_BYTES
