"""The configuration's `run_code` table."""

import ipaddress
from typing import NamedTuple

from libdsec import checks
from libdsec.errors import InvalidArgument

_LEAST_TOKEN = 16


class RunCodeSettings(NamedTuple):
    container_image: str
    address: tuple[str, int]
    token: str | None
    layers: list[str]
    preload: list[str]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked(key: str, given: object) -> RunCodeSettings:
    if not isinstance(given, dict) or not given.keys() <= {*RunCodeSettings._fields}:
        fields = ", ".join(RunCodeSettings._fields)
        raise InvalidArgument(f"{key} must be a table with some of {fields}")
    address = checks.host_and_port(f"{key}.address", given.get("address", "127.0.0.1:8080"))
    token = given.get("token")
    if token is None and not _is_loopback(address[0]):
        raise InvalidArgument(f"{key}.address is not loopback, so {key}.token is needed")
    if token is not None and not (isinstance(token, str) and len(token) >= _LEAST_TOKEN):
        raise InvalidArgument(f"{key}.token must be text of {_LEAST_TOKEN} characters or more")
    layers, preload = (
        [
            checks.text(f"{key}.{name}", x)
            for x in checks.items(f"{key}.{name}", given.get(name, []), 126)
        ]
        for name in ("layers", "preload")
    )
    image = checks.text(f"{key}.container_image", given.get("container_image"))
    return RunCodeSettings(image, address, token, layers, preload)
