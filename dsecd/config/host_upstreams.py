"""Asks the host's own package tools which upstream each kind of service should have."""

import ast
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree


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


def _settings_of_conda() -> dict[str, Any]:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    for command in (
        ("conda", "config", "--show", "channel_alias"),
        ("micromamba", "config", "list", "--all", "channel_alias"),
    ):
        alias = alias or next(iter(re.findall(r"https?://\S+", _output_of(*command))), None)
    return {"upstream": [alias]}


def _settings_of_cargo() -> dict[str, Any]:
    """Return the sparse registry that Cargo's settings put in the place of the public one."""
    file = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo", "config.toml")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        settings = tomllib.loads(file.read_text())
        name = settings["source"]["crates-io"]["replace-with"]
        index = settings["source"].get(name, {}).get("registry")
        index = index or settings["registries"][name]["index"]
        if index.startswith("sparse+"):
            return {"upstream": [index.removeprefix("sparse+")]}
    return {"upstream": []}


def _settings_of_maven() -> dict[str, Any]:
    """Return the first mirror of Central in Maven's settings."""
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for mirror in ElementTree.parse(Path.home() / ".m2/settings.xml").iterfind(".//{*}mirror"):
            mirrored = {each.strip() for each in mirror.findtext("{*}mirrorOf", "").split(",")}
            if mirrored & {"central", "*", "external:*"} and "!central" not in mirrored:
                return {"upstream": [mirror.findtext("{*}url", "").strip()]}
    return {"upstream": []}


SETTINGS: dict[str, Callable[[], dict[str, Any]]] = {
    "pypi": _settings_of_pip,
    "npm": _settings_of_npm,
    "go": _settings_of_go,
    "conda": _settings_of_conda,
    "cargo": _settings_of_cargo,
    "maven": _settings_of_maven,
    "apt": _settings_of_apt,
}
"""For each kind of service, a function that returns the host's settings for it. It blocks."""


def public_hosts(kind: str) -> list[str]:
    """Return the hosts of a kind's public registry, as far as the host's tools know them."""
    if kind == "pypi":
        program = "from pip._internal.models.index import PyPI as p; "
        program += "print(p.netloc, p.file_storage_domain)"
        said = _output_of(sys.executable, "-Pc", program) or _output_of("python3", "-Ic", program)
        return said.split()
    bare = ("env", "-i", f"PATH={os.environ.get('PATH', os.defpath)}", "HOME=/nonexistent")
    urls = (
        _output_of(*bare, "npm", "--globalconfig=/nonexistent/npmrc", "config", "get", "registry"),
        _output_of(*bare, "yarn", "--no-default-rc", "config", "get", "registry"),
    )
    return [*filter(None, (urllib.parse.urlsplit(each.strip()).hostname for each in urls))]
