"""Recognises credentials in a request, so that they are secrets without being listed.

The node uses this to keep them out of what it stores. The SDK uses it to give them back to the node
when a sandbox with a key is replayed, since the node forgets them when the sandbox ends.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

MAX_BYTES = 128 << 10
"""The most that is searched of a variable. The kernel allows no longer one."""

_HINTS = "KEY|TOKEN|SECRET|PASS|PW|CRED|AUTH|BEARER|COOKIE|HEADERS|JWT|PAT|WEBHOOK"
_HINT = re.compile(_HINTS, re.IGNORECASE)
"""A quick test, which every name of a credential passes."""
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"\w*(PASSWORD|PASSWD|PASSPHRASE)S?|(SSH)?PASS|PWD|PW")
_CREDENTIAL = re.compile(
    r"\w*(TOKEN|SECRET|CREDENTIAL)S?|(API|ACCESS|SECRET|PRIVATE)?KEYS?"
    r"|AUTH|AUTHORIZATION|BEARER|COOKIE|CREDS|HEADERS|JWT|PAT|WEBHOOK"
)
# A name that ends with one of these says where a credential is, or how it is used.
_ABOUT_A_CREDENTIAL = re.compile(
    r"(FILE|PATH|DIR|NAME|USER|USERNAME|TYPE|METHOD|MODE|HELPER|PROVIDER|BACKEND|ENDPOINT|HOST"
    r"|DOMAIN|PORT|SOCK|URI|URL|ALGORITHM|PREFIX|LENGTH|SIZE|COUNT|LIMIT|TTL|TIMEOUT|EXPIRY)S?"
)
# These make a token one of a language model, and a key one of a table or a public one.
_OTHER_MEANING = re.compile(
    r"\b(MAX|MIN|NUM|BOS|EOS|PAD|UNK|SEP|MASK|STOP|SPECIAL)( \w+)* TOKENS?\b"
    r"|\b(PUBLIC|PUB|PRIMARY|FOREIGN|SORT|PARTITION|CACHE|ROUTING) KEYS?\b"
)
_SWITCH = re.compile(r"true|false|yes|no|on|off|none|null|auto|enabled?|disabled?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,9}(\.\d+)?[a-z]{0,2}")
_PATH = re.compile(r"(~|\.\.?)?(/[\w.-]+)+/?")
_PLACEHOLDER = re.compile(r"[$<{%*].*|\[secret .*", re.DOTALL)

_URL_USER = re.compile(r"://([^\s/?#:@'\"]{0,512})(?::([^\s/?#'\"]{1,2048}))?@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]{1,64})=([^\s&#'\"`\\]{1,2048})")
# The last group is a character that makes the value more than one plain word, as `(` or `$` does.
_ASSIGNMENT = re.compile(
    rf"(?<![\w-])(?=[A-Z0-9_]{{0,48}}(?:{_HINTS}))([A-Z][A-Z0-9_]{{0,63}})="
    r"['\"]?([\w./+=:@~-]{1,2048})([^\s'\";&|)]?)"
)
_MAX_MATCHES = 1024
"""The limit for each pattern in one text, so that no command can keep the node busy."""
_LEAST_TOKEN_LENGTH = 20


class Credential(NamedTuple):
    """A value that is to be treated as a secret."""

    name: str
    """What a log shows in its place: the variable's name, or one made like it."""
    value: str
    is_from_text: bool = False
    """Whether it was found in a command or a path, which an agent may have written."""


def _words(name: str) -> list[str]:
    return [word.upper() for word in _WORDS.findall(name)]


def is_credential(name: str, value: str) -> bool:
    """Tell whether a variable is named like a credential, and has a value that could be one."""
    words = _words(name) if _HINT.search(name) else []
    if name in ("PWD", "OLDPWD") or not words or _OTHER_MEANING.search(" ".join(words)):
        return False
    if _ABOUT_A_CREDENTIAL.fullmatch(words[-1]) and "WEBHOOK" not in words:
        return False
    if not value.strip() or _SWITCH.fullmatch(value) or value.startswith("[secret "):
        return False
    if any(_PASSWORD.fullmatch(word) for word in words):
        return value not in ("0", "1")
    # A key in base64 can start with a slash too, but it has capitals and no dot.
    is_path = _PATH.fullmatch(value) and ("." in value or value == value.lower())
    if is_path or _NUMBER.fullmatch(value):
        return False
    return any(_CREDENTIAL.fullmatch(word) for word in words)


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, ...]]:
    return (each.groups("") for each in itertools.islice(pattern.finditer(text), _MAX_MATCHES))


def passwords_in_urls(text: str) -> Iterator[str]:
    """Give each password in the text's URLs, as it is written there."""
    if "://" not in text:
        return
    for user, password in _matches(_URL_USER, text):
        if password and not _PLACEHOLDER.fullmatch(password):
            yield password
        # Git hosts take a token in the user's place.
        is_token = len(user) >= _LEAST_TOKEN_LENGTH and password in ("", "x-oauth-basic")
        if is_token and not _PLACEHOLDER.fullmatch(user):
            yield user
    for name, value in _matches(_URL_PARAMETER, text):
        if is_credential(name, value) and not _PLACEHOLDER.fullmatch(value):
            yield value


def without_passwords(text: str) -> str:
    """Give a text with the passwords in its URLs hidden."""
    for password in passwords_in_urls(text):
        for before, after in ((":", "@"), ("//", "@"), ("//", ":x-oauth-basic@"), ("=", "")):
            text = text.replace(before + password + after, f"{before}[secret URL_PASSWORD]{after}")
    return text


def _in_urls(name: str, text: str, *, is_from_text: bool) -> Iterator[Credential]:
    for password in passwords_in_urls(text):
        yield Credential(name, password, is_from_text)
        if (decoded := unquote(password)) != password and decoded.isprintable():
            yield Credential(name, decoded, is_from_text)


def _as_text(value: object) -> str:
    """Give "" for what is no text, which the request's own checks refuse."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _in_variable(name: str, value: str) -> Iterator[Credential]:
    if len(value) > MAX_BYTES:
        return
    label = re.sub(r"\W", "_", name[:64], flags=re.ASCII)
    if is_credential(name, value):
        yield Credential(label, value.strip())
        scheme, _, token = value.strip().partition(" ")
        if token and scheme.lower() in ("bearer", "basic", "token"):
            yield Credential(label, token)
    yield from _in_urls(f"{label}_PASSWORD", value, is_from_text=False)


def _in_text(text: str) -> Iterator[Credential]:
    yield from _in_urls("URL_PASSWORD", text, is_from_text=True)
    for name, value, more in _matches(_ASSIGNMENT, text):
        if not more and is_credential(name, value):
            yield Credential(name, value, is_from_text=True)


def _variables(name: object, value: object) -> list[tuple[object, object]]:
    """Give the names and values in an argument that holds variables or HTTP headers."""
    if name == "env" and isinstance(value, Mapping):
        return [*value.items()]
    if name == "headers" and isinstance(value, list | tuple):
        pairs = (each for each in value if isinstance(each, list | tuple) and len(each) == 2)
        return [(each[0], each[1]) for each in pairs]
    return []


def _search(items: Iterable[object], texts: list[str], found: list[Credential], depth: int) -> None:
    """Add the credentials in variables to `found`, and all other text to `texts`."""
    for item in items:
        if isinstance(item, (bytes, str)):
            texts.append(_as_text(item))
        elif isinstance(item, (list, tuple)) and depth:
            _search(item, texts, found, depth - 1)
        elif isinstance(item, (dict, Mapping)) and depth:
            for name, value in item.items():
                if name in ("env", "headers") and (variables := _variables(name, value)):
                    for variable, text in variables:
                        found += _in_variable(_as_text(variable), _as_text(text))
                elif name not in ("input", "files", "secrets", "run"):
                    _search([value], texts, found, depth - 1)


def find(arguments: object) -> list[Credential]:
    """Give the credentials in a request's arguments, which need not be valid ones.

    The content of files and of a command's input is not searched.
    """
    texts: list[str] = []
    found: list[Credential] = []
    _search([arguments], texts, found, depth=4)
    text = "\n".join(texts)
    if "=" in text or "://" in text:
        found += _in_text(text)
    return found
