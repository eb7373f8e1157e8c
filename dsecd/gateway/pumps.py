"""Moves the bytes of busy connections in threads that run C, one for each core.

The event loop decides on each connection and each request, and carries those that move little.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import trio
from trio.socket import SocketType

from dsec.dsecd._native import ffi, lib
from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.gateway import readiness

BULK_BYTES = 256 << 10
"""A connection that has this much to move at once is worth a thread."""
_MAX_THREADS = 32

_threads = trio.CapacityLimiter(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
_turns_under_way: set[Any] = set()
_turns = defaultdict[SocketType, set[Any]](set)
"""The turns that are under way on each socket."""


def cpu_seconds_in_python() -> float:
    """Return the process's CPU time, less that of the pumps, which never hold up the event loop."""
    return time.process_time() - int(lib.pump_cpu_ns()) / 1e9


def has_free_thread() -> bool:
    """Say whether a turn could begin now. None may queue, or one sandbox could hold up all."""
    return len(_turns_under_way) < _threads.total_tokens


def stop(connection: SocketType) -> None:
    """End all use of a socket by other threads. Call this before closing one that is in use."""
    for pump in _turns.get(connection, ()):
        lib.pump_stop(pump)


async def _take_turn(
    sockets: list[SocketType], pending: int, move: Callable[..., int], *arguments: object
) -> int:
    """Call one of the functions of `common/pump.h`, and return the bytes that are still pending."""
    pump = ffi.new("struct pump *", {"pending": pending})
    _turns_under_way.add(pump)
    for each in sockets:
        _turns[each].add(pump)
    try:
        status = await run_cleanup(move, pump, *arguments, limiter=_threads)
    finally:
        _turns_under_way.remove(pump)
        for each in sockets:
            _turns[each].remove(pump)
            if not _turns[each]:
                del _turns[each]
    if status < 0:
        raise trio.BrokenResourceError(os.strerror(-status))
    return int(pump.pending)


async def splice(source: SocketType, pipe: tuple[int, int], target: SocketType) -> int:
    """Splice for one turn through an empty pipe, and return how many bytes are left in that."""
    fds = (source.fileno(), pipe[1], pipe[0], target.fileno())
    return await _take_turn([source, target], 0, lib.pump_splice, *fds)


async def send_all(target: SocketType, data: memoryview) -> None:
    with ffi.from_buffer(data) as buffer:
        left = len(data)
        while left:
            await readiness.wait_writable(target)
            if has_free_thread():
                end = buffer + len(data)
                left = await _take_turn([target], left, lib.pump_send, end, target.fileno())
            else:
                piece = data[len(data) - left :][:BULK_BYTES]
                await trio.SocketStream(target).send_all(piece)
                left -= len(piece)
