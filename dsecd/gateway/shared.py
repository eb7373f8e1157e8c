"""The constants and formats that the daemon and the gateway both use.

A gateway keeps running across an upgrade of the daemon, so these must stay compatible.
"""

import contextlib
import json
import os
import urllib.parse
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd.core.tally import Row

VERSION = 4
FIRST_WITH_PIPELINE = 3
"""From this version on, `set` and `remove` can share one connection; see `common/messages.py`."""
FIRST_WITH_KIND = {"go": 2, "conda": 4, "cargo": 4, "maven": 4}
"""The version that added each kind of service that version 1 lacks."""
WITH_LOCK_HOSTS = ("pypi", "npm")
"""The kinds of service whose tools fetch from the URLs in their lock files."""
ROUTER_FD = 4
"""The gateway's descriptor of the router's network namespace."""
SERVICE_DOMAIN = ".dsec.internal"
LOCK_FILE = "lock"
"""A gateway holds a POSIX lock on it, so that a daemon can find one that does not answer."""


class Service(NamedTuple):
    """The definition of a named service. The daemon sends its fields in this order."""

    kind: str
    upstreams: list[str]
    token: str | None = None
    certificates: str | None = None
    proxy: str | None = None


def archive_name(path: str) -> str:
    """Return the name of the apt archive at a URL's path, which is its last directory."""
    return path.strip("/").rpartition("/")[2]


def is_ppa(host: str | None) -> bool:
    return (host or "").startswith("ppa.")


def upstream_of_archive(
    upstreams: list[str], host: str, path: str, *, may_be_mirrored: bool
) -> int | None:
    """Return the index of the upstream that serves an apt archive, or None.

    That is the same archive, or else the first mirror: one that has the same name. A PPA neither
    has a mirror nor is one. Nor has an archive that lies deeper in an upstream's own host.
    """
    urls = [*map(urllib.parse.urlsplit, upstreams)]
    path = path.strip("/")
    for number, url in enumerate(urls):
        if (url.hostname, url.path.strip("/")) == (host, path):
            return number
    is_a_neighbour = "/" in path and any(url.hostname == host for url in urls)
    if may_be_mirrored and path and not is_ppa(host) and not is_a_neighbour:
        for number, url in enumerate(urls):
            if archive_name(url.path) == archive_name(path) and not is_ppa(url.hostname):
                return number
    return None


def append_event(directory_fd: int, sandbox_id: str, row: Row) -> None:
    """Append a row to a sandbox's file of events. It is dropped if the disk is full."""
    with contextlib.suppress(OSError):  # the disk is full
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with open(os.open(sandbox_id, flags, 0o600, dir_fd=directory_fd), "w") as file:
            file.write(f"\n{json.dumps(row)}")


def read_events(file: Path) -> list[Row]:
    """Return the rows in a sandbox's file of events, less any that were half written."""
    rows = []
    with (
        contextlib.suppress(OSError),
        open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW), "rb") as lines,
    ):
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # it was half written
                rows.append(Row(*json.loads(line)))
    return rows
