"""Runs a model's programs for a reward, which may wait for the platform but is never made up."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from libdsec.errors import DSecError
from libdsec.sync import DSecClient

log = logging.getLogger("libdsec.adapters")

T = TypeVar("T")

_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 5.0
_SPARE_OUTPUT_BYTES = 1 << 20
_MAX_OUTPUT_BYTES = 256 << 20


def code_in(completion: str) -> str | None:
    """Return the last block that is marked as Python, or else the first block of any kind."""
    if "```python" in completion:
        return completion.split("```python")[-1].partition("```")[0]
    if "```" not in completion:
        return None
    block = completion.split("```")[1]
    language, newline, rest = block.partition("\n")
    return rest if newline and language.strip().isalpha() else block


def encode(text: str) -> bytes:
    """Encode text as UTF-8. A lone surrogate passes, since it is the program's problem."""
    return text.encode(errors="surrogatepass")


def output_limit(expected: str) -> int:
    """Return a limit at which a right answer is never cut short, and an endless flood is."""
    return min(2 * len(encode(expected)) + _SPARE_OUTPUT_BYTES, _MAX_OUTPUT_BYTES)


def until_answered(address: str | None, call: Callable[[DSecClient], T], max_wait_s: float) -> T:
    """Make a call, and try again after each retryable error until `max_wait_s` after the first."""
    deadline = None
    delay_s = _FIRST_DELAY_S
    while True:
        try:
            # Each try has a client of its own, so threads and forked workers share nothing.
            # This loop does the waiting for a node that is away.
            with DSecClient(address, reconnect_timeout=0) as client:
                return call(client)
        except DSecError as error:
            if not error.retryable:
                raise
            if deadline is None:
                deadline = time.monotonic() + max_wait_s
                log.warning("DSec cannot run a sample now, and it will be tried again: %s", error)
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise
        time.sleep(min(delay_s * random.SystemRandom().uniform(0.5, 1), left_s))
        delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
