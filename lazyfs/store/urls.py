"""The URLs that name a store."""

import os
from pathlib import Path

from dsec.lazyfs.store import directory, s3
from dsec.lazyfs.store.objects import Objects
from libdsec.errors import InvalidArgument


def directory_of(url: str) -> Path | None:
    """Return the path of a store that is in the file system, or None for any other."""
    scheme, _, rest = url.partition("://")
    return Path(rest) if scheme in ("file", "3fs") else None


def canonical_url(name: str, given: str) -> str:
    url = given if "://" in given else f"file://{given}"
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme == "s3":
        s3.parse_url(name, rest)
    elif scheme not in ("file", "3fs"):
        raise InvalidArgument(f"{name} must start with file://, 3fs:// or s3://, not {scheme}://")
    elif not os.path.isabs(rest):
        raise InvalidArgument(f"{name} must be an absolute path, not {given!r}")
    return f"{scheme}://{rest}"


def open_objects(url: str) -> Objects:
    """Return the storage that a URL names, without contacting it yet."""
    scheme, _, rest = url.partition("://")
    if scheme == "s3":
        return s3.Bucket(rest)
    return (directory.ThreeFs if scheme == "3fs" else directory.Directory)(Path(rest))
