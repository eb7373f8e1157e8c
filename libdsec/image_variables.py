"""The variables in an image's settings, which the node and the builder both read and change."""

from collections.abc import Mapping
from typing import Any

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def variables_in(config: Mapping[str, Any]) -> dict[str, str]:
    pairs = (each.partition("=") for each in config.get("Env") or ())
    return {name: value for name, _, value in pairs}


def set_variables(config: dict[str, Any], variables: Mapping[str, str]) -> None:
    """Add variables to an image's settings, in place of any that have the same names."""
    merged = {**variables_in(config), **variables}
    config["Env"] = [f"{name}={value}" for name, value in merged.items()]
