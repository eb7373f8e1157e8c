"""Finds the proxy through which the node's traffic to the outside goes."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from libdsec import checks
from libdsec.errors import InvalidArgument

HOSTS_VARIABLES = Path("/etc/environment")
"""Where a host sets its proxy for logins. systemd does not give these to a service."""
_NAMES = ("http_proxy", "https_proxy", "no_proxy")
_MAX_EXCEPTIONS = 1024


def checked(key: str, value: object) -> str:
    url = checks.text(key, value).strip() if value != "" else ""
    if url and not re.fullmatch(r"http://([^/\s@]+@)?[\w.\[\]:-]+/?", url):
        raise InvalidArgument(f'{key} must be http://HOST:PORT, or "" for none')
    return url


def checked_exceptions(key: str, value: object) -> list[str]:
    return [checks.text(key, each).strip() for each in checks.items(key, value, _MAX_EXCEPTIONS)]


def _of_the_host() -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError):
        text = HOSTS_VARIABLES.read_text(errors="replace")
        for name, value in re.findall(r"(?m)^(?:export )?(\w+)=(.*?)\s*$", text):
            found[name] = value.strip("\"'")
    for variables in (os.environ, found):
        given = {name: variables.get(name) or variables.get(name.upper(), "") for name in _NAMES}
        if given["http_proxy"] or given["https_proxy"]:
            return given
    return dict.fromkeys(_NAMES, "")


def variables(proxy: str | None, no_proxy: Sequence[str] | None) -> dict[str, str]:
    """Return the variables that give a program the configured proxy, or else the host's own."""
    chosen = _of_the_host()
    if proxy is not None:
        chosen |= {"http_proxy": proxy, "https_proxy": proxy}
    if no_proxy is not None:
        chosen["no_proxy"] = ",".join(no_proxy)
    return chosen | {name.upper(): value for name, value in chosen.items()}
