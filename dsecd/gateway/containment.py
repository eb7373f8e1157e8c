"""A bug met on one sandbox's traffic must not end the gateway, and every other's connections."""

import contextlib
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def contained() -> Iterator[None]:
    try:
        yield
    except Exception:
        traceback.print_exc()
