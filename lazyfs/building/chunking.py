"""Cuts a layer into chunks. Cuts follow the files, so equal files give equal chunks anywhere."""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import zstandard

from dsec.lazyfs.building.erofs import BLOCK, Inode, Layout, whole_blocks
from dsec.lazyfs.store import chunks
from dsec.lazyfs.store.index import MAX_CHUNK_BYTES, Index

_SMALL_FILE_BYTES = 64 << 10
_BLOCKS_IN_A_RUN = 32  # on average


def _file_chunks(files: Iterable[Inode], spool: int) -> Iterator[bytes]:
    """Yield the files' content as chunks.

    Small files share a chunk, which ends when it is full, or at a point that their content
    determines.
    """
    run = b""
    for file in files:
        is_small = file.size < _SMALL_FILE_BYTES
        if run and (not is_small or len(run) + file.size > MAX_CHUNK_BYTES):
            yield run
            run = b""
        for start in range(0, file.size, MAX_CHUNK_BYTES):
            size = min(MAX_CHUNK_BYTES, file.size - start)
            data = os.pread(spool, size, file.source + start)
            if len(data) != size:
                raise OSError("the scratch file has shrunk")
            data = data.ljust(whole_blocks(size), b"\0")
            run += data
            if not is_small or zlib.crc32(data) % _BLOCKS_IN_A_RUN < len(data) // BLOCK:
                yield run
                run = b""
    if run:
        yield run


def write_chunks(
    layout: Layout, spool: int, output: BinaryIO, on_step: Callable[[], None]
) -> Index:
    """Write a tree's compressed chunks to `output`, and return their index.

    The index treats `output` as its only pack. `spool` is the file that holds the files' content.
    """
    compressor = zstandard.ZstdCompressor()

    def put(index: Index, data: bytes) -> None:
        stored = chunks.pack(data, compressor)
        index.append(hashlib.sha256(data).digest(), len(data), 0, output.tell(), len(stored))
        output.write(stored)
        on_step()

    content = Index()
    whole = Index()
    for data in _file_chunks(layout.files, spool):
        put(content, data)
    metadata = layout.metadata(content.digest.encode())
    for start in range(0, len(metadata), MAX_CHUNK_BYTES):
        put(whole, bytes(metadata[start : start + MAX_CHUNK_BYTES]))
    whole.metadata_chunks = len(whole)
    for number in range(len(content)):
        whole.append(content.hash(number), content.sizes[number], *content.place(number))
    return whole
