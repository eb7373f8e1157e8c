"""Options that take NAME=VALUE."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _pairs(context: click.Context, option: click.Parameter, texts: list[str]) -> dict[str, str]:
    """Parse NAME=VALUE pairs. For `--env`, a bare NAME takes the caller's value, if it has one."""
    pairs = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if equals:
            pairs[name] = value
        elif option.name != "env":
            raise click.BadParameter(f"{text!r} is not NAME=VALUE")
        elif name in os.environ:
            pairs[name] = os.environ[name]
    return pairs


def pairs_option(*names: str, help: str) -> Callable[[F], F]:
    """Make an option that takes NAME=VALUE, may be repeated, and gives a dictionary."""
    return click.option(*names, multiple=True, callback=_pairs, metavar="NAME=VALUE", help=help)
