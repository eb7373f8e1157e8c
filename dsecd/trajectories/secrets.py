"""Keeps values out of a log. Their places are marked, so whoever has them can put them back.

A value is a secret because the caller has listed it, or because it was found in a request by
`libdsec.credentials`. The mark of a listed one is its number in the list. The mark of a found one
is a label, which readers see, and a digest, by which the value is known again.
"""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgpack

from libdsec import checks
from libdsec.credentials import Credential
from libdsec.errors import InvalidArgument, TrajectoryIncomplete

MIN_BYTES, MAX_BYTES, MAX_COUNT = 4, 16 << 10, 64
MAX_AT_CREATE = 1024
MAX_LATER = {"variable": 128, "text": 32}
"""How many values found after the create are kept. Each is one more search through all output."""
MAX_LATER_BYTES = 256 << 10

_BYTES, _TEXT = 1, 2
_LEAST_DISTINCT_LENGTH, _LEAST_LENGTH_WITHOUT_DIGIT = 6, 24
_COMMON_VALUES = frozenset(
    ("changeme", "default", "example", "mariadb", "mongodb", "password", "placeholder", "postgres")
) | {"postgresql", "rabbitmq", "secret", "testing", "unused", "123456"}

Source = Literal["create", "variable", "text"]
Piece = bytes | int | Sequence[Any]
"""Plain data, or the mark of a secret."""


class Found(NamedTuple):
    """A credential, in the form in which a sandbox's record has it."""

    label: str
    name: str
    value: str
    source: Source


def checked(given: object) -> list[str]:
    """No error shows a value."""
    if not isinstance(given, list) or len(given) > MAX_COUNT:
        raise InvalidArgument(f"secrets must be a list of at most {MAX_COUNT} texts")
    for value in given:
        if not isinstance(value, str) or len(value.encode()) < MIN_BYTES:
            raise InvalidArgument(f"each of secrets must be text of at least {MIN_BYTES} bytes")
        checks.text("a secret", value, MAX_BYTES)
    return given


def checked_found(given: object) -> list[str]:
    """Check the credentials that a run of a script has given so far. No error shows a value."""
    if not isinstance(given, list) or not all(isinstance(each, str) for each in given):
        raise InvalidArgument("a run's credentials must be a list of texts")
    return given


def _join(kind: int, pieces: list[bytes]) -> bytes | str:
    return b"".join(pieces).decode() if kind == _TEXT else b"".join(pieces)


def _shown(piece: Piece) -> bytes:
    if isinstance(piece, bytes):
        return piece
    return f"[secret {piece if isinstance(piece, int) else piece[0]}]".encode()


def show(kind: int, data: bytes) -> bytes | str:
    """As `Secrets.restore`, for a reader."""
    return _join(kind, [*map(_shown, msgpack.unpackb(data))])


def _digest(value: bytes) -> bytes:
    return hashlib.blake2b(value, digest_size=16, person=b"dsec secret").digest()


def _is_distinct(found: Found) -> bool:
    """Tell whether a value can be hidden wherever it occurs, without garbling other text.

    An agent can make a secret of any word by writing it in a command, so more is asked of those.
    """
    value = found.value
    if len(value) < _LEAST_DISTINCT_LENGTH or value.lower() in _COMMON_VALUES:
        return False
    if found.source != "text" or len(value) >= _LEAST_LENGTH_WITHOUT_DIGIT:
        return True
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _surroundings(found: Found) -> list[tuple[str, str]]:
    """Give the texts between which a value is hidden."""
    if _is_distinct(found):
        return [("", "")]
    assignments = [(f"{found.name}={quote}", "") for quote in ("", "'", '"')]
    return [*assignments, (":", "@"), ("password=", "")]


class Secrets:
    """The secrets of one sandbox, or of one request."""

    __slots__ = ("_listed", "_replacements", "found")

    def __init__(self, listed: Sequence[str] = (), found: Iterable[Sequence[Any]] = ()) -> None:
        self._listed = listed
        self.found = [Found(*each) for each in found]
        """Oldest first."""
        self._index()

    def _index(self) -> None:
        self._replacements: dict[bytes, list[Piece]] = {}
        for each in self.found:
            mark = (each.label, _digest(each.value.encode()))
            for before, after in _surroundings(each):
                text = f"{before}{each.value}{after}".encode()
                self._replacements.setdefault(text, [before.encode(), mark, after.encode()])
        for number, value in reversed([*enumerate(self._listed)]):
            self._replacements[value.encode()] = [number]

    def learn(self, given: Iterable[Credential], *, at_create: bool = False) -> bool:
        """Add credentials, and tell whether any was new. Past the limits, the oldest ones go."""
        if not (given := [*given]):
            return False
        known = {(each.value, each.source == "text") for each in self.found}
        labels = {each.label for each in self.found}
        count = len(self.found)
        new_counts = Counter[str]()
        for name, value, is_from_text in given:
            if {(value, False), (value, is_from_text)} & known or value in self._listed:
                continue
            source: Source = "create" if at_create else "text" if is_from_text else "variable"
            new_counts[source] += 1
            if new_counts[source] > MAX_LATER.get(source, MAX_AT_CREATE):
                continue
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            label = next(each for each in itertools.chain([name], numbered) if each not in labels)
            self.found.append(Found(label, name, value, source))
            known.add((value, source == "text"))
            labels.add(label)
        if len(self.found) == count:
            return False
        for limited, most in MAX_LATER.items():
            later = [each for each in self.found if each.source == limited]
            size = sum(len(each.value) for each in later)
            while len(later) > most or size > MAX_LATER_BYTES:
                self.found.remove(oldest := later.pop(0))
                size -= len(oldest.value)
        self._index()
        return True

    def given_by_caller(self) -> "Secrets":
        """Give those that an agent cannot have chosen."""
        return Secrets(self._listed, (each for each in self.found if each.source != "text"))

    def _hide_variable(self, name: object, value: Any) -> Any:
        """A variable's whole value is hidden even if it is too common to be hidden elsewhere."""
        for each in self.found if isinstance(value, str | bytes) and len(value) < 64 else ():
            data = each.value.encode()
            if name in (each.name, each.name.encode()) and value in (each.value, data):
                return _marked(value, [(each.label, _digest(data))])
        return self.hide(value)

    def _hide_key(self, key: Any) -> Any:
        """Most keys are a reply's own fields, which a value from a request must not displace."""
        is_listed = isinstance(key, str) and any(each in key for each in self._listed)
        return self.hide(key) if is_listed or isinstance(key, bytes) else key

    def hide(self, value: Any) -> Any:
        """Give a copy of a value with marks in the place of secrets, to be packed by msgpack."""
        if not self._replacements:
            return value
        if isinstance(value, dict):
            return {
                self._hide_key(name): self._hide_variable(name, each)
                for name, each in value.items()
            }
        if isinstance(value, list | tuple) and not isinstance(value, msgpack.ExtType):
            return [*map(self.hide, value)]
        if not isinstance(value, str | bytes | memoryview):
            return value
        data = value.encode(errors="backslashreplace") if isinstance(value, str) else bytes(value)
        if not (pattern := self._pattern_for(data)):
            return value
        pieces: list[Piece] = []
        for number, part in enumerate(pattern.split(data)):
            pieces += self._replacements[part] if number % 2 else [part]
        return _marked(value, pieces)

    def _pattern_for(self, data: bytes) -> re.Pattern[bytes] | None:
        """Give a pattern for those that occur in the data, since plain searches are far quicker."""
        present = sorted((each for each in self._replacements if each in data), key=len)
        return re.compile(b"(%s)" % b"|".join(map(re.escape, present[::-1]))) if present else None

    def shown(self, value: Any) -> Any:
        """As a reader of the log would see it."""
        if not self._replacements:
            return value
        return msgpack.unpackb(msgpack.packb(self.hide(value)), ext_hook=show)

    def shown_text(self, text: str) -> str:
        hidden = self.hide(text)
        return hidden if isinstance(hidden, str) else str(show(*hidden))

    def restore(self, kind: int, data: bytes) -> bytes | str:
        """Takes what `hide` has put in a value's place."""
        return restore(self._listed, [each.value for each in self.found], kind, data)

    def restored(self, value: Any) -> Any:
        """Undo `hide`."""
        return msgpack.unpackb(msgpack.packb(value), ext_hook=self.restore)

    def safe_length(self, data: bytes | memoryview) -> int:
        """How much of a stream's data can be hidden now. The rest may be the start of a secret."""
        safe = len(data)
        for secret in self._replacements:
            tail = bytes(data[-(len(secret) - 1) :])
            at = tail.find(secret[:1])
            while at >= 0 and not secret.startswith(tail[at:]):
                at = tail.find(secret[:1], at + 1)
            safe = min(safe, len(data) - len(tail) + at) if at >= 0 else safe
        pattern = self._pattern_for(bytes(data)) if safe < len(data) else None
        for found in pattern.finditer(data) if pattern else ():
            if found.start() < safe < found.end():
                return found.start()
        return safe


def _marked(original: object, pieces: Sequence[Piece]) -> msgpack.ExtType:
    return msgpack.ExtType(_TEXT if isinstance(original, str) else _BYTES, msgpack.packb(pieces))


def restore(listed: Sequence[str], found: Iterable[str], kind: int, data: bytes) -> bytes | str:
    """Put the values back in what `Secrets.hide` has put in a text's place."""
    by_digest = {_digest(value): value for value in map(str.encode, found)}
    pieces = []
    for piece in msgpack.unpackb(data):
        if isinstance(piece, bytes):
            pieces.append(piece)
        elif isinstance(piece, int) and piece < len(listed):
            pieces.append(listed[piece].encode())
        elif isinstance(piece, list) and piece[1] in by_digest:
            pieces.append(by_digest[piece[1]])
        else:
            missing = _shown(piece).decode()
            raise TrajectoryIncomplete(f"the step holds a secret that was not given: {missing}")
    return _join(kind, pieces)
