"""Brings a sandbox's memory back from swap in bulk, which is far quicker than fault by fault."""

import contextlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator

from dsec.dsecd._native import lib

_STEP_BYTES = 1 << 30  # a call takes less than 2 GiB
_MAX_STEPS = 4096
_RANGE = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) ")


def _swapped_ranges(pid: int) -> Iterator[range]:
    steps = range(0)
    with open(f"/proc/{pid}/smaps", "rb") as lines:
        for line in lines:
            if line.startswith(b"Swap:"):
                if int(line.split()[1]):
                    yield steps
            elif found := _RANGE.match(line):
                steps = range(int(found[1], 16), int(found[2], 16), _STEP_BYTES)


def prefetch(pids: Iterable[int]) -> None:
    """Start reading those processes' pages from swap. This blocks until all reads are queued."""
    for pid in pids:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            pidfd = os.pidfd_open(pid)
            stack.callback(os.close, pidfd)
            for steps in _swapped_ranges(pid):
                for start in steps[:_MAX_STEPS]:
                    size = min(_STEP_BYTES, steps.stop - start)
                    lib.advise_process(pidfd, start, size, mmap.MADV_WILLNEED)
