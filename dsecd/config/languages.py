"""Says how a function call's code is named, compiled and run, in each language."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported

DIRECTORY = "/tmp/work"


class Language(NamedTuple):
    """How to build and run one language: its source file's name, and its command lines."""

    source: str
    run: Sequence[str]
    compile: Sequence[str] = ()
    outputs: Sequence[str] = ("main",)
    """The compiler's files that are passed on to the runs."""
    large_stack: bool = False
    """Whether the stack may grow up to the memory limit, for deep recursion."""


PYTHON = Language(source="main.py", run=["python3", f"{DIRECTORY}/main.py"], large_stack=True)
# A program has any number of class files, so they are packed. Jars among its files are libraries.
_COMPILE_JAVA = (
    "javac -J-XX:TieredStopAtLevel=1 -encoding UTF-8 -proc:none -cp '.:*' -d /tmp/classes Main.java"
    " && jar -J-XX:TieredStopAtLevel=1 cf0M main.jar -C /tmp/classes ."
)
# 127 means a missing compiler. Only this check may exit so, since a jar among
# the files can run code in the compiler.
_FIND_JAVA = "for x in javac jar; do command -v $x >/dev/null || exec $x; done"
_RUN_JAVA = [
    "java",
    "-ea",
    "-Xss64m",
    "-XX:MaxRAMPercentage=75.0",
    "-Dfile.encoding=UTF-8",
    "-Dstdout.encoding=UTF-8",
    "-Dstderr.encoding=UTF-8",
    "-cp",
    "main.jar:.:*",
    "Main",
]
_BUILT_IN = {
    "python": PYTHON,
    "bash": Language(source="main.sh", run=["bash", "main.sh"]),
    "javascript": Language(source="main.js", run=["node", "main.js"]),
    "c": Language(
        source="main.c",
        run=["./main"],
        compile=["gcc", "-O2", "-pthread", "-o", "main", "main.c", "-lm"],
        large_stack=True,
    ),
    "cpp": Language(
        source="main.cpp",
        run=["./main"],
        compile=["g++", "-O2", "-std=c++17", "-pthread", "-o", "main", "main.cpp"],
        large_stack=True,
    ),
    "java": Language(
        source="Main.java",
        run=_RUN_JAVA,
        compile=["sh", "-c", f"{_FIND_JAVA}; mkdir /tmp/classes && {_COMPILE_JAVA} || exit 1"],
        outputs=["main.jar"],
    ),
    "go": Language(
        source="main.go", run=["./main"], compile=["go", "build", "-o", "main", "main.go"]
    ),
    "rust": Language(
        source="main.rs",
        run=["./main"],
        compile=["rustc", "-O", "--edition=2021", "-o", "main", "main.rs"],
        large_stack=True,
    ),
}
_ALIASES = {
    "python3": "python",
    "c++": "cpp",
    "js": "javascript",
    "nodejs": "javascript",
    "golang": "go",
}


def is_warm(language: Language) -> bool:
    """Return whether a fork server can run it: it is a Python with no options, under any name."""
    is_python = language.run[0].rpartition("/")[2].startswith("python")
    is_plain = [*language.run[1:]] in ([PYTHON.source], PYTHON.run[1:])
    return is_python and is_plain and language.source == PYTHON.source and not language.compile


def _checked_language(where: str, given: Any) -> Language:
    if not isinstance(given, dict) or not {"source", "run"} <= given.keys() <= {*Language._fields}:
        raise InvalidArgument(
            f"{where} must have source and run, and may have compile, outputs and large_stack"
        )
    for name in {"run", "compile", "outputs"} & given.keys():
        if not checks.items(f"{where}.{name}", given[name], 64):
            raise InvalidArgument(f"{where}.{name} is empty")
        for word in given[name]:
            checks.text(f"a word of {where}.{name}", word, 1024)
    checks.flag(f"{where}.large_stack", given.get("large_stack", False))
    language = Language(**given)
    for name in (language.source, *language.outputs):
        if checks.text(f"a file of {where}", name, 255) in ("", ".", "..") or "/" in name:
            raise InvalidArgument(f"{where} has {name!r}, which is not a file's name alone")
    return language


def checked(key: str, value: object) -> dict[str, Language]:
    """Check the configuration's table of languages, whose name is `key`."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{key} must be tables, such as [{key}.ruby]")
    return {
        name.lower(): _checked_language(f"{key}.{name}", given) for name, given in value.items()
    }


class Languages:
    """The languages that this node can run: the built-in ones, and those that are configured."""

    def __init__(self, configured: Mapping[str, Language]) -> None:
        self._by_name = _BUILT_IN | {**configured}

    def find(self, name: str) -> Language:
        """Return the language with that name or alias, in any case, or raise Unsupported."""
        name = name.lower()
        if name in self._by_name:
            return self._by_name[name]
        if name in _ALIASES:
            return self._by_name[_ALIASES[name]]
        raise Unsupported(f"this node has no language {name!r}; it has {', '.join(self._by_name)}")
