"""Finds a sandbox's aether that has been stopped, so that its calls do not wait for ever.

An aether that runs again reports its stall by itself, with each command's result.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import trio

from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.errors import Unavailable

_INTERVAL_S = 5
_CAUSE = "its aether has been stopped"


async def _stopped_ones(sandboxes: Mapping[str, Sandbox]) -> set[Sandbox]:
    """Return the sandboxes with calls in progress whose aether process is stopped.

    Silence alone would not do as evidence, since an agent may find a way to slow aether.
    """
    stopped = set()
    for sandbox in [each for each in sandboxes.values() if each.aether.has_operations]:
        with contextlib.suppress(OSError):  # it has gone
            processes = sandbox.instance.host_processes
            if processes and processes.is_aether_stopped():
                stopped.add(sandbox)
        await trio.lowlevel.checkpoint()
    return stopped


async def watch(
    sandboxes: Mapping[str, Sandbox], record: Callable[[Sandbox, Sequence[Outage]], None]
) -> NoReturn:
    """Fail the calls of each sandbox whose aether is found stopped twice in a row."""
    before = set[Sandbox]()
    while True:
        polled_at = time.monotonic()
        await trio.sleep(_INTERVAL_S)
        stopped = await _stopped_ones(sandboxes)
        for sandbox in stopped & before:
            record(sandbox, [Outage("aether", _CAUSE, polled_at, time.monotonic())])
            sandbox.aether.fail_operations(lambda: Unavailable(_CAUSE))
        before = stopped
