"""Finds the tasks in the files and directories that a user names."""

import codecs
import dataclasses
import json
import os
from pathlib import Path

from libdsec import InvalidArgument, Task

_MAX_FILE_BYTES = 1 << 30


def find_tasks(path: Path) -> list[Task | Path]:
    """Return the `Task`s in a file, or the directories of the Harbor tasks at or below a path."""
    if not path.is_dir():
        found: list[Task | Path] = [*_read_tasks(path)]
    else:
        found = []
        for directory, inner, files in os.walk(path):
            inner.sort()
            if "task.toml" in files:
                found.append(Path(directory))
                inner.clear()
    if not found:
        raise InvalidArgument(f"{path} has no tasks")
    return found


def read_text(path: Path) -> str:
    """Read a file that any editor may have saved."""
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"{path} has over {_MAX_FILE_BYTES >> 30} GiB")
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} is not UTF-8: {error}") from None


def _read_tasks(path: Path) -> list[Task]:
    """Read one task in JSON, a list of them, or one on each line."""
    text = read_text(path)
    try:
        whole = json.loads(text)
        rows = whole if isinstance(whole, list) else [whole]
    except (ValueError, RecursionError):
        rows = text.split("\n")
    tasks = []
    for number, row in enumerate(rows, 1):
        if isinstance(row, str) and not row.strip():
            continue
        try:
            task = Task.parse(row)
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}:{number}: {error}") from None
        tasks.append(dataclasses.replace(task, name=task.name or f"{path.name}:{number}"))
    return tasks
