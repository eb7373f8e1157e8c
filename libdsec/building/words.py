"""Splits an instruction's text into words, takes their quotes off, and fills in variables."""

import re
from collections.abc import Mapping

from libdsec.errors import InvalidArgument

MAX_WORD_LENGTH = 1 << 20
_MAX_NESTING = 32
_MAX_MATCHED_LENGTH = 512
"""The longest value that a pattern is matched against. Each of its pieces has to be tried."""
_NAME = re.compile(r"\d+|\w+", re.ASCII)
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")


def split_words(text: str, escape: str) -> list[str]:
    """Split text at the spaces that are neither quoted nor escaped. The quotes stay."""
    e = re.escape(escape)
    return re.findall(rf"""(?:{e}.|'[^']*'|"(?:{e}.|[^"{e}])*"|\$\{{[^{{}}]*\}}|\S)+""", text)


def _matching_ends(pattern: str, value: str) -> list[int]:
    """Return the lengths of those starts of a value that match a pattern, shortest first."""
    if len(pattern) * len(value) > MAX_WORD_LENGTH:
        raise InvalidArgument("a pattern, or the value that it is matched against, is too long")
    ends = [0]
    for character in pattern:
        if character == "*":
            ends = [*range(ends[0], len(value) + 1)] if ends else []
        else:
            ends = [at + 1 for at in ends if at < len(value) and character in ("?", value[at])]
    return ends


def _without_start(value: str, pattern: str, *, longest: bool) -> str:
    ends = _matching_ends(pattern, value) or [0]
    return value[ends[-1] if longest else ends[0] :]


def _replaced(value: str, pattern: str, replacement: str, *, everywhere: bool) -> str:
    if everywhere and len(value) * len(replacement) > 16 * MAX_WORD_LENGTH:
        raise InvalidArgument("a replacement, or the value that it is made in, is too long")
    if "*" not in pattern and "?" not in pattern:
        return value.replace(pattern, replacement, -1 if everywhere else 1) if pattern else value
    if len(value) + len(pattern) > _MAX_MATCHED_LENGTH:
        raise InvalidArgument(f"a wildcard can replace only in {_MAX_MATCHED_LENGTH} characters")
    done = ""
    while value:
        if length := max(_matching_ends(pattern, value), default=0):
            done, value = done + replacement, value[length:]
            if not everywhere:
                break
        else:
            done, value = done + value[0], value[1:]
    return done + value


class _Reader:
    """Reads through one text. With no `variables`, a dollar sign is an ordinary character."""

    def __init__(self, text: str, escape: str, variables: Mapping[str, str] | None) -> None:
        self._text = text
        self._escape = escape
        self._variables = variables
        self._at = 0
        self._depth = 0

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _next(self) -> str:
        character = self._peek()
        self._at += 1
        return character

    def read(self, stops: str = "", *, escapable: str | None = None) -> str:
        """Read up to one of `stops`, which is left to be read, or else to the end.

        With `escapable`, quotes are ordinary, and only those characters can be escaped.
        """
        pieces = []
        length = 0
        while self._peek() and self._peek() not in stops:
            piece = self._next()
            if piece == "$":
                piece = self._variable()
            elif piece == self._escape:
                if escapable is None or (self._peek() and self._peek() in escapable):
                    piece = self._next()
            elif piece in "'\"" and escapable is None:
                piece = self._quoted(piece)
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_WORD_LENGTH:
                raise InvalidArgument(f"a word comes to over {MAX_WORD_LENGTH} characters")
        if stops and not self._peek():
            raise InvalidArgument(f"{self._text[:100]!r} lacks a closing {stops[0]}")
        return "".join(pieces)

    def _quoted(self, quote: str) -> str:
        if quote == '"':
            text = self.read('"', escapable=f'"${self._escape}')
        else:
            text = self._take(re.compile("[^']*"))
        if self._next() != quote:
            raise InvalidArgument(f"{self._text[:100]!r} lacks a closing {quote}")
        return text

    def _variable(self) -> str:
        if self._variables is None:
            return "$"
        if self._peek() != "{":
            name = self._take(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._next()
        name, operator = self._take(_NAME), self._take(_OPERATOR)
        if not name or not (operator or self._peek() == "}"):
            raise InvalidArgument(f"{self._text[:100]!r} has a malformed variable")
        self._depth += 1
        if self._depth > _MAX_NESTING:
            raise InvalidArgument(f"variables can be nested {_MAX_NESTING} deep")
        word = self.read("}/" if operator.startswith("/") else "}")
        replacement = ""
        if self._next() == "/":
            replacement = self.read("}")
            self._next()
        self._depth -= 1
        return _modified(name, self._variables.get(name), operator, word, replacement)


def _modified(name: str, given: str | None, operator: str, word: str, replacement: str) -> str:
    """Return the value of a form such as `${NAME:-word}`."""
    value = given or ""
    is_set = bool(given) if operator.startswith(":") else given is not None
    match operator.removeprefix(":"):
        case "-":
            return value if is_set else word
        case "+":
            return word if is_set else ""
        case "?" if not is_set:
            raise InvalidArgument(f"{name}: {word or 'it must be set'}")
        case "#" | "##":
            return _without_start(value, word, longest=operator == "##")
        case "%" | "%%":
            return _without_start(value[::-1], word[::-1], longest=operator == "%%")[::-1]
        case "/" | "//":
            return _replaced(value, word, replacement, everywhere=operator == "//")
    return value


def unquote(word: str, escape: str) -> str:
    return _Reader(word, escape, None).read()


def expand(word: str, escape: str, variables: Mapping[str, str]) -> str:
    """Return a word without its quotes, and with its variables filled in."""
    return _Reader(word, escape, variables).read()


def expand_document(text: str, variables: Mapping[str, str]) -> str:
    """Fill in the variables of a here-document, in which quotes are ordinary characters."""
    return _Reader(text, "\\", variables).read(escapable="$\\")
