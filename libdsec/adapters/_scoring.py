"""Runs a model's programs for a reward, which may wait for the platform but is never made up."""

import time
from collections.abc import Callable
from typing import TypeVar

from libdsec.adapters._faults import Retries
from libdsec.errors import DSecError
from libdsec.sync import DSecClient

T = TypeVar("T")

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
    retries = Retries(max_wait_s)
    while True:
        try:
            # Each try has a client of its own, so threads and forked workers share nothing.
            # This loop does the waiting for a node that is away.
            with DSecClient(address, reconnect_timeout=0) as client:
                return call(client)
        except DSecError as error:
            delay_s = retries.delay_after(error)
        time.sleep(delay_s)
