"""Parses a Dockerfile into its stages and instructions. Variables are left as they are."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from libdsec.building.words import split_words, unquote
from libdsec.errors import DSecError, InvalidArgument, Unsupported

MAX_BYTES = 1 << 20
MAX_INSTRUCTIONS = 1000

_COPY_FLAGS = {"chown", "chmod", "link", "exclude"}
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {*_COPY_FLAGS, "from", "parents"},
    "ADD": {*_COPY_FLAGS, "checksum", "unpack"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_INSTRUCTIONS = {
    *_FLAGS,
    *("ARG", "CMD", "ENTRYPOINT", "ENV", "EXPOSE", "LABEL", "MAINTAINER", "ONBUILD", "SHELL"),
    *("STOPSIGNAL", "USER", "VOLUME", "WORKDIR"),
}
_WITH_HEREDOCS = ("RUN", "COPY", "ADD")
_NOT_AFTER_ONBUILD = ("ONBUILD", "FROM", "MAINTAINER")
_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(\S.*)", re.IGNORECASE)
_OWN_SYNTAX = re.compile(r"(docker\.io/)?docker/dockerfile(-upstream)?([:@].*)?")
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:"[^"]*"|'[^']*'|\S)*))?(?:\s+|$)""")
# Only the last alternative has groups. The others pass over text in which `<<` starts nothing.
_HEREDOC = re.compile(
    r"""\$\(\([^()]*\)\)|'[^']*'|"(?:\\.|[^"\\])*"|\\.|"""
    r"""(?<!\S)\d*<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|[^\s<'"])+)(?!\S)"""
)
_STAGE_NAME = re.compile(r"[a-z][a-z0-9_.-]*")


@dataclass(frozen=True)
class Heredoc:
    """One here-document of an instruction."""

    marker: str
    """The text that starts it on the instruction's line, such as `<<-EOF`."""
    name: str
    body: str
    """Its lines as they stand in the file."""
    strips_tabs: bool
    is_quoted: bool

    @property
    def content(self) -> str:
        return re.sub(r"(?m)^\t+", "", self.body) if self.strips_tabs else self.body


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continuation lines joined."""

    line: int
    name: str
    flags: list[tuple[str, str]]
    text: str
    """What follows the flags."""
    source: str
    """The whole instruction, without its here-documents."""
    heredocs: list[Heredoc]

    def flag(self, name: str) -> str | None:
        return dict(self.flags).get(name)

    def all_flags(self, name: str) -> list[str]:
        return [value for each, value in self.flags if each == name]

    @property
    def json_words(self) -> list[str] | None:
        """Its arguments, if they are in the form of a JSON array."""
        return json_words(self.text)

    @property
    def heredoc_text(self) -> str:
        """The lines that follow it in the file, down to the end of its last here-document."""
        return "".join(f"\n{each.body}{each.name}" for each in self.heredocs)


@dataclass(frozen=True)
class Stage:
    """A FROM instruction, and those that follow it."""

    start: Instruction
    base: str
    name: str | None
    instructions: list[Instruction] = field(default_factory=list)


@dataclass(frozen=True)
class Dockerfile:
    """A whole file. `arguments` are the ARG instructions before its first stage."""

    escape: str
    arguments: list[Instruction]
    stages: list[Stage]


def json_words(text: str) -> list[str] | None:
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("[") and isinstance(words := json.loads(text), list):
            if not all(isinstance(word, str) for word in words):
                raise InvalidArgument("a JSON array may hold only strings")
            if re.search("[\0\ud800-\udc7f\udd00-\udfff]", "".join(words)):
                raise InvalidArgument("a JSON array holds a NUL, or half of a character")
            return words
    return None


@contextlib.contextmanager
def at_line(line: int) -> Iterator[None]:
    """Put a line's number before the message of an error in the block, unless it has one."""
    try:
        yield
    except DSecError as error:
        if not str(error).startswith("line "):
            error.args = (f"line {line}: {error}",)
        raise


class _Lines:
    """Reads instructions from the lines of a file."""

    def __init__(self, lines: list[str], escape: str) -> None:
        self._lines = enumerate(lines, 1)
        self._escape = escape

    def _next_with_content(self) -> tuple[int, str] | None:
        for number, line in self._lines:
            if line.strip() and not line.lstrip().startswith("#"):
                return number, line
        return None

    def _join(self, line: str) -> str:
        """Return a line with those that continue it."""
        pieces = []
        while (bare := line.rstrip(" \t")).endswith(self._escape):
            if bare.endswith(2 * self._escape):
                break
            pieces.append(bare[:-1])
            _, line = self._next_with_content() or (0, "")
        return "".join([*pieces, line]).strip()

    def _heredoc(self, start: re.Match[str]) -> Heredoc:
        strips_tabs = bool(start[1])
        name = unquote(start[2], "\\")
        body: list[str] = []
        for _, line in self._lines:
            if (line.lstrip("\t") if strips_tabs else line) == name:
                return Heredoc(start[0], name, "".join(body), strips_tabs, name != start[2])
            body.append(f"{line}\n")
        raise InvalidArgument(f"the here-document {name[:100]!r} has no end")

    def _instruction(self, number: int, source: str) -> Instruction:
        name, *rest = source.split(None, 1) or [""]
        name, text = name.upper(), "".join(rest)
        if name not in _INSTRUCTIONS:
            raise InvalidArgument(f"{name[:100]!r} is not an instruction")
        flags = []
        while name in _FLAGS and (found := _FLAG.match(text)):
            if found[1] not in _FLAGS[name]:
                raise Unsupported(f"DSec cannot honour {name} --{found[1]}")
            flags.append((found[1], "true" if found[2] is None else found[2]))
            text = text[found.end() :]
        if not text and name not in ("CMD", "ENTRYPOINT"):
            raise InvalidArgument(f"{name} needs an argument")
        heredocs = []
        if name == "ONBUILD":
            if text.split()[0].upper() in _NOT_AFTER_ONBUILD:
                raise InvalidArgument(f"{text.split()[0]} cannot follow ONBUILD")
            heredocs = self._instruction(number, text).heredocs
        elif name in _WITH_HEREDOCS and json_words(text) is None:
            heredocs = [self._heredoc(each) for each in _HEREDOC.finditer(text) if each[2]]
        return Instruction(number, name, flags, text, source, heredocs)

    def __iter__(self) -> Iterator[Instruction]:
        while found := self._next_with_content():
            number, line = found
            with at_line(number):
                instruction = self._instruction(number, self._join(line))
            yield instruction


def _escape_character(lines: list[str]) -> str:
    """Read the directives at the top of a file, and return the escape character that they set."""
    escape = "\\"
    for number, line in enumerate(lines, 1):
        if not (found := _DIRECTIVE.fullmatch(line.strip())):
            break
        name, value = found[1].lower(), found[2]
        if name == "syntax" and not _OWN_SYNTAX.fullmatch(value):
            raise Unsupported(f"line {number}: DSec knows only the syntax docker/dockerfile")
        if name == "escape":
            if value not in ("\\", "`"):
                raise InvalidArgument(f"line {number}: the escape character must be \\ or `")
            escape = value
    return escape


def _stage(start: Instruction, escape: str, earlier: list[Stage]) -> Stage:
    match split_words(start.text, escape):
        case [base]:
            return Stage(start, base, None)
        case [base, keyword, name] if keyword.upper() == "AS":
            name = name.lower()
            if not _STAGE_NAME.fullmatch(name):
                raise InvalidArgument(f"{name[:100]!r} cannot be a stage's name")
            if any(each.name == name for each in earlier):
                raise InvalidArgument(f"there is a stage {name!r} already")
            return Stage(start, base, name)
    raise InvalidArgument("write FROM IMAGE, or FROM IMAGE AS NAME")


def _lines_of(text: str) -> list[str]:
    if "\0" in text:
        raise InvalidArgument("it holds a NUL; save it as UTF-8")
    return re.split(r"\r?\n", text.removeprefix("\N{BYTE ORDER MARK}"))


def parse_trigger(text: str) -> Instruction:
    """Parse what has followed one ONBUILD of a base image."""
    instruction = next(iter(_Lines(_lines_of(text), "\\")), None)
    if instruction is None or instruction.name in _NOT_AFTER_ONBUILD:
        raise InvalidArgument(f"the base image has the bad trigger {text[:100]!r}")
    return instruction


def parse(text: str) -> Dockerfile:
    """Parse a whole file. An error's message starts with the line's number, if it has a line."""
    lines = _lines_of(text)
    file = Dockerfile(_escape_character(lines), [], [])
    for count, instruction in enumerate(_Lines(lines, file.escape), 1):
        with at_line(instruction.line):
            if count > MAX_INSTRUCTIONS:
                raise InvalidArgument(f"a Dockerfile may have {MAX_INSTRUCTIONS} instructions")
            if instruction.name == "FROM":
                file.stages.append(_stage(instruction, file.escape, file.stages))
            elif file.stages:
                file.stages[-1].instructions.append(instruction)
            elif instruction.name == "ARG":
                file.arguments.append(instruction)
            else:
                raise InvalidArgument(f"{instruction.name} cannot come before the first FROM")
    if not file.stages:
        raise InvalidArgument("it has no FROM")
    return file
