"""Checks on values from outside. Each returns the value, or raises an error that names it."""

import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from libdsec.errors import InvalidArgument, Unsupported

MAX_PATH_BYTES = 4095
MAX_SECONDS = 10**9
MAX_WORD_BYTES = (128 << 10) - 1
"""The kernel's limit on one argument or variable."""


def _refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InvalidArgument(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def integer(name: str, value: object, least: int, most: int) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        _refuse(name, f"a whole number from {least} to {most}", value)
    return value


def number(name: str, value: object, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        _refuse(name, f"a number from {least} to {most}", value)
    return value


def seconds(name: str, value: object) -> float:
    """Check a time limit. Infinity stands for about 30 years."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        _refuse(name, "a number of seconds above 0", value)
    return min(value, MAX_SECONDS)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        _refuse(name, "true or false", value)
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        _refuse(name, f"one of {', '.join(options)}", value)
    return value


def text(name: str, value: object, most: int = MAX_PATH_BYTES) -> str:
    if not isinstance(value, str):
        _refuse(name, "text", value)
    word(name, value.encode(errors="surrogateescape"), most)
    return value


def data(name: str, value: object) -> bytes:
    if not isinstance(value, bytes):
        _refuse(name, "bytes", value)
    return value


def word(name: str, value: object, most: int = MAX_PATH_BYTES) -> bytes:
    """Check bytes that are to become a C string."""
    checked = data(name, value)
    if len(checked) > most:
        raise InvalidArgument(f"{name} is {len(checked)} bytes long, and the limit is {most}")
    if 0 in checked:
        raise InvalidArgument(f"{name} holds a NUL byte")
    return checked


def items(name: str, value: object, most: int) -> list[Any]:
    if not isinstance(value, list) or len(value) > most:
        _refuse(name, f"a list of at most {most} items", value)
    return value


def text_map(name: str, value: object, most: int, most_bytes: int) -> dict[str, str]:
    """Check a map of texts. No error shows a value, since it may be a credential."""
    if not isinstance(value, dict) or len(value) > most:
        given = f"one of {len(value)}" if isinstance(value, dict) else type(value).__name__
        raise InvalidArgument(f"{name} must be a map of at most {most} texts, not {given}")
    for key, item in value.items():
        item_name = f"{name}[{text(f'a key of {name}', key, 1024)!r}]"
        if not isinstance(item, str):
            raise InvalidArgument(f"{item_name} must be text, not {type(item).__name__}")
        text(item_name, item, most_bytes)
    return value


def environment(name: str, value: object) -> dict[str, str]:
    variables = text_map(name, value, 4096, MAX_WORD_BYTES)
    for key, item in variables.items():
        if not key or "=" in key:
            raise InvalidArgument(f"{name} has the key {key!r}, which cannot name a variable")
        text(f"{name}[{key!r}] with its name", f"{key}={item}", MAX_WORD_BYTES)
    return variables


def labels(name: str, value: object) -> dict[str, str]:
    return text_map(name, value, 64, 1024)


def user(name: str, value: object) -> str:
    if type(value) is int:
        return str(integer(name, value, 0, 2**31 - 1))
    return text(name, value, 500)


def host_and_port(name: str, value: object) -> tuple[str, int]:
    found = re.fullmatch(r"\[?([^/\s]+?)\]?:([0-9]{1,5})", text(name, value).strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise InvalidArgument(f'{name} must be HOST:PORT, such as "127.0.0.1:9464", not {value!r}')
    return found[1], int(found[2])


def only(fields: Mapping[str, Any], known: frozenset[str]) -> None:
    """Refuse unknown fields. One from a newer client may carry a rule, and must not be ignored."""
    if not fields.keys() <= known:
        unknown = sorted(map(str, fields.keys() - known))
        raise Unsupported(f"this node does not know {reprlib.repr(unknown)}; upgrade it")
