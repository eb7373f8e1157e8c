"""Which named services there are, and their upstreams: by the configuration, or else the host's."""

import ast
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.gateway.shared import SERVICE_DOMAIN, Service
from dsec.isolation.network.rules import SERVICE, Rules
from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported

BUILT_IN = ("pypi", "npm", "apt")
_FIELDS = ("kind", "upstream", "env", "token", "ca_file", "proxy")
_VARIABLES = {
    "pypi": {
        "PIP_INDEX_URL": "{url}/simple/",
        "PIP_TRUSTED_HOST": "{host}",
        "PIP_DEFAULT_TIMEOUT": "180",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_DEFAULT_INDEX": "{url}/simple/",
    },
    "npm": {
        "npm_config_registry": "{url}/",
        "npm_config_audit": "false",
        "npm_config_update_notifier": "false",
        "YARN_REGISTRY": "{url}/",
    },
}
# Refused a name, pip would go on trying for 8 s, and npm for 70.
_WHEN_OFF = {"pypi": {"PIP_RETRIES": "0"}, "npm": {"npm_config_fetch_retries": "0"}}


def _filled_in(variables: dict[str, str], service: str) -> dict[str, str]:
    host = service + SERVICE_DOMAIN
    return {
        key: text.replace("{url}", f"http://{host}").replace("{host}", host)
        for key, text in variables.items()
    }


def _url(name: str, value: object) -> str:
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url := checks.text(name, value).strip()):
        raise InvalidArgument(f"{name} must be a URL that starts with http:// or https://")
    return url


def checked(key: str, value: object) -> dict[str, dict[str, Any]]:
    """The configuration's table."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{key} must be tables, such as [{key}.pypi]")
    for name, given in value.items():
        where = f"{key}.{name}"
        if not SERVICE.fullmatch(name):
            raise InvalidArgument(f"{where}: a name takes lower-case letters, digits and dashes")
        if not isinstance(given, dict) or not given.keys() <= {*_FIELDS}:
            raise InvalidArgument(f"{where} must be a table with some of {', '.join(_FIELDS)}")
        kind = given.setdefault("kind", name if name in BUILT_IN else "http")
        checks.choice(f"{where}.kind", kind, (*BUILT_IN, "http"))
        if "upstream" in given or kind == "http":
            urls = given.get("upstream")
            urls = urls if isinstance(urls, list) and urls and kind == "apt" else [urls]
            given["upstream"] = [_url(f"{where}.upstream", each) for each in urls]
        checks.text_map(f"{where}.env", given.get("env", {}), 64, 4096)
        for field in {"token", "ca_file"} & given.keys():
            checks.text(f"{where}.{field}", given[field])
        if "proxy" in given:
            _url(f"{where}.proxy", given["proxy"])
    return value


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=60, cwd="/", stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def _of_pip() -> dict[str, Any]:
    program = shutil.which("pip3") or shutil.which("pip")
    pip = [program] if program else [sys.executable, "-m", "pip"]
    listed = dict(re.findall(r"(?m)^(\S+)=('.*'|\".*\")$", _ask(*pip, "config", "list")))
    settings = {
        name: ast.literal_eval(listed[f"{section}.{name}"])
        for section in ("global", "install", ":env:")
        for name in ("index-url", "cert", "proxy")
        if f"{section}.{name}" in listed
    }
    if "index-url" not in settings:  # only its help says what pip then takes
        said = "".join(_ask(*pip, "download", "--help").split())
        found = re.search(r"--index-url<url>.*?\(default:?(http[^)]+)\)", said)
        settings["index-url"] = found and found[1]
    return {
        "upstream": [settings["index-url"]],
        "ca_file": settings.get("cert"),
        "proxy": settings.get("proxy"),
    }


def _of_npm() -> dict[str, Any]:
    said = _ask("npm", "config", "get", "registry", "cafile", "https-proxy")
    settings = dict(re.findall(r"(?m)^([\w-]+)=(?!null$|undefined$)(.+)$", said))
    registry = settings.get("registry") or os.environ.get("NPM_CONFIG_REGISTRY")
    return {
        "upstream": [registry],
        "ca_file": settings.get("cafile"),
        "proxy": settings.get("https-proxy"),
    }


def _of_apt() -> dict[str, Any]:
    urls = _ask("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    proxy = re.search(r'(?mi)^Acquire::http::Proxy "(http.+)";', _ask("apt-config", "dump"))
    return {"upstream": [*dict.fromkeys(urls)], "proxy": proxy and proxy[1]}


class ServiceSettings:
    def __init__(self, configured: Mapping[str, dict[str, Any]]) -> None:
        self._configured = {name: {"kind": name} for name in BUILT_IN} | {**configured}
        self._settled: dict[str, Service | str] = {}
        """Or why it has no upstream."""
        self._turn = trio.Lock()

    def kind_of(self, name: str) -> str:
        if name not in self._configured:
            raise InvalidArgument(
                f"network_rules names the service {name!r}, and this node has "
                f"{', '.join(self._configured)}; for a host of that name, end it with a dot"
            )
        return self._configured[name]["kind"]

    def variables(self, rules: Rules) -> dict[str, str]:
        found, kinds = dict[str, str](), set()
        for name in (name for name, rule in rules.services.items() if rule):
            given: dict[str, Any] = self._configured.get(name, {})
            kinds.add(kind := given.get("kind", ""))
            found |= _filled_in(_VARIABLES.get(kind, {}) | given.get("env", {}), name)
        for kind in _WHEN_OFF.keys() - kinds:
            if kind in rules.services or not rules.opens_hosts:
                found |= _WHEN_OFF[kind]
            if kind in rules.services and rules.opens_everywhere:  # or it would go round us
                found |= _filled_in(_VARIABLES[kind], kind)
        return found

    async def settled(self, name: str) -> Service:
        if name not in self._settled:
            async with self._turn:
                if name not in self._settled:
                    try:
                        self._settled[name] = await trio.to_thread.run_sync(self._settle, name)
                    except Unsupported as error:
                        self._settled[name] = f"{error}, and restart the daemon"
        if isinstance(found := self._settled[name], str):
            raise Unsupported(found)
        return found

    def _settle(self, name: str) -> Service:
        """It blocks."""
        given: dict[str, Any] = self._configured[name]
        if "upstream" not in given:
            given = {"pypi": _of_pip, "npm": _of_npm, "apt": _of_apt}[given["kind"]]() | given
        urls = [
            each
            for each in given["upstream"]
            if urllib.parse.urlsplit(each or "").scheme in ("http", "https")
        ]
        if not urls:
            raise Unsupported(
                f"the host's settings give no upstream for {name}; set services.{name}.upstream"
            )
        try:
            certificates = given.get("ca_file") and Path(given["ca_file"]).read_text(
                "ascii", "ignore"
            )
        except OSError as error:
            raise Unsupported(
                f"cannot read the certificates for {name} ({error}); mend that"
            ) from None
        return Service(given["kind"], urls, given.get("token"), certificates, given.get("proxy"))
