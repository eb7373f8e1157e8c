"""Converts between a chunk and the form in which a pack holds it."""

import contextlib
import hashlib

import zstandard

from dsec.lazyfs.store.index import MAX_CHUNK_BYTES


def pack(data: bytes, compressor: zstandard.ZstdCompressor) -> bytes:
    """Return a chunk's stored form, which is empty if it is all zeros."""
    return b"" if data == bytes(len(data)) else compressor.compress(data)


def unpack(stored: bytes | memoryview, size: int, chunk_hash: bytes) -> bytes | None:
    """Return a chunk, or None if what was stored does not give its size and its hash."""
    with contextlib.suppress(zstandard.ZstdError):
        if zstandard.frame_content_size(stored) == size <= MAX_CHUNK_BYTES:
            data = zstandard.ZstdDecompressor().decompress(stored)
            if hashlib.sha256(data).digest() == chunk_hash:
                return data
    return None
