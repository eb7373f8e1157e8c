"""Runs a task's reference solution, and notes what the other checks need to know of it."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dsec.tools.audit.subjects import Attempt, Grade, Subject, Trial

_MAX_FILES = 200
_MAX_FILE_BYTES = 256 << 10
_NOT_THE_WORK = re.compile(
    r"^/(solution|logs|var/(lib|cache|log)|run|usr/(bin|sbin|lib|libexec|share|include))/"
    r"|/(\.git|\.cache|__pycache__|node_modules|site-packages|dist-packages|\.?venv)/"
    r"|^/etc/(passwd|group|g?shadow|sub[ug]id)-?$"
    r"|/(description|hooks/[^/]*\.sample|info/exclude|\.bashrc|\.bash_logout|\.profile)$"
)
"""Solutions install tools, leave traces and copy templates, which are no part of their answer."""


@dataclass(frozen=True)
class Work:
    """A text file that the reference solution has written."""

    path: str
    content: bytes
    added_lines: list[bytes]


@dataclass(frozen=True)
class Reference:
    """What the reference solution does, and what the grading leaves when that has passed."""

    grade: Grade
    work: list[Work]
    roots: list[str]
    """The workdir, and the paths from which the agent's work is taken."""
    mentioned: list[str]
    """The paths that the grading names."""
    image: str


def _is_work(path: str, inside: Sequence[str]) -> bool:
    """Tell work from traces. A directory that the task names for the work may lie anywhere."""
    named = max((each for each in inside if path.startswith(each)), key=len, default="/")
    return not _NOT_THE_WORK.search(path, len(named) - 1)


async def _changed_files(attempt: Attempt, inside: Sequence[str]) -> set[str]:
    changes = await attempt.sandbox.diff()
    files = (each.path for each in changes if each.kind != "deleted" and not each.is_dir)
    return {each for each in files if _is_work(each, inside)}


async def _read_texts(attempt: Attempt, paths: Sequence[str]) -> dict[str, bytes]:
    texts = {}
    for path in paths[:_MAX_FILES]:
        try:
            content = await attempt.sandbox.read_file(path, user=0, max_bytes=_MAX_FILE_BYTES)
        except OSError:  # It is too large, or no file.
            continue
        if b"\0" not in content:
            texts[path] = content
    return texts


async def study(subject: Subject) -> tuple[Trial, Reference]:
    """Run the reference solution once, and grade it."""
    async with subject.attempt() as attempt:
        [workdir] = (await attempt.lines("pwd"))[-1:] or ["/"]
        roots = [posixpath.normpath(posixpath.join(workdir, x)) for x in (".", *subject.paths)]
        solving = await attempt.solve()
        # What lies nearest to the agent's work comes first, in case there is too much.
        inside = tuple(posixpath.join(each, "") for each in roots)
        changed = await _changed_files(attempt, inside)
        solved = await _read_texts(
            attempt, sorted(changed, key=lambda x: (not x.startswith(inside), x))
        )
        mentioned = subject.mentioned_paths()
        present = await attempt.existing(mentioned)
        grade = await attempt.grade([each for each in mentioned if each not in present])
    async with subject.attempt() as attempt:
        unsolved = await _read_texts(attempt, [*solved])
        image = (await attempt.sandbox.info()).container_image

    work = []
    for path, content in solved.items():
        if content != unsolved.get(path):
            before = {line.strip() for line in unsolved.get(path, b"").splitlines()}
            lines = dict.fromkeys(line.strip() for line in content.splitlines())
            work.append(Work(path, content, [x for x in lines if x and x not in before]))
    absolute = [posixpath.normpath(posixpath.join(workdir, each)) for each in mentioned]
    return Trial(solving, grade), Reference(grade, work, [*dict.fromkeys(roots)], absolute, image)
