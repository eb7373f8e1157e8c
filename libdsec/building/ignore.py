"""The patterns of `.dockerignore` and of `--exclude`."""

import posixpath
from collections.abc import Iterable

from libdsec.rooted_paths import matches_name


def _positions_after(parts: list[str], path: list[str]) -> set[int]:
    """Return how many parts of a pattern a path can use up. All, if a parent of it matches too."""

    def with_empty_matches(positions: set[int]) -> set[int]:
        for at, part in enumerate(parts[:-1]):
            if part == "**" and at in positions:
                positions.add(at + 1)
        return positions

    positions = with_empty_matches({0})
    for name in path:
        following = set()
        for at in positions:
            if at == len(parts):
                following.add(at)
            elif parts[at] == "**":
                following |= {at, at + 1}
            elif matches_name(parts[at], name):
                following.add(at + 1)
        positions = with_empty_matches(following)
    return positions


class Ignore:
    """Decides which paths are left out. The last pattern that matches a path or its parent wins."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._patterns: list[tuple[bool, list[str]]] = []
        for line in lines:
            is_exception = line.strip().startswith("!")
            pattern = line.strip().removeprefix("!").strip()
            if not pattern or line.startswith("#"):
                continue
            parts = posixpath.normpath(pattern).lstrip("/").split("/")
            if parts[0].startswith("**") and parts[0] != "**":  # `**.log` is `**/*.log`
                parts[:1] = ["**", parts[0][1:]]
            self._patterns.append((is_exception, parts))

    def leaves_out(self, path: str) -> bool:
        """Say whether a path is left out. The root, which is the empty string, never is."""
        names = [*filter(None, path.split("/"))]
        for is_exception, parts in reversed(self._patterns):
            if len(parts) in _positions_after(parts, names):
                return not is_exception
        return False

    def may_keep_below(self, path: str) -> bool:
        """Say whether an exception could match something in a directory that is left out."""
        names = [*filter(None, path.split("/"))]
        exceptions = (parts for is_exception, parts in self._patterns if is_exception)
        return any(_positions_after(parts, names) for parts in exceptions)
