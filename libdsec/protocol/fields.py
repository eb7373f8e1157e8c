"""The limits on arguments, and the checks that are particular to one or a few operations.

Like those of `libdsec.checks`, each check takes a name and a value, and returns the checked value.
"""

import json
import posixpath
import re
from collections.abc import Mapping

from libdsec import checks, hook_names, wire
from libdsec.errors import InvalidArgument

MAX_OFFSET = 1 << 62
MAX_SCRIPT_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 1 << 30
DEFAULT_OUTPUT_BYTES = 16 << 20
DEFAULT_READ_BYTES = 1 << 30
MAX_NOTE_BYTES = 1 << 20
MAX_REWARD = 1e9
MAX_DETAILS_BYTES = 64 << 10
MAX_FORKS = 4096
MAX_HEADERS = 1000
MAX_TYPED_BYTES = 4096
MAX_FUNCTION_CALL_BYTES = 256 << 20
"""For the code, the files and the inputs of a function call together."""
MAX_MODEL_BODY_BYTES = 32 << 20
MAX_ADDED_LAYERS = 126
"""How many layers can be stacked over an image."""
MAX_IMAGE_LAYERS = 512
"""How many layers an image may have before it is imported."""
MAX_OWNER_ID = 2**31 - 1
LATEST_MTIME_S = 1 << 34
_MAX_PATTERNS = 256
_MAX_PATTERN_BYTES = 1024
_MAX_KEYS = 8
_MAX_STEPS = 16384
_REQUEST_ID_BYTES = 16


def unchecked(name: str, value: object) -> object:
    """Pass on a value that has a parser of its own on the node."""
    return value


def truth(name: str, value: object) -> bool:
    return bool(value)


def nested_map(name: str, value: object) -> Mapping[str, object]:
    """Check that a value is a map. Its entries are checked on the node."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} must be a map")
    return value


def reward_details(name: str, value: object) -> Mapping[str, object]:
    details = nested_map(name, value)
    try:
        size = len(json.dumps(details))
    except (TypeError, RecursionError) as error:
        raise InvalidArgument(f"{name} must have only what JSON can hold: {error}") from None
    if size > MAX_DETAILS_BYTES:
        raise InvalidArgument(f"{name} take {size} bytes, and the limit is {MAX_DETAILS_BYTES}")
    return details


def category_names(name: str, value: object) -> list[str]:
    return [checks.text(f"a name in {name}", each) for each in checks.items(name, value, 16)]


def sandbox_id(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text")
    return value


def request_id(name: str, value: object) -> bytes:
    checked = checks.data(name, value)
    if len(checked) != _REQUEST_ID_BYTES:
        raise InvalidArgument(f"{name} must be {_REQUEST_ID_BYTES} bytes")
    return checked


def user(name: str, value: object) -> str | int:
    """Check a user. A number stays a number, so that an error shows it as it was given."""
    checked = checks.user(name, value)
    return value if isinstance(value, int) else checked


def inline_input(name: str, value: object) -> bytes:
    data = checks.data(name, value)
    if len(data) > wire.INLINE_BYTES:
        raise InvalidArgument(f"at most {wire.INLINE_BYTES} bytes of input fit in a request")
    return data


def argv(name: str, value: object) -> list[bytes]:
    words = checks.items(name, value, wire.MAX_ITEMS)
    if not words:
        raise InvalidArgument(f"{name} is empty")
    return [checks.word("an argument", word, checks.MAX_WORD_BYTES) for word in words]


def _as_text(value: object) -> object:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def command_environment(name: str, value: object) -> dict[str, str]:
    """Check a command's variables, whose names and values may be text or bytes."""
    if isinstance(value, dict):
        value = {_as_text(key): _as_text(item) for key, item in value.items()}
    return checks.environment(name, value)


def terminal_size(name: str, value: object) -> tuple[int, int]:
    size = checks.items("a terminal's size", value, 2)
    if len(size) != 2:
        raise InvalidArgument("a terminal's size must be its rows and its columns")
    return checks.integer("rows", size[0], 1, 65535), checks.integer("columns", size[1], 1, 65535)


def signal(name: str, value: object) -> str | int:
    """Check a signal's number. A name is left to the node, as numbers differ between systems."""
    return value if isinstance(value, str) else checks.integer(name, value, 1, 64)


def headers(name: str, value: object) -> list[tuple[bytes, bytes]]:
    pairs = []
    for pair in checks.items(name, value, MAX_HEADERS):
        if len(checks.items("a header", pair, 2)) != 2:
            raise InvalidArgument("a header must be a name and a value")
        pairs.append((checks.data("a header", pair[0]), checks.data("a header", pair[1])))
    return pairs


def content_type(name: str, value: object) -> str:
    text = checks.text(name, value, 256)
    if not re.fullmatch("[ -~]+", text):
        raise InvalidArgument(f"{name} must be printable ASCII, not {text!r}")
    return text


def patterns(name: str, value: object) -> list[str]:
    """Check the glob patterns that choose the files of a snapshot or a grader."""
    given = checks.items(name, value, _MAX_PATTERNS)
    for pattern in given:
        parts = checks.text(f"a pattern in {name}", pattern, _MAX_PATTERN_BYTES).split("/")
        if not pattern or ".." in parts or parts.count("**") > 2:
            raise InvalidArgument(f"{name} has {pattern!r}: it is empty, has .., or has ** thrice")
        if parts[0] == "~":
            raise InvalidArgument(f"{name} has {pattern!r}; write the home directory out")
    return given


def paths(name: str, value: object, most: int) -> list[bytes]:
    given = [checks.word(f"a path in {name}", each) for each in checks.items(name, value, most)]
    if not all(given):
        raise InvalidArgument(f"a path in {name} is empty")
    return given


def starting_hooks(name: str, value: object) -> dict[bytes, bytes]:
    """Check a list of pairs, each of a path and a file's content."""
    label = "the test hooks in starting_files"
    hooks = {}
    for pair in checks.items(label, value, hook_names.MAX_STARTING_HOOKS):
        match pair:
            case [path, bytes(content)] if len(content) <= hook_names.MAX_COMPARED_BYTES:
                hooks[paths(label, [path], 1)[0]] = content
            case _:
                raise InvalidArgument(f"each of {label} needs a path, and a content of up to 1 MiB")
    return hooks


def layer_names(name: str, value: object) -> list[str]:
    given = checks.items(name, value, MAX_ADDED_LAYERS)
    return [checks.text("a layer's name", each) for each in given]


def step_keys(name: str, value: object) -> list[str]:
    return [checks.text("a step's key", each, 64) for each in checks.items(name, value, _MAX_STEPS)]


def layer_sizes(name: str, value: object) -> list[int]:
    given = checks.items("the image's layers", value, MAX_IMAGE_LAYERS)
    return [checks.integer("a layer's size", size, 0, MAX_OFFSET) for size in given]


def mount_point(name: str, value: object) -> str:
    """Check where a layer's files are to appear, and return that path in its normal form."""
    path = checks.text(name, value)
    if not path.startswith("/"):
        raise InvalidArgument(f"{name} must be an absolute path, not {path!r}")
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path.split("/")[1] in ("dev", "proc", "sys"):
        raise InvalidArgument(f"nothing at {path!r} could be seen, since a sandbox mounts over it")
    return path


def owner(name: str, value: object) -> tuple[int, int]:
    """Return the uid and the gid of `UID` or `UID:GID`. A uid alone stands for both."""
    uid, colon, gid = checks.user(name, value).partition(":")
    ids = (uid, gid if colon else uid)
    if not all(each.isascii() and each.isdigit() and int(each) <= MAX_OWNER_ID for each in ids):
        raise InvalidArgument(
            f"{name} must be UID or UID:GID, numbers up to {MAX_OWNER_ID}, not {value!r}"
        )
    return int(ids[0]), int(ids[1])


def console_input(name: str, value: object) -> bytes:
    data = checks.data(name, value)
    if len(data) > MAX_TYPED_BYTES:
        raise InvalidArgument(f"the console takes {MAX_TYPED_BYTES} bytes at a time")
    return data


def keys(name: str, value: object) -> list[str]:
    return [checks.text("a key", each, 32) for each in checks.items(name, value, _MAX_KEYS)]
