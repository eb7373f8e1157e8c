"""Records a first run's reads, and fetches them ahead of a later run."""

import os
from bisect import bisect_right
from collections.abc import Awaitable, Callable

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.building import erofs_reader
from dsec.lazyfs.serving.layer import Layer
from dsec.lazyfs.serving.open_layers import OpenLayers
from dsec.lazyfs.store.prefetch import FileRead, Recording

FilePart = tuple[bytes, int, int]
"""A part of a file, given as its path, an offset and a size."""

_MAX_BYTES = 2 << 30
_FILES_AT_ONCE = 256


def _file_reads(metadata: bytes, reads: list[tuple[int, int]]) -> list[FileRead]:
    """Translate reads of a layer, each an offset and a size, into reads of its files."""
    paths = erofs_reader.files_of(erofs_reader.read_tree(metadata))
    files = sorted((file.source, file.size, path) for file, path in paths.items())
    starts = [file[0] for file in files]
    found: list[FileRead] = []
    for at, size in dict.fromkeys(reads):
        first, last = (bisect_right(starts, each) for each in (at, at + size - 1))
        for start, length, path in files[max(0, first - 1) : last]:
            begin = max(at, start)
            end = min(at + size, start + length)
            if begin < end:
                found.append(FileRead(os.fsdecode(path), begin - start, end - begin, begin))
    return found


async def record(layer: Layer) -> Recording:
    """Return the chunks and the parts of files that have been read from a layer so far."""
    ranked = sorted((rank, number) for number, rank in enumerate(layer.file.ranks) if rank)
    chunks = [number for _, number in ranked]
    reads = layer.file.first_reads()
    metadata = b"".join(await layer.read(0, layer.metadata_bytes))
    return Recording(chunks, await run_blocking(_file_reads, metadata, reads))


async def fetch(
    layers: OpenLayers,
    lists: dict[str, Recording],
    on_files: Callable[[str, list[FilePart]], Awaitable[None]],
) -> None:
    """Fetch what the recordings list, and pass each part of a file to `on_files` once cached."""
    budget = min(_MAX_BYTES, layers.shared.space.directory.limits.most_bytes // 2)

    async def fetch_layer(digest: str) -> None:
        nonlocal budget
        async with layers.use(digest) as layer:
            sizes = layer.file.index.sizes
            wanted = []
            for number in lists[digest].chunks:
                if 0 <= number < len(sizes) and (budget := budget - sizes[number]) >= 0:
                    wanted.append(number)
            waiting: dict[int, list[FileRead]] = {}

            async def announce(reads: list[FileRead]) -> None:
                ready = []
                for read in reads:
                    missing = (n for n in layer.chunks_at(read.at, read.size) if not layer.has(n))
                    if (number := next(missing, None)) is None:
                        ready.append((os.fsencode(read.path), read.offset, read.size))
                    else:
                        waiting.setdefault(number, []).append(read)
                for start in range(0, len(ready), _FILES_AT_ONCE):
                    await on_files(digest, ready[start : start + _FILES_AT_ONCE])

            async def on_group(group: list[int]) -> None:
                await announce([read for number in group for read in waiting.pop(number, ())])

            layer.expect(wanted)
            await announce(lists[digest].files)
            await layer.prefetch(wanted, on_group)
            await on_group([*waiting])  # those that a read has fetched meanwhile

    await for_each(lists, fetch_layer, 8)
