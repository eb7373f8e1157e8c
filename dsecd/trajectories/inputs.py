"""A request's streamed input, taken whole before the work begins, so that the client may go."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from dsec.dsecd.core.call import Call
from libdsec import wire
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable


class Inputs:
    def __init__(self, folder: Path, disk_room: Callable[[], float]) -> None:
        self.folder = folder
        self.in_use: set[str] = set()
        self._disk_room = disk_room

    def hold(self, request_id: bytes) -> str:
        """Gives its path."""
        self.in_use.add(request_id.hex())
        return f"{self.folder}/{request_id.hex()}"

    def drop(self, request_id: bytes) -> None:
        self.in_use.discard(request_id.hex())
        with contextlib.suppress(OSError):
            os.unlink(f"{self.folder}/{request_id.hex()}")

    async def take(self, call: Call, first: bytes, most: int = 1 << 62) -> str:
        """Follow it with `drop`, also if it raises."""
        path = self.hold(call.request_id)
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if os.fstat(file.fileno()).st_size < call.resumed[wire.INPUT]:
                    raise Unavailable("the node restarted, and has lost the start of the input")
                file.write(first)
                file.seek(file.truncate(len(first) + call.resumed[wire.INPUT]))
                while pieces := await call.read():
                    if self._disk_room() < 0:
                        raise NoCapacity("the node's disk has no room for the input")
                    file.writelines(pieces)
                    file.flush()  # the next read has the client forget them
                    if file.tell() > most:
                        raise InvalidArgument(f"it is over {most >> 20} MiB")
        except OSError as error:
            raise Unavailable(f"the node cannot keep the input: {error.strerror}") from None
        return path
