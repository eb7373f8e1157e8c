"""Points the package tools in a sandbox at the node's services, by variables and by files."""

import string
from collections.abc import Mapping, Sequence

from dsec.dsecd.gateway.shared import SERVICE_DOMAIN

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
        "pnpm_config_registry": "{url}/",
        "YARN_REGISTRY": "{url}/",
        "YARN_NPM_REGISTRY_SERVER": "{url}",
        "YARN_UNSAFE_HTTP_WHITELIST": "{host}",
    },
    "go": {"GOPROXY": "{url}"},
    "conda": {"CONDA_CHANNEL_ALIAS": "{url}", "MAMBA_CHANNEL_ALIAS": "{url}"},
}
"""The variables that point a sandbox's tools at a service of each kind."""

WHEN_OFF = {
    "pypi": {"PIP_RETRIES": "0", "UV_HTTP_RETRIES": "0"},
    "npm": {"npm_config_fetch_retries": "0", "YARN_HTTP_RETRY": "0"},
    "go": {},
    "conda": {"CONDA_REMOTE_MAX_RETRIES": "0", "MAMBA_REMOTE_MAX_RETRIES": "0"},
    "cargo": {"CARGO_NET_RETRY": "0"},
    "maven": {},
}
"""When a name lookup is refused, pip would go on trying for 8 s, and npm for 70."""

SETTINGS_DIRECTORY = "/dev/.dsec"
"""The files for tools that variables alone cannot redirect. It is in memory, and in no snapshot."""

_AUTHORITY = "authority.pem"
_CARGO_BY_PROXY = {
    "CARGO_HTTP_PROXY": "{url}:80",
    "CARGO_HTTP_CAINFO": f"{SETTINGS_DIRECTORY}/{_AUTHORITY}",
    "CARGO_REGISTRIES_CRATES_IO_PROTOCOL": "sparse",
}
"""These would cut Cargo off from any other host. So beside those, a file replaces its source."""
_FILES = {
    "cargo": {
        "cargo.toml": (
            '[source.crates-io]\nreplace-with = "dsec"\n[source.dsec]\nregistry = "sparse+{url}/"\n'
        ),
    },
    "maven": {
        # With this id, what the local repository has from Central still counts as Central's.
        "maven.xml": (
            "<settings><mirrors><mirror><id>central</id><mirrorOf>central</mirrorOf>"
            "<url>{url}</url></mirror></mirrors></settings>\n"
        ),
        "mavenrc": f'set -- --global-settings {SETTINGS_DIRECTORY}/maven.xml "$@"\n',
    },
}
LINKS = {"cargo.toml": "/.cargo/config.toml", "mavenrc": "/etc/mavenrc"}
"""Where a tool looks for one of those files. A link leads from there, unless the place is taken."""


def filled_in(texts: Mapping[str, str], service: str) -> dict[str, str]:
    """Return some variables or files with a service's `{url}` and `{host}` filled in."""
    host = service + SERVICE_DOMAIN
    return {
        key: text.replace("{url}", f"http://{host}").replace("{host}", host)
        for key, text in texts.items()
    }


def _authority() -> str:
    from dsec.dsecd.gateway import certificates  # late, since it is slow to import

    return certificates.authority()


def variables(kind: str, service: str, *, opens_other_hosts: bool) -> dict[str, str]:
    """Return the variables that point a sandbox's tools at a service."""
    if kind == "cargo" and not opens_other_hosts:
        return filled_in(_CARGO_BY_PROXY, service)
    return filled_in(_VARIABLES.get(kind, {}), service)


def files(kind: str, service: str, *, opens_other_hosts: bool) -> dict[str, str]:
    """Return the files that belong in `SETTINGS_DIRECTORY` for a service, by name."""
    if kind == "pypi" or (kind == "cargo" and not opens_other_hosts):
        return {_AUTHORITY: _authority()}
    return filled_in(_FILES.get(kind, {}), service)


def for_lock_hosts(
    kind: str, service: str, hosts: Sequence[str], *, opens_other_hosts: bool
) -> dict[str, str]:
    """Return the variables that let tools take the gateway's certificate for these hosts."""
    if kind == "pypi":
        found = {
            "UV_INSECURE_HOST": " ".join(hosts),
            "PIP_TRUSTED_HOST": " ".join([service + SERVICE_DOMAIN, *hosts]),
        }
        for letter, host in zip(string.ascii_uppercase, hosts, strict=False):  # no digit is allowed
            found[f"POETRY_REPOSITORIES_DSEC{letter}_URL"] = f"https://{host}/"
            found[f"POETRY_CERTIFICATES_DSEC{letter}_CERT"] = f"{SETTINGS_DIRECTORY}/{_AUTHORITY}"
        return found
    # The settings of these tools apply to all hosts.
    if kind == "npm" and not opens_other_hosts:
        return {"npm_config_ca": _authority(), "YARN_ENABLE_STRICT_SSL": "false"}
    return {}
