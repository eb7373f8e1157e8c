"""Combines a create's arguments with its image's settings, as Docker does."""

import posixpath
from dataclasses import dataclass
from typing import NamedTuple

from dsec.dsecd.sandboxes.common_checks import variables_of
from dsec.lazyfs.store.catalog import Image
from libdsec import checks
from libdsec.errors import InvalidArgument

Command = str | list[str]
"""Shell text, or a program and its arguments."""


def checked_command(name: str, value: object) -> Command | None:
    if value is None or value is False:
        return None
    if isinstance(value, str):
        return checks.text(name, value, checks.MAX_WORD_BYTES)
    if not isinstance(value, list):
        raise InvalidArgument(f"{name} must be shell text or a list of words")
    return [checks.text(f"a word of {name}", word, checks.MAX_WORD_BYTES) for word in value]


def words_of(command: Command | None) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command or []


def _words_of_image(image: Image, setting: str) -> list[str]:
    return words_of(checked_command(f"the image's {setting}", image.config.get(setting)))


def _healthcheck_of(image: Image) -> list[str]:
    match image.config.get("Healthcheck"):
        case {"Test": ["CMD-SHELL", text]}:
            shell = _words_of_image(image, "Shell") or ["/bin/sh", "-c"]
            return words_of(checked_command("the image's health check", [*shell, text]))
        case {"Test": ["CMD", *argv]} if argv:
            return words_of(checked_command("the image's health check", argv))
    raise InvalidArgument(f"healthcheck is True, but {image.name} has no health check")


class Resolved(NamedTuple):
    """The settings that a new sandbox runs with."""

    user: str
    workdir: str
    environment: dict[str, str]
    main: Command | None
    healthcheck: Command | None


@dataclass(frozen=True, kw_only=True, slots=True)
class Overrides:
    """The run arguments that change an image's settings. An empty one leaves the image's."""

    user: str
    workdir: str
    env: dict[str, str]
    command: Command | None
    entrypoint: Command | bool | None
    """True stands for the image's own, which otherwise does not run."""
    healthcheck: Command | bool | None
    """True stands for the image's own here too."""

    def resolve(self, image: Image, hostname: str, *, has_fixed_layout: bool) -> Resolved:
        workdir = posixpath.join("/", image.config.get("WorkingDir") or "", self.workdir)
        environment = {"PYTHONHASHSEED": "0"} if has_fixed_layout else {}
        environment |= variables_of(image, hostname) | self.env
        check = self.healthcheck
        return Resolved(
            user=self.user or image.config.get("User") or "root",
            workdir=workdir.rstrip("/") or "/",
            environment=environment,
            healthcheck=_healthcheck_of(image) if isinstance(check, bool) else check,
            main=self._main(image),
        )

    def _main(self, image: Image) -> Command | None:
        """Return the main process's command. `command` gives the entry point its arguments."""
        if not self.entrypoint or self.entrypoint == [""]:
            return self.command
        if isinstance(self.entrypoint, str):
            return [self.entrypoint, *words_of(self.command)]
        if isinstance(self.entrypoint, list):
            return self.entrypoint + words_of(self.command)
        entrypoint = _words_of_image(image, "Entrypoint")
        default_arguments = _words_of_image(image, "Cmd")
        if entrypoint == [""]:
            entrypoint = []
        argv = entrypoint + (words_of(self.command) or default_arguments)
        if not argv:
            raise InvalidArgument(f"entrypoint is True, but {image.name} has nothing to run")
        return argv
