"""Tells whether some text gives away what a reference solution writes."""

import difflib
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from dsec.tools.audit.reference import Work

_MAX_FILES = 20
_PROBES_FOR_EACH_FILE = 3
_PROBE_BYTES = range(12, 1000)
"""A shorter line is in too many files by chance."""
_LEAST_SHARE_OF_LINES = 0.9
_LEAST_SIMILARITY = 0.8
_LEAST_SIMILARITY_OF_A_NAMESAKE = 0.5


def _stem(path: str) -> str:
    return posixpath.basename(path).lstrip(".").partition(".")[0]


def _lines(content: bytes) -> list[bytes]:
    return [stripped for line in content.splitlines() if (stripped := line.strip())]


def _probes(work: Work) -> list[bytes]:
    fitting = [each for each in work.added_lines if len(each) in _PROBE_BYTES]
    return sorted(fitting, key=len)[-_PROBES_FOR_EACH_FILE:]


def _is_given_away(work: Work, name: str, content: bytes) -> bool:
    """Tell whether the content is a patch that does the work, or a version of the finished file.

    It is not enough that it has the added lines, since the input of a task often does.
    """
    lines = _lines(content)
    added = set(work.added_lines)
    least = _LEAST_SHARE_OF_LINES * len(added)
    if len(added & {line[1:].strip() for line in lines if line.startswith(b"+")}) >= least:
        return True
    if len(added.intersection(lines)) < least:
        return False
    similarity = difflib.SequenceMatcher(None, lines, _lines(work.content)).ratio()
    is_namesake = _stem(name) == _stem(work.path)
    return similarity >= (_LEAST_SIMILARITY_OF_A_NAMESAKE if is_namesake else _LEAST_SIMILARITY)


@dataclass(frozen=True)
class Copies:
    """The texts that hold some of an answer."""

    names: list[str]
    is_most: bool
    """Whether they have at least half of its lines."""


@dataclass(frozen=True)
class Answer:
    """The text that a reference solution writes, and the solution itself."""

    files: list[Work]
    solution: Work

    @classmethod
    def of(cls, work: list[Work], solution: str) -> "Answer":
        files = sorted(filter(_probes, work), key=lambda each: -len(each.added_lines))
        script = solution.encode(errors="replace")
        code = [each for each in dict.fromkeys(_lines(script)) if not each.startswith(b"#")]
        return cls(files[:_MAX_FILES], Work("", script, code))

    def probes(self) -> bytes:
        """Return lines to search for. Any text that gives the answer away has one of them."""
        return b"".join(x + b"\n" for work in (*self.files, self.solution) for x in _probes(work))

    def given_away_by(self, candidates: Mapping[str, bytes]) -> Copies | None:
        """Return the candidates that hold some of the answer, if there are any."""
        if _probes(self.solution):
            for name, content in candidates.items():
                if _is_given_away(self.solution, name, content):
                    return Copies([name], is_most=True)
        found = []
        lines_found = 0
        for work in self.files:
            names = [name for name, x in candidates.items() if _is_given_away(work, name, x)]
            if names:
                found.append(names[0])
                lines_found += len(work.added_lines)
        is_most = 2 * lines_found >= sum(len(work.added_lines) for work in self.files)
        return Copies([*dict.fromkeys(found)], is_most) if found else None
