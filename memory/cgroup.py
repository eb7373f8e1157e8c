"""Reads and controls a memory cgroup, in the same way on cgroup v1 and v2."""

import contextlib
import errno
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec.dsecd._native import lib

_SLICE_MS = 50
_LEAST_PROGRESS = 256 << 10
_LEAST_WORTH_PUSHING = 1 << 20  # a try takes milliseconds, however little there is
_LARGEST_CHARGE = 4 << 20  # a huge page, and the batch that the kernel charges ahead
SWAPPINESS = 60
"""This replaces a host's swappiness of 0, at which no heap would ever be pushed out."""

_lock = threading.Lock()
_pushes: Counter[Path] = Counter()


def _read(path: str | Path) -> str:
    """Return the text of a kernel's file, with a third of the work of `Path.read_text`."""
    fd = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while more := os.read(fd, 1 << 14):
            data += more
        return data.decode()
    finally:
        os.close(fd)


def read_numbers(path: str | Path) -> dict[str, int]:
    """Parse a file whose lines start with a name and a number."""
    rows = map(str.split, _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


class MemoryCgroup:
    """One cgroup of the memory controller. Its methods raise OSError once it has been removed."""

    def __init__(self, directory: Path, version: int) -> None:
        self.directory = directory
        self.is_v1 = version == 1
        self._limit_file = "memory.limit_in_bytes" if self.is_v1 else "memory.max"

    def _number(self, name: str) -> int:
        return int(_read(f"{self.directory}/memory.{name}"))

    def write(self, name: str, value: int | str) -> None:
        (self.directory / f"memory.{name}").write_text(str(value))

    def used(self) -> int:
        return self._number("usage_in_bytes" if self.is_v1 else "current")

    def swapped(self) -> int:
        with contextlib.suppress(FileNotFoundError):  # the kernel may not count swap
            if self.is_v1:
                return max(0, self._number("memsw.usage_in_bytes") - self.used())
            return self._number("swap.current")
        return 0

    def cached(self) -> int:
        """Return the bytes that hold cached files, which the kernel can drop."""
        numbers = read_numbers(self.directory / "memory.stat")
        prefix = "total_" if self.is_v1 else ""
        return numbers[f"{prefix}active_file"] + numbers[f"{prefix}inactive_file"]

    def footprint(self) -> int:
        """Return the bytes other than cached files, which it cannot give up without swap."""
        return max(0, self.used() - self.cached())

    def limit(self) -> int:
        """Return its own limit. With none, this is more than any host's memory."""
        text = _read(f"{self.directory}/{self._limit_file}")
        return sys.maxsize if text == "max\n" else int(text)

    def swap_left(self) -> int:
        """Return how much more its own limits let it swap out."""
        with contextlib.suppress(FileNotFoundError):  # the kernel may not count swap
            if self.is_v1:
                most = self._number("memsw.limit_in_bytes") - self.limit()
                return max(0, most - self.swapped())
            if (text := (self.directory / "memory.swap.max").read_text()) != "max\n":
                return max(0, int(text) - self.swapped())
        return sys.maxsize

    def set_limit(self, size: int) -> None:
        (self.directory / self._limit_file).write_text(str(size))

    def ancestors_limited_below(self, size: int) -> list["MemoryCgroup"]:
        directories = [
            each for each in self.directory.parents if (each / self._limit_file).exists()
        ]
        ancestors = (MemoryCgroup(directory, 1 if self.is_v1 else 2) for directory in directories)
        return [each for each in ancestors if each.limit() < size]

    def kills(self) -> dict[str, int]:
        """Count its processes that were killed for memory, at any limit.

        V1 does not add up a cgroup's children, and forgets those that are removed, so the counts
        are by the name of the child. Its own are under the empty name, and zeros are left out.
        """
        if not self.is_v1:
            counts = {"": read_numbers(self.directory / "memory.events")["oom_kill"]}
        else:
            counts = {}
            for name in ("", *(each.name for each in os.scandir(self.directory) if each.is_dir())):
                with contextlib.suppress(OSError):  # it has just been removed
                    control = read_numbers(self.directory / name / "memory.oom_control")
                    counts[name] = control["oom_kill"]
        return {name: count for name, count in counts.items() if count}

    def times_out_of_memory(self) -> int:
        """On v2, count the times that it has been at its own limit with nothing left to reclaim."""
        return read_numbers(self.directory / "memory.events.local")["oom"]

    def times_at_limit(self) -> int:
        """On v2, count the times that it has had to reclaim to stay under its own limit."""
        return read_numbers(self.directory / "memory.events.local")["max"]

    def has_peaked_at_limit(self) -> bool:
        """On v1, say whether its use has reached its own limit since `reset_peak`."""
        try:
            peak = self._number("memsw.max_usage_in_bytes")
        except FileNotFoundError:  # the kernel does not count swap
            peak = self._number("max_usage_in_bytes")
        return peak >= self.limit() - _LARGEST_CHARGE

    def reset_peak(self) -> None:
        """On v1, forget the peak of memory and swap. That of memory alone stays, for `stats`."""
        if (self.directory / "memory.memsw.max_usage_in_bytes").exists():
            self.write("memsw.max_usage_in_bytes", 0)

    def bar_swap(self) -> None:
        """Keep it from using swap, other than during `push_out`.

        Cgroup v2 has no limit on memory and swap together, so swap would lift its memory limit.
        """
        self._set_swap_limit("0")

    def _set_swap_limit(self, value: str) -> None:
        if not self.is_v1:
            with contextlib.suppress(OSError):  # the kernel may not count swap
                self.write("swap.max", value)

    @contextlib.contextmanager
    def _swap_allowed(self) -> Iterator[None]:
        with _lock:
            _pushes[self.directory] += 1
            self._set_swap_limit("max")
        try:
            yield
        finally:
            with _lock:
                _pushes[self.directory] -= 1
                if not _pushes[self.directory]:
                    del _pushes[self.directory]
                    self.bar_swap()

    def push_out(self, most: float, should_continue: Callable[[], bool]) -> int:
        """Free about `most` bytes, the coldest first, and return how many were. This blocks."""
        before = used = self.used()
        if used < _LEAST_WORTH_PUSHING:
            return 0
        file = bytes(self.directory / ("memory.force_empty" if self.is_v1 else "memory.reclaim"))
        never_swaps = Path("/proc/sys/vm/swappiness").read_text() == "0\n"
        option = b" swappiness=%d" % SWAPPINESS if never_swaps else b""
        with self._swap_allowed():
            fruitless = 0
            while before - used < most and fruitless < 5 and should_continue():
                request = b"%d" % min(used, most - before + used) + option
                # On a busy host, a short slice can end before the kernel has begun the work.
                status = lib.brief_write(file, request, _SLICE_MS << fruitless)
                used, earlier = self.used(), used
                if status == -errno.EINVAL and option:  # before Linux 6.11
                    option = b""
                elif status != -errno.EINTR:
                    break
                fruitless = 0 if earlier - used > _LEAST_PROGRESS else fruitless + 1
        return max(0, before - used)
