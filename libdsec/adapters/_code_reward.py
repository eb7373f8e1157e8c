"""A reward function for TRL, which runs each completion's code on its tests as function calls."""

import dataclasses
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from libdsec import checks
from libdsec._inputs import plain
from libdsec.adapters._scoring import encode, output_limit, until_answered
from libdsec.args import DSecFnCallArgs
from libdsec.errors import InvalidArgument
from libdsec.results import FnCallResult

_SET_BY_EACH_TEST = {"container_image", "code", "stdin"}
_BLOCK = re.compile(
    # More may follow the tag only if the fence starts its line. Otherwise it is part of a sentence.
    r"(?P<starts_line>^[ \t]*)?```[ \t]*+(?P<tag>[\w+#]*+)(?(starts_line)[^`\n]*+|[ \t\r]*+)\n"
    r"(?P<code>.*?)(?:```|\Z)",
    re.DOTALL | re.MULTILINE,
)
_TAGS_OF_ONE_LANGUAGE = (
    {"python", "python3", "py", "py3", "python_gpu"},
    {"bash", "sh", "shell"},
    {"javascript", "js", "nodejs"},
    {"cpp", "c++"},
    {"go", "golang"},
    {"rust", "rs"},
)
_EXIT = re.compile(r"(^|[:;])\s*(raise SystemExit|(\w+\.)?(exit|quit|main)\()")

# An exit code of 0 proves nothing, since the model's code can exit before any test has run. So the
# tests must come to their end, and then print a mark. They may end by an exit of their own, or by
# that of `unittest.main`, if no function of the model's has a part in it.
_RUN_TESTS = """

try:
    exec(compile({tests!r}, "<tests>", "exec"))
except SystemExit as _exit:
    _frames = __import__("traceback").extract_tb(_exit.__traceback__)[1:]
    _own_lines = [_frame.lineno for _frame in _frames if _frame.filename == "<tests>"]
    _allowed = ("<tests>", "_sitebuiltins>", "/_sitebuiltins.py", "/unittest/main.py")
    if _exit.code or _own_lines[-1] not in {lines_with_exits}:
        raise
    if not all(_frame.filename.endswith(_allowed) for _frame in _frames):
        raise
__import__("sys").stdout.flush()
__import__("os").write(1, b"{mark}")
"""


@dataclasses.dataclass(frozen=True)
class _Test:
    """One test of a row: code to run after the model's, an input, and what must be printed."""

    code: str = ""
    stdin: str = ""
    stdout: str | None = None


def _parse_tests(column: str, value: object) -> list[_Test]:
    """Check a row's tests. They are one test, a list of tests, or such a list in JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"the column {column!r} is not valid JSON: {error}") from None
    tests = []
    for given in value if isinstance(value, list | tuple) else [value]:
        fields: Mapping[str, Any] = given if isinstance(given, Mapping) else {"code": given}
        # A dataset gives each map the keys of all the others, with None as their values.
        fields = {name: each for name, each in fields.items() if each is not None}
        is_known = fields.keys() <= {"code", "stdin", "stdout"}
        if not is_known or not all(isinstance(each, str) for each in fields.values()):
            raise InvalidArgument(
                f"a test in {column!r} must be code, or a map of the texts code, stdin and stdout, "
                f"not {given!r:.100}"
            )
        test = _Test(**fields)
        if test.stdout is None and not test.code.strip():
            raise InvalidArgument(f"a test in {column!r} has neither code nor stdout")
        tests.append(test)
    if not tests:
        raise InvalidArgument(f"a row has no tests in {column!r}")
    return tests


def _text_of(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """Return a completion's text. In a conversation, that is the model's last message."""
    if isinstance(completion, str):
        return completion
    said = [each.get("content") for each in completion if each.get("role") == "assistant"]
    return str(said[-1] or "") if said else ""


def _code_in(completion: str, language: str) -> str:
    """Return the last block in the language, or the first with no tag, or else all the text."""
    tags = next((each for each in _TAGS_OF_ONE_LANGUAGE if language in each), {language})
    blocks = [(x["tag"].lower(), x["code"]) for x in _BLOCK.finditer(completion)]
    tagged = [code for tag, code in blocks if tag in tags]
    untagged = [code for tag, code in blocks if not tag]
    if tagged:
        return tagged[-1]
    return untagged[0] if untagged else completion


def _with_tests(program: str, tests: str, mark: str) -> str:
    exits = [n for n, line in enumerate(tests.split("\n"), 1) if _EXIT.search(line)]
    return program + _RUN_TESTS.format(tests=tests, lines_with_exits=exits, mark=mark)


class CodeReward:
    """One of a TRL trainer's `reward_funcs`. It gives 1 if a completion passes all its tests.

    A step's programs run at once. After a fault of the platform they run again, and if faults go on
    for `max_wait_s`, the last is raised. So every reward that it returns has been measured.
    """

    def __init__(
        self,
        container_image: str = "python",
        *,
        column: str = "tests",
        program: Callable[[Any, str], str] | None = None,
        partial_credit: bool = False,
        name: str = "code_reward",
        address: str | None = None,
        max_wait_s: float = 3600,
        **fncall_args: Any,
    ) -> None:
        """Set up the reward. `fncall_args` are further fields of `DSecFnCallArgs`.

        `program` makes the code to run from a prompt and a completion's text. With
        `partial_credit`, the reward is the share of the tests that pass.
        """
        allowed = {each.name for each in dataclasses.fields(DSecFnCallArgs)} - _SET_BY_EACH_TEST
        if unknown := fncall_args.keys() - allowed:
            raise InvalidArgument(f"CodeReward takes no argument {min(unknown)!r}")
        self.__name__ = name  # TRL logs the reward under this.
        self._image = container_image
        self._column = column
        self._program = program
        self._partial_credit = partial_credit
        self._address = address
        self._max_wait_s = checks.seconds("max_wait_s", plain(max_wait_s))
        self._fncall_args = {"timeout": 10} | fncall_args
        self._language = fncall_args.get("language", "python")

    def _args(self, program: str, test: _Test, mark: str) -> DSecFnCallArgs:
        if test.stdout is not None:
            source = f"{program}\n\n{test.code}"
        elif self._language in ("python", "python_gpu"):
            source = _with_tests(program, test.code, mark)
        else:
            raise InvalidArgument("a test needs stdout, unless the language is Python")
        settings: dict[str, Any] = {"max_output_bytes": output_limit(test.stdout or "")}
        settings |= self._fncall_args
        return DSecFnCallArgs(self._image, encode(source), stdin=encode(test.stdin), **settings)

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float]:
        if self._column not in columns:
            raise InvalidArgument(f"the dataset has no column {self._column!r}")
        tests_by_row = [_parse_tests(self._column, each) for each in columns[self._column]]
        mark = secrets.token_hex(16)
        all_args = []
        for prompt, completion, tests in zip(prompts, completions, tests_by_row, strict=True):
            text = _text_of(completion)
            program = (
                self._program(prompt, text) if self._program else _code_in(text, self._language)
            )
            all_args += [self._args(program, test, mark) for test in tests]

        results = iter(
            until_answered(
                self._address, lambda client: client.run_fncall_many(all_args), self._max_wait_s
            )
        )
        rewards = []
        for tests in tests_by_row:
            passed = [_has_passed(test, next(results), mark) for test in tests]
            rewards.append(
                sum(passed) / len(passed) if self._partial_credit else float(all(passed))
            )
        return rewards


def _has_passed(test: _Test, result: FnCallResult, mark: str) -> bool:
    if result.exit_code != 0:
        return False
    if test.stdout is None:
        return mark in result.stdout
    return _lines(result.stdout) == _lines(test.stdout)


def _lines(output: str) -> list[str]:
    """Return the lines of an output, without the white space at their ends and at its own."""
    return [line.rstrip() for line in output.rstrip().split("\n")]
