"""What a sandbox has changed since its image, and the same as a patch."""

import difflib
import stat
from dataclasses import dataclass
from typing import Any, Literal

_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\"}


@dataclass(frozen=True)
class Change:
    """One path that differs from the image."""

    path: str
    """Bytes that are not UTF-8 come as surrogate escapes."""
    kind: Literal["added", "changed", "deleted"]
    is_dir: bool = False
    patch: str | None = None
    """The change in the format of `git diff`, if that was asked for. A directory's is empty."""


def _quoted(path: bytes) -> str:
    """Return a path as git writes it, so that no name can end its line."""
    text = "".join(_ESCAPES.get(x) or (chr(x) if 32 <= x < 127 else f"\\{x:03o}") for x in path)
    return text if len(text) == len(path) else f'"{text}"'


def _git_mode(mode: int) -> str:
    if stat.S_ISLNK(mode):
        return "120000"
    return "100755" if mode & stat.S_IXUSR else "100644"


def _lines(content: bytes) -> list[str]:
    """Split at newlines alone, and mark a last line that has none."""
    *whole, rest = content.decode(errors="surrogateescape").split("\n")
    lines = [f"{line}\n" for line in whole]
    return [*lines, f"{rest}\n\\ No newline at end of file\n"] if rest else lines


def _patch(path: bytes, modes: tuple[int, int], old: bytes | None, new: bytes | None) -> str:
    """Describe a file's change. A mode of 0 means no file, and no content that it is unknown."""
    old_mode, new_mode = modes
    if old_mode and new_mode and stat.S_IFMT(old_mode) != stat.S_IFMT(new_mode):
        return _patch(path, (old_mode, 0), old, b"") + _patch(path, (0, new_mode), b"", new)
    old_name, new_name = _quoted(b"a" + path), _quoted(b"b" + path)
    head = f"diff --git {old_name} {new_name}\n"
    text = ""
    if not old_mode:
        text, old_name = f"new file mode {_git_mode(new_mode)}\n", "/dev/null"
    elif not new_mode:
        text, new_name = f"deleted file mode {_git_mode(old_mode)}\n", "/dev/null"
    elif _git_mode(old_mode) != _git_mode(new_mode):
        text = f"old mode {_git_mode(old_mode)}\nnew mode {_git_mode(new_mode)}\n"
    if old is None or new is None:
        text += f"Binary files {old_name} and {new_name} differ\n"
    else:
        text += "".join(difflib.unified_diff(_lines(old), _lines(new), old_name, new_name))
    return head + text if text else ""


def change_from_wire(row: dict[str, Any], *, with_patch: bool) -> Change:
    old_mode, new_mode = row["old_mode"], row["new_mode"]
    kind: Literal["added", "changed", "deleted"] = "changed"
    if not old_mode:
        kind = "added"
    elif not new_mode:
        kind = "deleted"
    patch = None
    if with_patch:
        old, new = (x if stat.S_ISREG(x) or stat.S_ISLNK(x) else 0 for x in (old_mode, new_mode))
        patch = _patch(row["path"], (old, new), row["old"], row["new"]) if old or new else ""
    path = row["path"].decode(errors="surrogateescape")
    return Change(path, kind, stat.S_ISDIR(new_mode or old_mode), patch)
