"""Keeps short-lived helper processes from inheriting the daemon's protection from OOM kills."""

from collections.abc import Sequence
from pathlib import Path


def without_oom_protection(command: Sequence[str]) -> list[str]:
    """Return the command, made to run with an `oom_score_adj` of 0 in place of a negative one.

    A helper's size depends on a user's image or files. With the daemon's score, the kernel would
    kill the host's own programs in its place when memory runs out. `choom` is part of util-linux,
    and executes the command in its own process.
    """
    is_protected = int(Path("/proc/self/oom_score_adj").read_text()) < 0
    return ["choom", "-n", "0", "--", *command] if is_protected else [*command]
