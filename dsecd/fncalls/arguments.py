"""Checks a function call's arguments, which the SDK sends as the `args` of `fncall`."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from dsec.dsecd._native import lib
from dsec.dsecd.config.languages import DIRECTORY, Languages, is_warm
from dsec.dsecd.host import gpus
from dsec.isolation.executor import File
from dsec.lazyfs.layer_view import ancestors_of
from dsec.lazyfs.names import canonical_name
from dsec.memory.budget import Budget
from libdsec import checks, memory_limits
from libdsec.args import DSecFnCallArgs
from libdsec.errors import InvalidArgument
from libdsec.projects import ROOT
from libdsec.protocol import requests
from libdsec.protocol.decoding import EMPTY_IS_ABSENT, NIL_IS_ABSENT, Check, Request, decode

MAX_INPUTS = 1 << 16
_MAX_FILES = 4096
_MAX_VARIABLE_BYTES = 256 << 10
_MODULE = re.compile(r"\w+(\.\w+)*")


def _file_name(given: object) -> bytes:
    path = os.fsdecode(checks.word("a path in files", given, 1024))
    name = posixpath.normpath(posixpath.join(DIRECTORY, path)).removeprefix(f"{DIRECTORY}/")
    if name.startswith("/") or path.endswith("/"):
        raise InvalidArgument(f"files has {path!r}, which is not a file below {DIRECTORY}")
    if max(map(len, os.fsencode(name).split(b"/"))) > 255:
        raise InvalidArgument(f"files has {path!r}, in which a name is over 255 bytes")
    return os.fsencode(name)


def _modules(name: str, value: object) -> tuple[str, ...]:
    modules = checks.items(name, value, 256)
    for module in modules:
        if not _MODULE.fullmatch(checks.text(f"a name in {name}", module, 256)):
            raise InvalidArgument(f"{name} has {module!r}, which is not a module's name")
    return tuple(modules)


def _fetched_paths(name: str, value: object) -> list[bytes]:
    paths = checks.items(name, value, lib.EXECUTOR_MAX_FETCHED)
    return [os.fsencode(checks.text(f"a path in {name}", path, 1024)) for path in paths]


def _environment(name: str, value: object) -> dict[str, str]:
    variables = checks.environment(name, value)
    if sum(len(os.fsencode(key + item)) for key, item in variables.items()) > _MAX_VARIABLE_BYTES:
        raise InvalidArgument(f"{name} takes over {_MAX_VARIABLE_BYTES} bytes")
    return variables


def _memory_limit(name: str, value: object) -> int:
    return memory_limits.checked(value, name)


_Seconds = Annotated[float, checks.seconds, NIL_IS_ABSENT]
_CheckedLater = Annotated[requests.Unchecked, NIL_IS_ABSENT]


class _Arguments(Request):
    """The fields of `libdsec.DSecFnCallArgs`, less the code, the files and the input."""

    container_image: requests.Text
    layers: requests.LayerNames = ()
    language: Annotated[str, Check(checks.text, 64), NIL_IS_ABSENT] = DSecFnCallArgs.language
    preload: Annotated[tuple[str, ...], _modules, EMPTY_IS_ABSENT] = ()
    timeout: _Seconds = DSecFnCallArgs.timeout
    compile_timeout: _Seconds = DSecFnCallArgs.compile_timeout
    cpu_timeout: _Seconds = checks.MAX_SECONDS
    queue_timeout: _Seconds = checks.MAX_SECONDS
    memory_limit_mb: Annotated[int | None, _memory_limit, NIL_IS_ABSENT] = None
    max_output_bytes: Annotated[int, Check(checks.integer, 0, 256 << 20), NIL_IS_ABSENT] = (
        DSecFnCallArgs.max_output_bytes
    )
    fetch_files: Annotated[Sequence[bytes], _fetched_paths, EMPTY_IS_ABSENT] = ()
    env: Annotated[Mapping[str, str], _environment, EMPTY_IS_ABSENT] = requests.EMPTY
    qos: Annotated[str, Check(checks.choice, requests.QOS_CLASSES), NIL_IS_ABSENT] = (
        DSecFnCallArgs.qos
    )
    gpus: _CheckedLater = DSecFnCallArgs.gpus
    gpu_mode: _CheckedLater = DSecFnCallArgs.gpu_mode
    job: Annotated[str | None, Check(checks.text, 256), NIL_IS_ABSENT] = None


class Function:
    """What a function call is to run in and under which limits: all of it but its content."""

    def __init__(
        self, given: Mapping[str, object], languages: Languages, project: str = ROOT
    ) -> None:
        args = decode(_Arguments, given)
        self.project = project
        self.job = args.job
        self.image = canonical_name(args.container_image)
        self.layers = [canonical_name(each) for each in args.layers]
        self.language = languages.find(args.language)
        self.is_warm = is_warm(self.language)
        self.preload = args.preload
        if self.preload and not self.is_warm:
            raise InvalidArgument("preload is only for Python")
        self.timeout = args.timeout
        self.compile_timeout = args.compile_timeout
        self.cpu_timeout = args.cpu_timeout
        self.queue_timeout = args.queue_timeout
        self._memory_mb = args.memory_limit_mb
        self.memory_bytes = (self._memory_mb or memory_limits.FUNCTION_CALL_DEFAULT_MB) << 20
        self.output_bytes = args.max_output_bytes
        self.fetched = list(args.fetch_files)
        self.env = tuple(args.env.items())
        self.qos = args.qos
        self.gpus = gpus.Request.of({"gpus": args.gpus, "gpu_mode": args.gpu_mode})

    def fit_memory_limit(self, budget: Budget) -> None:
        """Refuse a limit that is too large for this node, or choose a default that fits it."""
        if self._memory_mb:
            budget.check_limit(self._memory_mb)
        else:
            default_mb = budget.default_limit_mb(memory_limits.FUNCTION_CALL_DEFAULT_MB)
            self.memory_bytes = default_mb << 20

    def files(self, code: object, given: object) -> dict[bytes, File]:
        """Return the call's files with its source file. `given` are pairs of path and content."""
        files = {}
        for pair in checks.items("files", given, _MAX_FILES):
            if len(checks.items("a file", pair, 2)) != 2:
                raise InvalidArgument("a file is a path and a content")
            files[_file_name(pair[0])] = File(checks.data("a file's content", pair[1]))
        own = [self.language.source, *(self.language.outputs if self.language.compile else ())]
        if files:
            _check_apart([*map(os.fsdecode, files)], own)
        return files | {os.fsencode(self.language.source): File(checks.data("code", code))}


def _check_apart(names: list[str], own: Iterable[str]) -> None:
    """Refuse files that collide with the program's own, or with each other's directories."""
    directories = {way[1:] for name in names for way in ancestors_of(f"/{name}")}
    if len(directories) > _MAX_FILES:
        raise InvalidArgument(f"files has over {_MAX_FILES} directories")
    if taken := {*names, *directories}.intersection(own):
        raise InvalidArgument(f"files has {min(taken)!r}, which is the program's own name")
    if both := directories.intersection(names):
        raise InvalidArgument(f"files has {min(both)!r} both as a file and as a directory")
