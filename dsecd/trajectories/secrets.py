"""Keeps secrets out of a log. A mark stands in for each, so whoever has them can put them back.

A value is a secret because the caller has listed it, or because it was found in a request by
`libdsec.credentials`. The mark of a listed one is its number in the list. The mark of a found one
is a label, which readers see, and a digest, by which the value is known again.

A text with secrets in it is stored as a msgpack extension, which holds its plain pieces and marks.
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

MIN_BYTES = 4
MAX_BYTES = 16 << 10
MAX_COUNT = 64
"""Those three limit the secrets that a caller lists."""
MAX_AT_CREATE = 1024
"""How many values found in a create's arguments are kept."""
MAX_LATER = {"variable": 128, "text": 32}
"""How many values found after the create are kept. Each is one more search through all output."""
MAX_LATER_BYTES = 256 << 10

_BYTES, _TEXT = 1, 2
"""The msgpack extension types, which say whether the original was bytes or a string."""
_LEAST_DISTINCT_LENGTH = 6
_LEAST_LENGTH_WITHOUT_DIGIT = 24
_COMMON_VALUES = frozenset(
    ("changeme", "default", "example", "mariadb", "mongodb", "password", "placeholder", "postgres")
) | {"postgresql", "rabbitmq", "secret", "testing", "unused", "123456"}

Source = Literal["create", "variable", "text"]
"""Where a credential was found: in the create, in a later variable, or in a command's text."""
Piece = bytes | int | Sequence[Any]
"""Plain data, or the mark of a secret."""


class Found(NamedTuple):
    """A credential, in the form in which a sandbox's record has it."""

    label: str
    name: str
    value: str
    source: Source


def checked(given: object) -> list[str]:
    """Check the list of secrets that a caller gives. No error shows a value."""
    if not isinstance(given, list) or len(given) > MAX_COUNT:
        raise InvalidArgument(f"secrets must be a list of at most {MAX_COUNT} texts")
    for value in given:
        if not isinstance(value, str) or len(value.encode()) < MIN_BYTES:
            raise InvalidArgument(f"each of secrets must be text of at least {MIN_BYTES} bytes")
        checks.text("a secret", value, MAX_BYTES)
    return given


def checked_found(given: object) -> list[str]:
    """Check the credentials that a run of the trainer has given so far. No error shows a value."""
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
    """Decode a text with marks for a reader, with `[secret NAME]` in place of each."""
    return _join(kind, [*map(_shown, msgpack.unpackb(data))])


def _digest(value: bytes) -> bytes:
    return hashlib.blake2b(value, digest_size=16, person=b"dsec secret").digest()


def _is_distinct(found: Found) -> bool:
    """Return whether a value can be hidden wherever it occurs, without garbling other text.

    An agent can make a secret of any word by writing it in a command, so more is asked of those.
    """
    value = found.value
    if len(value) < _LEAST_DISTINCT_LENGTH or value.lower() in _COMMON_VALUES:
        return False
    if found.source != "text" or len(value) >= _LEAST_LENGTH_WITHOUT_DIGIT:
        return True
    return any(map(str.isdigit, value)) and any(map(str.isalpha, value))


def _surroundings(found: Found) -> list[tuple[str, str]]:
    """Return the pairs of texts between which a value is hidden. Empty texts mean everywhere."""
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
        """The credentials that were found in requests, oldest first."""
        self._index()

    @property
    def are_any(self) -> bool:
        return bool(self._replacements)

    def _index(self) -> None:
        """Build the table from each text that must be hidden to the pieces that replace it."""
        self._replacements: dict[bytes, list[Piece]] = {}
        for each in self.found:
            mark = (each.label, _digest(each.value.encode()))
            for before, after in _surroundings(each):
                text = f"{before}{each.value}{after}".encode()
                self._replacements.setdefault(text, [before.encode(), mark, after.encode()])
        for number, value in reversed([*enumerate(self._listed)]):
            self._replacements[value.encode()] = [number]

    def learn(self, given: Iterable[Credential], *, at_create: bool = False) -> bool:
        """Add credentials, and return whether any was new. Past the limits, the oldest go."""
        credentials = list(given)
        if not credentials:
            return False
        known = {(each.value, each.source == "text") for each in self.found}
        labels = {each.label for each in self.found}
        count_before = len(self.found)
        new_counts = Counter[str]()
        for name, value, is_from_text in credentials:
            # A value known only from a command's text is added again when a variable has it.
            if (value, False) in known or (value, is_from_text) in known or value in self._listed:
                continue
            source: Source = "text" if is_from_text else "variable"
            if at_create:
                source = "create"
            new_counts[source] += 1
            if new_counts[source] > MAX_LATER.get(source, MAX_AT_CREATE):
                continue
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            label = next(each for each in itertools.chain([name], numbered) if each not in labels)
            self.found.append(Found(label, name, value, source))
            known.add((value, source == "text"))
            labels.add(label)
        if len(self.found) == count_before:
            return False
        self._drop_oldest()
        self._index()
        return True

    def _drop_oldest(self) -> None:
        """Bring the credentials that were found after the create within their limits."""
        for source, most in MAX_LATER.items():
            later = [each for each in self.found if each.source == source]
            size = sum(len(each.value) for each in later)
            while len(later) > most or size > MAX_LATER_BYTES:
                oldest = later.pop(0)
                self.found.remove(oldest)
                size -= len(oldest.value)

    def given_by_caller(self) -> "Secrets":
        """Return only the secrets that an agent cannot have chosen."""
        return Secrets(self._listed, (each for each in self.found if each.source != "text"))

    def _hide_variable(self, name: object, value: Any) -> Any:
        """Hide a map's value. A variable's is hidden even if it is too common to hide elsewhere."""
        if isinstance(value, str | bytes) and len(value) < 64:
            for each in self.found:
                data = each.value.encode()
                if name in (each.name, each.name.encode()) and value in (each.value, data):
                    return _marked(value, [(each.label, _digest(data))])
        return self.hide(value)

    def _hide_key(self, key: Any) -> Any:
        """Hide a map's key, but only if it is bytes or has a listed secret in it.

        Most keys are a reply's own fields, which a value from a request must not displace.
        """
        is_listed = isinstance(key, str) and any(each in key for each in self._listed)
        return self.hide(key) if is_listed or isinstance(key, bytes) else key

    def hide(self, value: Any) -> Any:
        """Return a copy of a value with marks in place of secrets, to be packed by msgpack."""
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
        """Return a pattern for the secrets that occur in the data, longest first, if any do.

        Plain searches find them first, since those are far quicker than a pattern for all.
        """
        present = sorted((each for each in self._replacements if each in data), key=len)
        if not present:
            return None
        return re.compile(b"(%s)" % b"|".join(map(re.escape, reversed(present))))

    def shown(self, value: Any) -> Any:
        """Return a value as a reader of the log would see it."""
        if not self._replacements:
            return value
        return msgpack.unpackb(msgpack.packb(self.hide(value)), ext_hook=show)

    def shown_text(self, text: str) -> str:
        hidden = self.hide(text)
        return hidden if isinstance(hidden, str) else str(show(*hidden))

    def restore(self, kind: int, data: bytes) -> bytes | str:
        """Decode a text with marks, and put the secrets back. This is an `ext_hook` for msgpack."""
        return restore(self._listed, [each.value for each in self.found], kind, data)

    def restored(self, value: Any) -> Any:
        """Undo `hide`."""
        return msgpack.unpackb(msgpack.packb(value), ext_hook=self.restore)

    def safe_length(self, data: bytes | memoryview) -> int:
        """Return how much of a stream's data can be hidden now. The rest may start a secret."""
        safe = len(data)
        for secret in self._replacements:
            tail = bytes(data[-(len(secret) - 1) :])
            at = tail.find(secret[:1])
            while at >= 0 and not secret.startswith(tail[at:]):
                at = tail.find(secret[:1], at + 1)
            if at >= 0:
                safe = min(safe, len(data) - len(tail) + at)
        if safe < len(data) and (pattern := self._pattern_for(bytes(data))):
            for found in pattern.finditer(data):
                if found.start() < safe < found.end():  # never cut through a whole secret
                    return found.start()
        return safe

    def without_cut_secret(self, tail: bytes) -> bytes:
        """Return the end of a stream, less any start of it that may be the rest of a secret."""
        start = 0
        for secret in self._replacements if tail else ():
            at = secret.find(tail[:1], 1)
            while at >= 0 and not tail.startswith(secret[at:]):
                at = secret.find(tail[:1], at + 1)
            if at >= 0:
                start = max(start, len(secret) - at)
        if start and (pattern := self._pattern_for(tail)):
            for found in pattern.finditer(tail):
                if found.start() < start < found.end():  # never cut through a whole secret
                    return tail[found.end() :]
        return tail[start:]


def _marked(original: object, pieces: Sequence[Piece]) -> msgpack.ExtType:
    return msgpack.ExtType(_TEXT if isinstance(original, str) else _BYTES, msgpack.packb(pieces))


def restore(listed: Sequence[str], found: Iterable[str], kind: int, data: bytes) -> bytes | str:
    """Decode a text that `Secrets.hide` has marked, with these values put back."""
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
