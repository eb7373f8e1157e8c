"""How each language's code is named, compiled and run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported

FOLDER = "/tmp/work"


class Recipe(NamedTuple):
    source: str
    run: Sequence[str]
    compile: Sequence[str] = ()
    outputs: Sequence[str] = ("main",)
    """What the runs get of all that the compiler writes."""
    large_stack: bool = False


PYTHON = Recipe("main.py", ["python3", f"{FOLDER}/main.py"], large_stack=True)
# A program has any number of class files, so they are packed. Jars among its files are libraries.
_COMPILE_JAVA = (
    "javac -J-XX:TieredStopAtLevel=1 -encoding UTF-8 -proc:none -cp '.:*' -d /tmp/classes Main.java"
    " && jar -J-XX:TieredStopAtLevel=1 cf0M main.jar -C /tmp/classes ."
)
# Only this may exit with 127, since a jar among the files can run code in the compiler.
_FIND_JAVA = "for x in javac jar; do command -v $x >/dev/null || exec $x; done"
_RUN_JAVA = [
    *("java", "-ea", "-Xss64m", "-XX:MaxRAMPercentage=75.0"),
    *("-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8", "-Dstderr.encoding=UTF-8"),
    *("-cp", "main.jar:.:*", "Main"),
]
_BUILT_IN = {
    "python": PYTHON,
    "bash": Recipe("main.sh", ["bash", "main.sh"]),
    "javascript": Recipe("main.js", ["node", "main.js"]),
    "c": Recipe(
        "main.c",
        ["./main"],
        ["gcc", "-O2", "-pthread", "-o", "main", "main.c", "-lm"],
        large_stack=True,
    ),
    "cpp": Recipe(
        "main.cpp",
        ["./main"],
        ["g++", "-O2", "-std=c++17", "-pthread", "-o", "main", "main.cpp"],
        large_stack=True,
    ),
    "java": Recipe(
        "Main.java",
        _RUN_JAVA,
        ["sh", "-c", f"{_FIND_JAVA}; mkdir /tmp/classes && {_COMPILE_JAVA} || exit 1"],
        outputs=["main.jar"],
    ),
    "go": Recipe("main.go", ["./main"], ["go", "build", "-o", "main", "main.go"]),
    "rust": Recipe(
        "main.rs",
        ["./main"],
        ["rustc", "-O", "--edition=2021", "-o", "main", "main.rs"],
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


def is_warm(recipe: Recipe) -> bool:
    """Whether it is a Python with no options, whatever its name."""
    is_python = recipe.run[0].rpartition("/")[2].startswith("python")
    is_plain = [*recipe.run[1:]] in ([PYTHON.source], PYTHON.run[1:])
    return is_python and is_plain and recipe.source == PYTHON.source and not recipe.compile


def _recipe(where: str, given: Any) -> Recipe:
    if not isinstance(given, dict) or not {"source", "run"} <= given.keys() <= {*Recipe._fields}:
        raise InvalidArgument(
            f"{where} must have source and run, and may have compile, outputs and large_stack"
        )
    for name in {"run", "compile", "outputs"} & given.keys():
        if not checks.items(f"{where}.{name}", given[name], 64):
            raise InvalidArgument(f"{where}.{name} is empty")
        for word in given[name]:
            checks.text(f"a word of {where}.{name}", word, 1024)
    checks.flag(f"{where}.large_stack", given.get("large_stack", False))
    recipe = Recipe(**given)
    for name in (recipe.source, *recipe.outputs):
        if checks.text(f"a file of {where}", name, 255) in ("", ".", "..") or "/" in name:
            raise InvalidArgument(f"{where} has {name!r}, which is not a file's name alone")
    return recipe


def checked(key: str, value: object) -> dict[str, Recipe]:
    """The configuration's table."""
    if not isinstance(value, dict):
        raise InvalidArgument(f"{key} must be tables, such as [{key}.ruby]")
    return {name.lower(): _recipe(f"{key}.{name}", given) for name, given in value.items()}


class Languages:
    def __init__(self, configured: Mapping[str, Recipe]) -> None:
        self._recipes = _BUILT_IN | {**configured}

    def find(self, name: str) -> Recipe:
        if recipe := self._recipes.get(name := name.lower()) or self._recipes.get(
            _ALIASES.get(name, "")
        ):
            return recipe
        raise Unsupported(f"this node has no language {name!r}; it has {', '.join(self._recipes)}")
