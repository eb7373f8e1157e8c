"""Puts threads in C in front of pyfuse3, and answers the reads that they cannot.

The threads take every request from the kernel, and answer reads of cached chunks by themselves; see
`reader/reader.h`. pyfuse3 gets the requests that are not reads, through a socket that it takes for
/dev/fuse.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import trio

from dsec.dsecd._native import ffi, lib
from dsec.lazyfs.serving import fetch_plan
from dsec.lazyfs.serving.counters import Counter
from dsec.lazyfs.serving.layer import Layer
from dsec.lazyfs.serving.open_layers import OpenLayers

_PASSED_READ = struct.Struct("=QQQQ")
_REPLY_HEADER = struct.Struct("=IiQ")
_THREADS_PER_CORE = 2
"""A thread blocks while the cache's disk is read."""
_MAX_THREADS = 64


def _descriptor_of_the_device() -> int:
    """Return the descriptor of /dev/fuse that pyfuse3 has opened, which it does not tell."""
    links = Path("/proc/self/fd").iterdir()
    [link] = [each for each in links if each.resolve() == Path("/dev/fuse")]
    return int(link.name)


class Reads:
    """Serves the reads of the mounted file system. Make it before pyfuse3's main loop starts."""

    def __init__(self, layers: OpenLayers, on_failure: Callable[[str, str], None]) -> None:
        self._layers = layers
        self._on_failure = on_failure
        known_to_libfuse = _descriptor_of_the_device()
        self._device = os.dup(known_to_libfuse)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            os.dup2(theirs.fileno(), known_to_libfuse, inheritable=False)
        self._passed, passing = os.pipe()
        counters = ffi.from_buffer("double[]", layers.shared.counters.values)
        settings = {
            "device": self._device,
            "libfuse": ours.detach(),
            "passed_reads": passing,
            "chunks_behind": fetch_plan.NEAR,
            "chunks_ahead": fetch_plan.FARTHEST_AHEAD,
            "hits": counters + Counter.DIRECT_HITS,
        }
        self._reader = ffi.new("struct reader *", settings)
        threads = min(_THREADS_PER_CORE * max(layers.shared.cores, 2), _MAX_THREADS)
        if (status := lib.reader_start(self._reader, threads)) < 0:
            raise OSError(-status, os.strerror(-status))

    async def serve(self) -> NoReturn:
        """Serve the reads that the threads pass on. End the process if the connection is lost."""
        while True:
            await trio.lowlevel.wait_readable(self._passed)
            passed = os.read(self._passed, 1024 * _PASSED_READ.size)
            for request, inode, offset, size in _PASSED_READ.iter_unpack(passed):
                if not inode:
                    os._exit(1)  # threads may be stuck on the store
                opening = self._layers.by_inode.get(inode)
                if not (opening and opening.layer):
                    continue  # the read has been answered, and the layer closed since
                if request:
                    nursery = self._layers.shared.nursery
                    nursery.start_soon(self._answer, request, opening.layer, offset, size)
                else:
                    opening.layer.fetch_ahead(offset, size)

    async def _answer(self, request: int, layer: Layer, offset: int, size: int) -> None:
        try:
            pieces = await layer.read(offset, size)
        except Exception as error:  # any other would end the server, and its sandboxes
            self._on_failure(layer.digest, str(error) or repr(error))
            self._reply(request, -errno.EIO, [])
        else:
            self._reply(request, 0, pieces)

    def _reply(self, request: int, status: int, pieces: Sequence[memoryview]) -> None:
        size = _REPLY_HEADER.size + sum(map(len, pieces))
        with contextlib.suppress(FileNotFoundError):  # the request has been aborted
            os.writev(self._device, [_REPLY_HEADER.pack(size, status, request), *pieces])
