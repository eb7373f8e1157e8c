"""Knows the named services, such as `pypi`, that network rules can open to a sandbox.

A service's upstream comes from the configuration, or else from the host's own package tools.
"""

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

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.config import apt_sources
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN, Service
from dsec.isolation.network.rules import SERVICE, Rules
from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported

BUILT_IN = ("pypi", "npm", "go", "apt")
WITH_PACKAGE_RULES = ("pypi", "npm", "go")
"""The kinds of service that can withhold packages."""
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
    "go": {"GOPROXY": "{url}"},
}
"""The variables that point a sandbox's tools at a service of each kind."""
# When a name lookup is refused, pip would go on trying for 8 s, and npm for 70.
_WHEN_OFF = {"pypi": {"PIP_RETRIES": "0"}, "npm": {"npm_config_fetch_retries": "0"}, "go": {}}


def _filled_in(variables: dict[str, str], service: str) -> dict[str, str]:
    """Return the variables with a service's `{url}` and `{host}` filled in."""
    host = service + SERVICE_DOMAIN
    return {
        key: text.replace("{url}", f"http://{host}").replace("{host}", host)
        for key, text in variables.items()
    }


def _url(name: str, value: object) -> str:
    url = checks.text(name, value).strip()
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?", url):
        raise InvalidArgument(f"{name} must be a URL that starts with http:// or https://")
    return url


def checked(key: str, value: object) -> dict[str, dict[str, Any]]:
    """Check the configuration's table of services, whose name is `key`, and fill in each kind."""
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
            if not (kind == "apt" and isinstance(urls, list) and urls):  # only apt takes several
                urls = [urls]
            given["upstream"] = [_url(f"{where}.upstream", each) for each in urls]
        checks.text_map(f"{where}.env", given.get("env", {}), 64, 4096)
        for field in {"token", "ca_file"} & given.keys():
            checks.text(f"{where}.{field}", given[field])
        if "proxy" in given:
            _url(f"{where}.proxy", given["proxy"])
    return value


def _output_of(*command: str) -> str:
    """Run a command on the host, and return its output, or nothing if it fails."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=60, cwd="/", stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def _settings_of_pip() -> dict[str, Any]:
    program = shutil.which("pip3") or shutil.which("pip")
    pip = [program] if program else [sys.executable, "-m", "pip"]
    listed = dict(re.findall(r"(?m)^(\S+)=('.*'|\".*\")$", _output_of(*pip, "config", "list")))
    settings = {
        name: ast.literal_eval(listed[f"{section}.{name}"])
        for section in ("global", "install", ":env:")
        for name in ("index-url", "cert", "proxy")
        if f"{section}.{name}" in listed
    }
    if "index-url" not in settings:  # only pip's help shows its default
        said = "".join(_output_of(*pip, "download", "--help").split())
        found = re.search(r"--index-url<url>.*?\(default:?(http[^)]+)\)", said)
        settings["index-url"] = found and found[1]
    return {
        "upstream": [settings["index-url"]],
        "ca_file": settings.get("cert"),
        "proxy": settings.get("proxy"),
    }


def _settings_of_npm() -> dict[str, Any]:
    said = _output_of("npm", "config", "get", "registry", "cafile", "https-proxy")
    settings = dict(re.findall(r"(?m)^([\w-]+)=(?!null$|undefined$)(.+)$", said))
    registry = settings.get("registry") or os.environ.get("NPM_CONFIG_REGISTRY")
    return {
        "upstream": [registry],
        "ca_file": settings.get("cafile"),
        "proxy": settings.get("https-proxy"),
    }


def _settings_of_go() -> dict[str, Any]:
    proxies = os.environ.get("GOPROXY") or _output_of("go", "env", "GOPROXY")
    return {"upstream": re.findall(r"https?://[^,|\s]+", proxies)[:1]}


def _settings_of_apt() -> dict[str, Any]:
    said = _output_of(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI) $(COMPONENT)"
    )
    components: dict[str, set[str]] = {}
    for url, *component in filter(None, map(str.split, said.splitlines())):
        components.setdefault(url, set()).update(component)
    proxy = re.search(r'(?mi)^Acquire::http::Proxy "(http.+)";', _output_of("apt-config", "dump"))
    return {"upstream": [*components], "components": components, "proxy": proxy and proxy[1]}


_HOST_SETTINGS = {
    "pypi": _settings_of_pip,
    "npm": _settings_of_npm,
    "go": _settings_of_go,
    "apt": _settings_of_apt,
}


class ServiceSettings:
    """The node's services. Each one's upstream is looked up when it is first needed."""

    def __init__(self, configured: Mapping[str, dict[str, Any]]) -> None:
        self._configured = {name: {"kind": name} for name in BUILT_IN} | {**configured}
        self._resolved: dict[str, Service | str] = {}
        """Each service that has been looked up, or a message that says why it has no upstream."""
        self.archives: dict[str, apt_sources.Archives] = {}
        """The upstreams of each apt service that has been looked up."""
        self._lock = trio.Lock()

    def kind_of(self, name: str) -> str:
        """Return a service's kind, or raise InvalidArgument if the node has no such service."""
        if name not in self._configured:
            raise InvalidArgument(
                f"network_rules names the service {name!r}, and this node has "
                f"{', '.join(self._configured)}; for a host of that name, end it with a dot"
            )
        return self._configured[name]["kind"]

    def variables(self, rules: Rules) -> dict[str, str]:
        """Return the environment variables for the package tools of a sandbox with these rules."""
        found: dict[str, str] = {}
        open_kinds = set()
        for name, rule in rules.services.items():
            if not rule:
                continue
            given: dict[str, Any] = self._configured.get(name, {})
            kind = given.get("kind", "")
            open_kinds.add(kind)
            found |= _filled_in(_VARIABLES.get(kind, {}) | given.get("env", {}), name)
        for kind in _WHEN_OFF.keys() - open_kinds:
            if kind in rules.services or not rules.opens_hosts:
                found |= _WHEN_OFF[kind]
            if kind in rules.services and rules.opens_everywhere:
                # Point the tool at the closed service, or it would go straight to its registry.
                found |= _filled_in(_VARIABLES[kind], kind)
        return found

    async def resolve(self, name: str) -> Service:
        """Return a service with its upstreams, or raise Unsupported if it has none."""
        if name not in self._resolved:
            async with self._lock:
                if name not in self._resolved:
                    try:
                        self._resolved[name] = await run_blocking(self._resolve, name)
                    except Unsupported as error:
                        self._resolved[name] = f"{error}, and restart the daemon"
        if isinstance(found := self._resolved[name], str):
            raise Unsupported(found)
        return found

    def _resolve(self, name: str) -> Service:
        """Complete a service's settings from the host's, and read its certificates. This blocks."""
        given: dict[str, Any] = self._configured[name]
        if "upstream" not in given:
            given = _HOST_SETTINGS[given["kind"]]() | given
        urls = [
            each
            for each in given["upstream"]
            if urllib.parse.urlsplit(each or "").scheme in ("http", "https")
        ]
        if not urls:
            raise Unsupported(
                f"the host's settings give no upstream for {name}; set services.{name}.upstream"
            )
        if given["kind"] == "apt":
            components = given.get("components", {})
            sources = [apt_sources.Source(x, frozenset(components.get(x, ()))) for x in urls]
            self.archives[name] = apt_sources.Archives(sources)
            urls = self.archives[name].urls
        ca_file = given.get("ca_file")
        try:
            certificates = ca_file and Path(ca_file).read_text("ascii", "ignore")
        except OSError as error:
            raise Unsupported(
                f"cannot read the certificates for {name} ({error}); mend that"
            ) from None
        return Service(
            kind=given["kind"],
            upstreams=urls,
            token=given.get("token"),
            certificates=certificates,
            proxy=given.get("proxy"),
        )
