"""Decides which chunks are fetched together, and which are fetched before they are needed."""

from collections.abc import Iterable, Sequence

from dsec.lazyfs.store.index import Index

_LARGEST_READ = 2 << 20
_LARGEST_GAP = 32 << 10
_NEIGHBOUR_BYTES = 192 << 10
"""Reading this many more stored bytes takes less time than another request would."""
_LONGEST_LEAD = 64
NEAR = 12
"""Chunks are near each other if their numbers differ by no more than this."""
FARTHEST_AHEAD = _LONGEST_LEAD + 8
_MIN_NEARBY_READS = 4


def reads(index: Index, numbers: Iterable[int], least_read_bytes: int = 0) -> list[list[int]]:
    """Group chunks so that each group is one read of one pack.

    The groups are ordered by where their chunks first appear in `numbers`.
    """
    rank = {number: position for position, number in enumerate(numbers)}
    largest = max(_LARGEST_READ, 8 * least_read_bytes)
    gap = max(_LARGEST_GAP, least_read_bytes)
    groups: list[list[int]] = []
    current = -1
    start = 0
    end = 0
    for number in sorted(rank, key=index.place):
        pack, offset, length = index.place(number)
        if pack != current or offset > end + gap or offset + length - start > largest:
            groups.append([])
            current = pack
            start = offset
        groups[-1].append(number)
        end = offset + length
    return sorted(groups, key=lambda group: min(map(rank.__getitem__, group)))


def neighbours(index: Index, number: int, least_read_bytes: int) -> list[int]:
    """Return the chunks that can be fetched at little cost in the same read as `number`."""
    pack, start, length = index.place(number)
    low = start - _NEIGHBOUR_BYTES // 4
    high = start + length + _NEIGHBOUR_BYTES
    if least_read_bytes:  # all that the aligned read will bring anyway
        low = start - start % least_read_bytes
        high = start + length + -(start + length) % least_read_bytes
    found = []
    for step in (1, -1):
        for other in range(number + step, number + step * 2 * NEAR, step):
            if not 0 <= other < len(index):
                break
            its_pack, offset, size = index.place(other)
            if size and not (its_pack == pack and low <= offset <= high - size):
                break
            found.append(other)
    return found


def ahead(index: Index, number: int, ranks: Sequence[int]) -> range:
    """Return the chunks that are likely to be read after `number`.

    These continue a sequential run, or fill in a region where several chunks have been read.
    `ranks` has a 0 for each chunk that has not been read.
    """
    run = 0
    while run < min(_LONGEST_LEAD, number) and ranks[number - run - 1]:
        run += 1
    if run >= NEAR:  # in steps, so that these reads are large
        return range(number, min(len(index), (number + run) // 8 * 8 + 8))
    near = range(max(0, number - NEAR), min(len(index), number + NEAR))
    return near if sum(ranks[other] > 0 for other in near) >= _MIN_NEARBY_READS else range(0)
