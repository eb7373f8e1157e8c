"""Keeps a bug that one sandbox's traffic meets from ending the gateway for all the others."""

import contextlib
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Print any exception that the block raises, and go on."""
    try:
        yield
    except Exception:
        traceback.print_exc()
