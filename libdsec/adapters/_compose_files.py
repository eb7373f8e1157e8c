"""Reads Docker Compose files, fills in their variables, and merges one over another."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from libdsec.errors import InvalidArgument, NotFound, Unsupported

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
# Its groups are: `$$`, a bare name, a name in braces, that name's operator, and a malformed `${`.
_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(:?[-?+]|(?=\}))|(\{))", re.ASCII)
_MAPS_OR_LISTS = ("environment", "args", "networks", "depends_on")
_ONE_OR_MANY = ("env_file", "dns", "gpus", "devices")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "$": "$$", '"': '"', "\\": "\\"}
_REPLACED_WHOLE = ("command", "entrypoint", "test")


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise InvalidArgument(f"{path} is over {MAX_BYTES} bytes")
        return data.decode("utf-8-sig")
    except FileNotFoundError:
        raise NotFound(f"there is no file {str(path)!r}") from None
    except (OSError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"cannot read {path}: {error}") from None


def _closing_brace(text: str, start: int) -> int:
    """Return the index of the brace that closes the one opened just before `start`."""
    depth = 1
    for at in range(start, len(text)):
        if text[at] == "{":
            depth += 1
        elif text[at] == "}":
            depth -= 1
        if depth == 0:
            return at
    raise InvalidArgument(f"{text[:200]!r} has a ${{ with no }}")


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fill in `$NAME`, `${NAME}` and forms such as `${NAME:-default}`, as Compose does."""
    pieces = []
    at = 0
    while found := _VARIABLE.search(text, at):
        dollar, bare, name, operator, malformed = found.groups()
        if malformed:
            raise InvalidArgument(f"{text[:200]!r} has a malformed variable; write $$ for a $")
        pieces.append(text[at : found.start()])
        at = found.end()
        value = dollar or variables.get(bare or name, "")
        if name:
            end = _closing_brace(text, at)
            word = text[at:end]
            at = end + 1
            is_set = bool(value) if operator.startswith(":") else name in variables
            if operator.endswith("?") and not is_set:
                raise InvalidArgument(f"the variable {name} is not set: {word}")
            if operator.endswith("+" if is_set else "-"):
                value = interpolate(word, variables)
        pieces.append(value)
    return "".join(pieces) + text[at:]


def read_variables(path: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of an env file. Each value must be on one line."""
    found: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, _read(path).split("\n")), 1):
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if not line or line.startswith("#") or (not equals and name not in variables):
            continue
        if not equals:
            found[name] = variables[name]
        elif quoted := re.fullmatch(r"'([^']*)'\s*(?:#.*)?", value):
            found[name] = quoted[1]
        elif quoted := re.fullmatch(r'"((?:[^"\\]|\\.)*)"\s*(?:#.*)?', value):
            plain = re.sub(r"\\(.)", lambda x: _ESCAPES.get(x[1], x[0]), quoted[1])
            found[name] = interpolate(plain, {**found, **variables})
        elif value.startswith(("'", '"')):
            raise InvalidArgument(f"{path}, line {number}: a quoted value must end on its line")
        else:
            found[name] = interpolate(re.split(r"\s+#", value)[0], {**found, **variables})
    return found


def is_on(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "on", "y")


def refuse_unknown_keys(where: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    """Raise `Unsupported` for a key that is not `known`, unless it is an extension or is off."""
    for key, value in given.items():
        is_off = value in (None, [], {}) or str(value).lower() == "false"
        if key not in known and not key.startswith("x-") and not is_off:
            raise Unsupported(f"DSec cannot honour `{key}` in {where}")


def listed(value: Any) -> list[Any]:
    """Return a list for a value that may be a list, a single item or absent."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def as_map(value: Any) -> dict[str, Any]:
    """Return a map for either of Compose's spellings: a map, or a list of NAME or NAME=VALUE."""
    if isinstance(value, list):
        pairs = (str(each).partition("=") for each in value)
        return {name: item if equals else None for name, equals, item in pairs}
    return dict(value or {})


def hosts_of(value: Any) -> dict[str, list[str]]:
    """Return each name's addresses, for either spelling of `extra_hosts`."""
    if isinstance(value, dict):
        return {name: listed(addresses) for name, addresses in value.items()}
    found: dict[str, list[str]] = {}
    for each in listed(value):
        name, *address = re.split("[=:]", str(each), maxsplit=1)
        found.setdefault(name, []).append("".join(address))
    return found


def filled(document: Any, variables: Mapping[str, str] | None) -> Any:
    """Return a copy of a document, with any `variables` in its values filled in."""
    budget = iter(range(MAX_VALUES))  # YAML's aliases can make a short file huge

    def fill(value: Any) -> Any:
        if next(budget, None) is None:
            raise InvalidArgument(f"a compose file may have {MAX_VALUES} values")
        if isinstance(value, dict):
            return {str(key): fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(fill, value)]
        if isinstance(value, str) and variables is not None:
            return interpolate(value, variables)
        return value

    return fill(document)


class _Loader(yaml.BaseLoader):
    """A YAML loader that keeps scalars as text, and supports merge keys (`<<`).

    YAML 1.1's usual typing would change values such as `no`, `022` and `22:22`.
    """

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        own = super().construct_mapping(node, deep)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            own = own | {key: item for key, item in base.items() if key not in own}
        return dict(own)

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if node.tag.startswith("!"):
            raise ValueError(f"the tag {node.tag} is not supported")
        is_null = node.value in ("", "~", "null") and not getattr(node, "style", None)
        return None if is_null else super().construct_object(node, deep)


def read_document(path: Path, variables: Mapping[str, str]) -> dict[str, Any]:
    """Read a compose file, and fill in its variables."""
    try:
        document = filled(yaml.load(_read(path), _Loader), variables)
    except (yaml.YAMLError, RecursionError, ValueError, AttributeError) as error:
        raise InvalidArgument(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict):
        raise InvalidArgument(f"{path} is not a compose file: it must be a map, with `services`")
    return document


def merged(lower: Any, upper: Any, key: str = "") -> Any:
    """Merge `upper` over `lower` as Compose merges two files. `key` is where both values lie."""
    if lower is None or upper is None:
        return lower if upper is None else upper
    if key == "build":
        lower, upper = ({"context": x} if isinstance(x, str) else x for x in (lower, upper))
    if key in _ONE_OR_MANY:
        lower, upper = listed(lower), listed(upper)
        return [each for each in lower if each not in upper] + upper
    if key == "extra_hosts":
        return hosts_of(lower) | hosts_of(upper)
    if key in _MAPS_OR_LISTS:
        lower, upper = (as_map(x) if isinstance(x, list) else x for x in (lower, upper))
    if isinstance(lower, dict) and isinstance(upper, dict):
        return {name: merged(lower.get(name), upper.get(name), name) for name in lower | upper}
    if isinstance(lower, list) and isinstance(upper, list) and key not in _REPLACED_WHOLE:
        return lower + upper
    return upper
