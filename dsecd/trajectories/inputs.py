"""Stores a request's streamed input on disk before the work begins, so that the client may go."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from dsec.dsecd.core.call import Call
from libdsec import wire
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable


class Inputs:
    """A directory with one file for each request whose input is still needed."""

    def __init__(self, directory: Path, spare_bytes: Callable[[], float]) -> None:
        self.directory = directory
        self.in_use: set[str] = set()
        self._spare_bytes = spare_bytes

    def hold(self, request_id: bytes) -> str:
        """Keep a request's input from being swept away, and return its path."""
        self.in_use.add(request_id.hex())
        return f"{self.directory}/{request_id.hex()}"

    def drop(self, request_id: bytes) -> None:
        self.in_use.discard(request_id.hex())
        with contextlib.suppress(OSError):
            os.unlink(f"{self.directory}/{request_id.hex()}")

    async def take(self, call: Call, first: bytes, most: int = 1 << 62) -> str:
        """Store `first` and the rest of a call's input, up to `most` bytes, and return the path.

        Call `drop` afterwards, also if this raises.
        """
        path = self.hold(call.request_id)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if os.fstat(file.fileno()).st_size < call.resumed[wire.INPUT]:
                    raise Unavailable("the node restarted, and has lost the start of the input")
                file.write(first)
                already_stored = len(first) + call.resumed[wire.INPUT]
                file.truncate(already_stored)
                file.seek(already_stored)
                while pieces := await call.read():
                    if self._spare_bytes() < 0:
                        raise NoCapacity("the node's disk has no room for the input")
                    file.writelines(pieces)
                    file.flush()  # the next read lets the client forget these pieces
                    if file.tell() > most:
                        raise InvalidArgument(f"it is over {most >> 20} MiB")
        except OSError as error:
            raise Unavailable(f"the node cannot keep the input: {error.strerror}") from None
        return path
