"""Replaces a file's content atomically."""

import contextlib
import os
import secrets
from pathlib import Path


def replace_file(
    path: Path,
    content: str | bytes,
    *,
    durable: bool = True,
    is_shared: bool = False,
    mode: int = 0o666,
) -> None:
    """Write a draft beside `path` and rename it, so that readers see the old content or the new.

    With `durable`, that holds after a crash of the host too, at the cost of an fsync. With
    `is_shared`, other processes may replace the file at the same time, so the draft gets a name of
    its own. If this raises OSError, the old content stays and the draft is removed.
    """
    draft = path.with_suffix(f".draft-{secrets.token_hex(8)}" if is_shared else ".draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.rename(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
