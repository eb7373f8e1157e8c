"""Checks a function call's arguments."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Iterable

from dsec.dsecd._native import lib
from dsec.dsecd.config.languages import FOLDER, Languages, is_warm
from dsec.dsecd.host import gpus
from dsec.dsecd.sandboxes import common_checks
from dsec.isolation.cgroups import CLASSES
from dsec.isolation.executor import File
from dsec.lazyfs.layer_view import ways_to
from dsec.lazyfs.names import canonical_name
from dsec.memory.budget import Budget
from libdsec import checks, memory_limits
from libdsec.args import DSecFnCallArgs
from libdsec.errors import InvalidArgument
from libdsec.projects import ROOT

MAX_CONTENT_BYTES, MAX_INPUTS = 256 << 20, 1 << 16
_MAX_FILES, _MAX_VARIABLE_BYTES = 4096, 256 << 10
_DEFAULTS = {each.name: each.default for each in dataclasses.fields(DSecFnCallArgs)}
_KNOWN = frozenset(_DEFAULTS) - {"code", "stdin", "files"}
_MODULE = re.compile(r"\w+(\.\w+)*")


def _file_name(given: object) -> bytes:
    path = os.fsdecode(checks.word("a path in files", given, 1024))
    name = posixpath.normpath(posixpath.join(FOLDER, path)).removeprefix(f"{FOLDER}/")
    if name.startswith("/") or path.endswith("/"):
        raise InvalidArgument(f"files has {path!r}, which is not a file below {FOLDER}")
    if max(map(len, os.fsencode(name).split(b"/"))) > 255:
        raise InvalidArgument(f"files has {path!r}, in which a name is over 255 bytes")
    return os.fsencode(name)


class Function:
    """All of a call but its content."""

    def __init__(self, given: object, languages: Languages, project: str = ROOT) -> None:
        self.project = project
        if not isinstance(given, dict):
            raise InvalidArgument("args must be a map")
        checks.only(given, _KNOWN)
        args = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
        self.image = canonical_name(checks.text("container_image", given.get("container_image")))
        self.layers = common_checks.layer_names(args["layers"])
        self.recipe = languages.find(checks.text("language", args["language"], 64))
        self.is_warm = is_warm(self.recipe)
        self.preload = (*checks.items("preload", args["preload"] or [], 256),)
        for name in self.preload:
            if not _MODULE.fullmatch(checks.text("a name in preload", name, 256)):
                raise InvalidArgument(f"preload has {name!r}, which is not a module's name")
        if self.preload and not self.is_warm:
            raise InvalidArgument("preload is only for Python")
        self.timeout = checks.seconds("timeout", args["timeout"])
        self.compile_timeout = checks.seconds("compile_timeout", args["compile_timeout"])
        self.cpu_timeout, self.queue_timeout = (
            checks.MAX_SECONDS if args[name] is None else checks.seconds(name, args[name])
            for name in ("cpu_timeout", "queue_timeout")
        )
        memory = args["memory_limit_mb"]
        self._memory_mb = None if memory is None else memory_limits.checked(memory)
        self.memory_bytes = (self._memory_mb or memory_limits.FUNCTION_CALL_DEFAULT_MB) << 20
        self.output_bytes = checks.integer(
            "max_output_bytes", args["max_output_bytes"], 0, 256 << 20
        )
        fetched = checks.items("fetch_files", args["fetch_files"] or [], lib.EXECUTOR_MAX_FETCHED)
        self.fetched = [os.fsencode(checks.text("a path in fetch_files", x, 1024)) for x in fetched]
        self.env = (*common_checks.environment("env", args["env"] or {}).items(),)
        if sum(len(os.fsencode(name + value)) for name, value in self.env) > _MAX_VARIABLE_BYTES:
            raise InvalidArgument(f"env takes over {_MAX_VARIABLE_BYTES} bytes")
        self.qos = checks.choice("qos", args["qos"], CLASSES)
        self.gpus = gpus.Request.of(args)

    def fit_memory_limit(self, budget: Budget) -> None:
        """Refuse a limit that is too large for this node, or choose a default that fits it."""
        if self._memory_mb:
            budget.check_limit(self._memory_mb)
        else:
            default_mb = budget.default_limit_mb(memory_limits.FUNCTION_CALL_DEFAULT_MB)
            self.memory_bytes = default_mb << 20

    def files(self, code: object, given: object) -> dict[bytes, File]:
        """`given` are pairs of a path and a content."""
        files = {}
        for pair in checks.items("files", given, _MAX_FILES):
            if len(checks.items("a file", pair, 2)) != 2:
                raise InvalidArgument("a file is a path and a content")
            files[_file_name(pair[0])] = File(checks.data("a file's content", pair[1]))
        own = [self.recipe.source, *(self.recipe.outputs if self.recipe.compile else ())]
        if files:
            _check_apart([*map(os.fsdecode, files)], own)
        return files | {os.fsencode(self.recipe.source): File(checks.data("code", code))}


def _check_apart(names: list[str], own: Iterable[str]) -> None:
    folders = {way[1:] for name in names for way in ways_to(f"/{name}")}
    if len(folders) > _MAX_FILES:
        raise InvalidArgument(f"files has over {_MAX_FILES} folders")
    for name in {*names, *folders}.intersection(own):
        raise InvalidArgument(f"files has {name!r}, which is the program's own name")
    for name in folders.intersection(names):
        raise InvalidArgument(f"files has {name!r} both as a file and as a folder")
