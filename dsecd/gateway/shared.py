"""What the daemon and the gateway both use. These formats last across upgrades, as it does."""

import contextlib
import json
import mmap
import os
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd.tally import Row
from dsec.isolation.network.addresses import SLOTS

VERSION = 1
LISTENER_FD, ROUTER_FD = 3, 4
SERVICE_DOMAIN = ".dsec.internal"


class Service(NamedTuple):
    kind: str
    upstreams: list[str]
    token: str | None = None
    certificates: str | None = None
    proxy: str | None = None


def upstream_of_archive(upstreams: list[str], host: str, path: str) -> int | None:
    """The same apt archive, or else a mirror: one whose last folder has the same name."""
    urls = [*map(urllib.parse.urlsplit, upstreams)]
    for number, url in enumerate(urls):
        if (url.hostname, url.path.strip("/")) == (host, path.strip("/")):
            return number
    names = [url.path.strip("/").rpartition("/")[2] for url in urls]
    name = path.strip("/").rpartition("/")[2]
    return names.index(name) if name and name in names else None


class Outages:
    """For each slot, when the node first and last failed it, on the monotonic clock."""

    def __init__(self, folder: Path) -> None:
        with open(os.open(folder / "outages", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, size := SLOTS.stop * 16)
            self._times = memoryview(mmap.mmap(file.fileno(), size)).cast("d")

    def note(self, slot: int, start: float, end: float) -> None:
        self._times[2 * slot] = min(self._times[2 * slot] or start, start)
        self._times[2 * slot + 1] = end

    def clear(self, slot: int) -> None:
        self._times[2 * slot] = self._times[2 * slot + 1] = 0

    def overlap(self, slot: int, start: float, end: float) -> bool:
        return self._times[2 * slot] <= end and self._times[2 * slot + 1] >= start


def append_event(folder_fd: int, sandbox_id: str, row: Row) -> None:
    with contextlib.suppress(OSError):  # the disk is full
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(sandbox_id, flags, 0o600, dir_fd=folder_fd), "w") as file:
            file.write(f"\n{json.dumps(row)}")


def read_events(file: Path) -> list[Row]:
    rows = []
    with (
        contextlib.suppress(OSError),
        open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW), "rb") as lines,
    ):
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # it was half written
                rows.append(Row(*json.loads(line)))
    return rows
