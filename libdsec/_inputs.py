"""Turns arguments, in the forms in which people give them, into the forms that the SDK sends."""

import io
import json
import numbers
import os
import socket
from collections.abc import Iterable, Mapping
from typing import IO, Any

from libdsec.errors import InvalidArgument

Content = bytes | str | IO[bytes] | IO[str]
"""Bytes, text, or an open file that is read to its end."""

_BYTES_OR_TEXT = (str, bytes, bytearray, memoryview)
_PLAIN = (list, tuple, dict, int, float, *_BYTES_OR_TEXT)


def plain(value: Any) -> Any:
    """Give Python's own equal of a foreign number or array, such as NumPy's or PyTorch's.

    Any other value is returned as it is.
    """
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Number) and hasattr(value, "as_integer_ratio"):
        return float(value)  # type: ignore[arg-type]  # also a Decimal, which is no numbers.Real
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__index__"):
        return value.__index__()
    return value


def to_json(value: object) -> str:
    """Return JSON for a value that may hold foreign numbers and arrays."""

    def convert(inner: object) -> object:
        if (converted := plain(inner)) is inner:
            raise TypeError(f"it holds a {type(inner).__name__}")
        return converted

    return json.dumps(value, default=convert)


def to_bytes(name: str, value: object) -> bytes:
    if isinstance(value, str):
        try:
            return value.encode(errors="surrogateescape")
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"{name} is not valid text: {error}") from None
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return to_bytes(name, os.fspath(value))
    raise InvalidArgument(f"{name} must be text or bytes, not {type(value).__name__}")


def _check_readable(name: str, file: object) -> None:
    if getattr(file, "closed", False):
        raise InvalidArgument(f"{name} is a file that has been closed")
    if hasattr(file, "readable") and not file.readable():
        raise InvalidArgument(f"{name} is a file that is not open for reading")


def to_content(name: str, value: object) -> bytes:
    """Return bytes as `to_bytes` does. An open file stands for all that is left to read in it."""
    if hasattr(value, "read"):
        _check_readable(name, value)
        value = value.read()
    return to_bytes(name, value)


def descriptor_of(name: str, file: Any) -> int | None:
    """Give the descriptor from which a file's own bytes come, if it has one.

    A file in memory has none. Nor does one that decodes what it reads, as `gzip.open` gives,
    although it has a `fileno`.
    """
    if not hasattr(file, "fileno"):
        return None
    _check_readable(name, file)
    innermost = getattr(file, "buffer", file)
    innermost = getattr(innermost, "raw", innermost)
    is_direct = isinstance(innermost, io.FileIO | socket.SocketIO | socket.socket)
    if is_direct or not hasattr(file, "read"):
        return int(file.fileno())
    return None


def to_list(name: str, value: object, of_what: str) -> list[Any]:
    """List any iterable, but for text and maps, whose items are never what the caller meant."""
    value = plain(value)
    if isinstance(value, list):
        return [*value]
    if isinstance(value, (*_BYTES_OR_TEXT, Mapping)) or not isinstance(value, Iterable):
        raise InvalidArgument(f"{name} must be a list of {of_what}, not {type(value).__name__}")
    return [*value]


def to_files(value: object) -> Mapping[Any, Any]:
    """Check an argument `files`, which may be None."""
    if value and not isinstance(value, Mapping):
        raise InvalidArgument("files must map paths to contents")
    return value if isinstance(value, Mapping) else {}


def local_path(name: str, value: object) -> str:
    """Check a path on the caller's machine, and put the caller's home in place of a leading `~`."""
    if not isinstance(value, str | bytes | os.PathLike) or "\0" in (path := os.fsdecode(value)):
        raise InvalidArgument(f"{name} must be a path, not {value!r}")
    return os.path.expanduser(path) if path.partition("/")[0] == "~" else path
