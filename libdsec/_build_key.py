"""Computes the digest of all that a build reads from this machine, to find its image again."""

import hashlib
import json
import os
import posixpath
import re
import stat
from collections.abc import Iterator
from pathlib import Path

_VERSION = 1
_WILDCARDS = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}


def ignore_file(context: Path, dockerfile: Path) -> Path | None:
    own = dockerfile.with_name(f"{dockerfile.name}.dockerignore")
    candidates = (own, context / ".containerignore", context / ".dockerignore")
    return next(filter(Path.is_file, candidates), None)


def _surely_ignored(text: str) -> list[re.Pattern[str]]:
    """Return the plain patterns that follow an ignore file's last exception.

    Leaving the others out is safe, since to count a file too many only costs a build.
    """
    found: list[re.Pattern[str]] = []
    for line in text.splitlines():
        pattern = posixpath.normpath(line.strip()).lstrip("/")
        if line.strip().startswith("!"):
            found.clear()
        elif re.fullmatch(r"(?:\*\*/)?(?:[\w./?-]|\*(?!\*))+", pattern):
            parts = re.split(r"(\*\*/|\*|\?)", pattern)
            found.append(re.compile("".join(_WILDCARDS.get(x) or re.escape(x) for x in parts)))
    return found


def _content(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_entries(context: Path, ignored: list[re.Pattern[str]]) -> Iterator[object]:
    directories = [""]
    while directories:
        directory = directories.pop()
        for name in sorted(os.listdir(context / directory)):
            inner = posixpath.join(directory, name)
            if any(each.fullmatch(inner) for each in ignored):
                continue
            path = context / inner
            mode = path.lstat().st_mode
            yield inner, mode
            if stat.S_ISDIR(mode):
                directories.append(inner)
            elif stat.S_ISLNK(mode):
                yield os.readlink(path)
            elif stat.S_ISREG(mode):
                yield _content(path)


def build_key(context: Path, dockerfile: Path, options: list[str]) -> str:
    """Return a digest of names, modes and contents. Times, owners and the location do not count."""
    ignores = ignore_file(context, dockerfile)
    text = ignores.read_text(errors="replace") if ignores else ""
    key = hashlib.sha256(json.dumps([_VERSION, _content(dockerfile), text, options]).encode())
    for each in tree_entries(context, _surely_ignored(text)):
        key.update(json.dumps(each).encode())
    return key.hexdigest()[:32]
