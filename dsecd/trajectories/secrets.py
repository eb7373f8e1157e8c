"""Keeps values out of a log. Their places are marked, so whoever has them can put them back."""

import re
from collections.abc import Sequence
from typing import Any

import msgpack

from libdsec import checks
from libdsec.errors import InvalidArgument, TrajectoryIncomplete

MIN_BYTES, MAX_BYTES, MAX_COUNT = 4, 16 << 10, 64
_BYTES, _TEXT = 1, 2


def checked(given: object) -> list[str]:
    """No error shows a value."""
    if not isinstance(given, list) or len(given) > MAX_COUNT:
        raise InvalidArgument(f"secrets must be a list of at most {MAX_COUNT} texts")
    for value in given:
        if not isinstance(value, str) or len(value.encode()) < MIN_BYTES:
            raise InvalidArgument(f"each of secrets must be text of at least {MIN_BYTES} bytes")
        checks.text("a secret", value, MAX_BYTES)
    return given


def _join(kind: int, pieces: list[bytes]) -> bytes | str:
    return b"".join(pieces).decode() if kind == _TEXT else b"".join(pieces)


def show(kind: int, data: bytes) -> bytes | str:
    """As `Secrets.restore`, for a reader."""
    pieces = msgpack.unpackb(data)
    return _join(kind, [b"[secret %d]" % p if isinstance(p, int) else p for p in pieces])


class Secrets:
    def __init__(self, values: Sequence[str]) -> None:
        self._values = [value.encode() for value in values]
        longest_first = sorted(self._values, key=len, reverse=True)
        self._pattern = re.compile(b"(%s)" % b"|".join(map(re.escape, longest_first)))

    @staticmethod
    def of(values: Sequence[str]) -> "Secrets":
        return Secrets(values) if values else _NONE

    def hide(self, value: Any) -> Any:
        if not self._values:
            return value
        if isinstance(value, dict):
            return {self.hide(name): self.hide(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self.hide, value)]
        if not isinstance(value, str | bytes | memoryview):
            return value
        data = value.encode() if isinstance(value, str) else bytes(value)
        if not any(secret in data for secret in self._values):
            return value
        pieces: list[Any] = self._pattern.split(data)
        pieces[1::2] = map(self._values.index, pieces[1::2])
        return msgpack.ExtType(_TEXT if isinstance(value, str) else _BYTES, msgpack.packb(pieces))

    def shown(self, value: Any) -> Any:
        """As a reader of the log would see it."""
        return msgpack.unpackb(msgpack.packb(self.hide(value)), ext_hook=show)

    def restore(self, kind: int, data: bytes) -> bytes | str:
        """Takes what `hide` has put in a value's place."""
        try:
            pieces = [self._values[p] if isinstance(p, int) else p for p in msgpack.unpackb(data)]
        except IndexError:
            raise TrajectoryIncomplete("the step holds a secret that was not given") from None
        return _join(kind, pieces)

    def safe_length(self, data: bytes | memoryview) -> int:
        """How much of a stream's data can be hidden now. The rest may be the start of a secret."""
        safe = len(data)
        for secret in self._values:
            tail = bytes(data[-(len(secret) - 1) :])
            at = tail.find(secret[:1])
            while at >= 0 and not secret.startswith(tail[at:]):
                at = tail.find(secret[:1], at + 1)
            safe = min(safe, len(data) - len(tail) + at) if at >= 0 else safe
        for found in self._pattern.finditer(data) if safe < len(data) else ():
            if found.start() < safe < found.end():
                return found.start()
        return safe


_NONE = Secrets([])
