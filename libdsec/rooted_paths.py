"""Resolves paths and patterns within a tree, as a program would whose root that tree is.

A resolved path starts with a slash, and the root is the empty string.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable

from libdsec.errors import InvalidArgument

_MAX_LINKS = 40
_MAX_STEPS = 1_000_000
_PATTERN_PART = re.compile(r"\\(.)|\[\^", re.DOTALL)


def resolve(path: str, read_link: Callable[[str], str | None]) -> str:
    """Return a path with its symbolic links followed.

    `read_link` returns a link's target, or None for anything else. Names that do not exist are kept
    as they are.
    """
    done = ""
    left = path.split("/")[::-1]
    links = 0
    while left:
        if (name := left.pop()) == "..":
            done = done.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif links == _MAX_LINKS or (target := read_link(f"{done}/{name}")) is None:
            done = f"{done}/{name}"
        else:
            links += 1
            if target.startswith("/"):
                done = ""
            left += target.split("/")[::-1]
    return done


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def matches_name(pattern: str, name: str) -> bool:
    """Say whether one name matches a pattern in the syntax that Dockerfiles use."""

    def translate(part: re.Match[str]) -> str:
        if part[1] is None:
            return "[!"
        return f"[{part[1]}]" if has_wildcard(part[1]) else part[1]

    return fnmatch.fnmatchcase(name, _PATTERN_PART.sub(translate, pattern))


def expand(pattern: str, names_in: Callable[[str], Iterable[str]]) -> list[str]:
    """Return the paths that a pattern may stand for, in order. Their links are not resolved.

    `names_in` lists a directory, and gives nothing for anything else. A name with no wildcard is
    taken as it is, whether or not it exists.
    """
    paths = [""]
    steps = 0
    for part in resolve(pattern, lambda path: None).split("/")[1:]:
        following: list[str] = []
        for path in paths:
            names = sorted(names_in(path)) if has_wildcard(part) else [part]
            steps += len(names) + path.count("/")
            if steps > _MAX_STEPS:  # Links can make a small tree match without end.
                raise InvalidArgument(f"a pattern can search {_MAX_STEPS} names")
            if has_wildcard(part):
                names = [name for name in names if matches_name(part, name)]
            following += (f"{path}/{name}" for name in names)
        paths = following
    return paths


def escape(path: str) -> str:
    """Return the pattern that matches just this path."""
    return re.sub(r"[*?\[]", r"[\g<0>]", path)
