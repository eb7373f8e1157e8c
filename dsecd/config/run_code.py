"""Checks the configuration's `run_code` table, which sets up the HTTP API for function calls."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from dsec.dsecd.core import certificates
from dsec.lazyfs.names import canonical_name
from libdsec import checks
from libdsec.errors import InvalidArgument
from libdsec.sockets import is_loopback

_SHORTEST_TOKEN = 16
_MAX_TOKENS = 64
_MAX_NAMES = 126
_DEFAULT_MAX_WAIT_S = 3600


@dataclass(frozen=True)
class RunCodeSettings:
    """The checked table. `docs/fncall.md` describes each key."""

    container_image: str
    address: tuple[str, int]
    token: list[str]
    """Any one of these admits a caller. With none, everyone is admitted."""
    layers: list[str]
    preload: list[str]
    cert_file: str | None
    key_file: str | None
    max_wait_s: float


def _names(key: str, given: object) -> list[str]:
    return [checks.text(key, name) for name in checks.items(key, given, _MAX_NAMES)]


def _image_name(key: str, given: object) -> str:
    name = checks.text(key, given)
    try:
        return canonical_name(name)
    except InvalidArgument as error:
        raise InvalidArgument(f"{key}: {error}") from None


def _tokens(key: str, given: object) -> list[str]:
    """Check one token or a list of them. No error quotes a value, since each is a secret."""
    if given is None:
        return []
    tokens: list[Any] = given if isinstance(given, list) else [given]
    are_sound = all(isinstance(each, str) and len(each) >= _SHORTEST_TOKEN for each in tokens)
    if not are_sound or not 1 <= len(tokens) <= _MAX_TOKENS:
        raise InvalidArgument(
            f"{key} must be text of {_SHORTEST_TOKEN} characters or more, "
            f"or a list of 1 to {_MAX_TOKENS} such texts"
        )
    return tokens


def checked(key: str, given: object) -> RunCodeSettings:
    """Check the table, whose name in the configuration is `key`."""
    fields = [field.name for field in dataclasses.fields(RunCodeSettings)]
    if not isinstance(given, dict) or not given.keys() <= set(fields):
        raise InvalidArgument(f"{key} must be a table with some of {', '.join(fields)}")

    address = checks.host_and_port(f"{key}.address", given.get("address", "127.0.0.1:8080"))
    tokens = _tokens(f"{key}.token", given.get("token"))
    if not tokens and not is_loopback(address[0]):
        raise InvalidArgument(f"{key}.address is not loopback, so {key}.token is needed")
    cert_file, key_file = given.get("cert_file"), given.get("key_file")
    certificates.check_settings(f"{key}.", address[0], cert_file, key_file)

    layers = _names(f"{key}.layers", given.get("layers", []))
    max_wait_s = given.get("max_wait_s", _DEFAULT_MAX_WAIT_S)
    return RunCodeSettings(
        container_image=_image_name(f"{key}.container_image", given.get("container_image")),
        address=address,
        token=tokens,
        layers=[_image_name(f"{key}.layers", name) for name in layers],
        preload=_names(f"{key}.preload", given.get("preload", [])),
        cert_file=cert_file,
        key_file=key_file,
        max_wait_s=checks.number(f"{key}.max_wait_s", max_wait_s, 0, checks.MAX_SECONDS),
    )
