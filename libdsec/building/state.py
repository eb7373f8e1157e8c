"""The state of one stage as it is built, and the instructions that change only its settings."""

import copy
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from libdsec.building import words
from libdsec.building.dockerfile import Instruction, json_words
from libdsec.errors import InvalidArgument
from libdsec.image_variables import set_variables, variables_in

_MAX_EXPANDED_LENGTH = 4 << 20
_MAX_PORTS = 1 << 17
_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_DURATION_PART = r"(\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})(ns|us|ms|s|m|h)"
_PORTS = re.compile(r"(?:.*:)?(\d{1,5})(?:-(\d{1,5}))?(?:/(tcp|udp|sctp))?")


def _nanoseconds(text: str) -> int:
    if not re.fullmatch(f"0|(?:{_DURATION_PART})+", text):
        raise InvalidArgument(f"{text[:100]!r} is not a duration, such as 1m30s")
    parts = re.findall(_DURATION_PART, text)
    return round(sum(float(number) * _NANOSECONDS[unit] for number, unit in parts))


@dataclass
class State:
    """A stage's files, which are an image in the store, with its settings and its arguments."""

    image: str
    config: dict[str, Any]
    escape: str
    arguments: dict[str, str] = field(default_factory=dict)
    has_own_command: bool = False
    expanded_length: int = 0

    def for_next_stage(self) -> "State":
        return State(self.image, copy.deepcopy(self.config), self.escape, dict(self.arguments))

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | variables_in(self.config)

    @property
    def workdir(self) -> str:
        return posixpath.join("/", self.config.get("WorkingDir") or "")

    @property
    def shell(self) -> list[str]:
        return self.config.get("Shell") or ["/bin/sh", "-c"]

    def expand(self, word: str) -> str:
        expanded = words.expand(word, self.escape, self.variables if "$" in word else {})
        self.expanded_length += len(expanded)
        if self.expanded_length > _MAX_EXPANDED_LENGTH:
            raise InvalidArgument(f"a stage's words come to over {_MAX_EXPANDED_LENGTH} characters")
        return expanded

    def words(self, text: str) -> list[str]:
        """Return the words of some text, which may be a JSON array, with variables filled in."""
        given = json_words(text)
        return [*map(self.expand, words.split_words(text, self.escape) if given is None else given)]

    def is_on(self, instruction: Instruction, flag: str, *, default: bool = False) -> bool:
        value = instruction.flag(flag)
        if value is not None and value.lower() not in ("true", "false"):
            raise InvalidArgument(f"--{flag} takes true or false")
        return default if value is None else value.lower() == "true"

    def whole_path(self, path: str) -> str:
        """Return a path that may be relative to the working directory in its normal form."""
        return posixpath.normpath("/" + posixpath.join(self.workdir, path).lstrip("/"))

    def declare(
        self, instruction: Instruction, given: Mapping[str, str], outer: Mapping[str, str]
    ) -> None:
        """Apply an ARG. `given` are the build's arguments, and `outer` those before any stage."""
        for word in words.split_words(instruction.text, self.escape):
            name, equals, default = word.partition("=")
            if not name:
                raise InvalidArgument("an ARG needs a name")
            if name in given:
                self.arguments[name] = given[name]
            elif equals:
                self.arguments[name] = self.expand(default)
            elif name in outer:
                self.arguments[name] = outer[name]

    def _pairs(self, instruction: Instruction) -> dict[str, str]:
        """Read `NAME=VALUE ...`, or the older `NAME VALUE`."""
        found = words.split_words(instruction.text, self.escape)
        if "=" not in found[0] and len(found) > 1:
            pairs = [(found[0], "=", instruction.text.removeprefix(found[0]).strip())]
        else:
            pairs = [word.partition("=") for word in found]
        if not all(name and equals for name, equals, _ in pairs):
            raise InvalidArgument(f"write {instruction.name} NAME=VALUE")
        return {self.expand(name): self.expand(value) for name, _, value in pairs}

    def _command(self, instruction: Instruction) -> list[str]:
        given = instruction.json_words
        if given is None:
            return [*self.shell, instruction.text] if instruction.text else []
        return given

    def _ports(self, text: str) -> list[str]:
        ports = []
        for word in " ".join(self.words(text)).lower().split():
            found = _PORTS.fullmatch(word)
            if not found or not int(found[1]) <= int(found[2] or found[1]) < 1 << 16:
                raise InvalidArgument(f"{word[:100]!r} is not a port, such as 80 or 53/udp")
            numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
            ports += [f"{number}/{found[3] or 'tcp'}" for number in numbers]
            if len(ports) > _MAX_PORTS:
                raise InvalidArgument(f"one EXPOSE can have {_MAX_PORTS} ports")
        return ports

    def _healthcheck(self, instruction: Instruction) -> dict[str, Any]:
        kind, *rest = instruction.text.split(None, 1)
        if kind.upper() == "NONE" and not rest:
            return {"Test": ["NONE"]}
        if kind.upper() != "CMD" or not rest:
            raise InvalidArgument("write HEALTHCHECK CMD COMMAND, or HEALTHCHECK NONE")
        argv = json_words(rest[0])
        check: dict[str, Any] = {"Test": ["CMD", *argv] if argv else ["CMD-SHELL", rest[0]]}
        for name, value in instruction.flags:
            if name == "retries" and not re.fullmatch("[0-9]{1,9}", value):
                raise InvalidArgument("--retries takes a number")
            if number := int(value) if name == "retries" else _nanoseconds(value):
                check[name.title().replace("-", "")] = number
        return check

    def _add(self, setting: str, entries: Mapping[str, object]) -> None:
        self.config[setting] = {**(self.config.get(setting) or {}), **entries}

    def apply(self, instruction: Instruction) -> None:
        """Apply an instruction that changes no file. A MAINTAINER has no setting."""
        config, text = self.config, instruction.text
        match instruction.name:
            case "ENV":
                set_variables(config, self._pairs(instruction))
            case "LABEL":
                self._add("Labels", self._pairs(instruction))
            case "EXPOSE":
                self._add("ExposedPorts", {port: {} for port in self._ports(text)})
            case "VOLUME":
                self._add("Volumes", {path: {} for path in self.words(text)})
            case "USER":
                config["User"] = self.expand(text)
            case "STOPSIGNAL":
                config["StopSignal"] = self.expand(text)
            case "HEALTHCHECK":
                config["Healthcheck"] = self._healthcheck(instruction)
            case "ONBUILD":
                config["OnBuild"] = [*config.get("OnBuild", ()), text + instruction.heredoc_text]
            case "CMD":
                config["Cmd"] = self._command(instruction)
                self.has_own_command = True
            case "ENTRYPOINT":
                config["Entrypoint"] = self._command(instruction)
                if not self.has_own_command:
                    config.pop("Cmd", None)
            case "SHELL":
                if not instruction.json_words:
                    raise InvalidArgument('SHELL takes a JSON array, such as ["bash", "-c"]')
                config["Shell"] = instruction.json_words
