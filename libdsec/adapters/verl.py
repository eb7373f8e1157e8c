"""A reward function for verl, which runs a completion's code on its test cases as function calls.

It gives the scores of verl's own SandboxFusion reward, and imports nothing of verl's. Where that
reward scores a case that could not be run as failed, this one waits, tries again, and at last
raises the error.
"""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from libdsec import checks
from libdsec._inputs import plain
from libdsec.adapters._scoring import code_in, encode, output_limit, until_answered
from libdsec.args import DSecFnCallArgs
from libdsec.errors import InvalidArgument
from libdsec.results import FnCallResult
from libdsec.sync import DSecClient

__all__ = ["compute_score"]

_CASES_THAT_VERL_COUNTS = 10

# A solution to a task with `fn_name` may use these modules without importing them. The order
# matters, since several of them export the same name.
_MODULES_WITH_NAMES_IMPORTED = (
    "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random",
    "statistics", "itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing",
)  # fmt: skip
_MODULES_IMPORTED = ("traceback", *_MODULES_WITH_NAMES_IMPORTED[:-2])
_IMPORTS = "".join(
    [f"from {name} import *\n" for name in _MODULES_WITH_NAMES_IMPORTED]
    + [f"import {name}\n" for name in _MODULES_IMPORTED]
)

# Each line of the input is one argument, in JSON. As under verl, a call that fails prints no
# value and still exits with 0.
_CALLER = """

def _dsec_call_solution(name):
    text = sys.stdin.read()
    try:
        arguments = [json.loads(line) for line in text.split("\\n")] if text.strip() else []
        scope = globals()
        function = scope[name] if name in scope else getattr(scope["Solution"](), name)
        value = function(*arguments)
    except Exception:
        traceback.print_exc()
        return
    is_json = value is None or isinstance(value, (bool, dict, list, tuple))
    print(json.dumps(value) if is_json else str(value))

_dsec_call_solution({name!r})
"""


@dataclass(frozen=True)
class _Case:
    """One test case: a program, its input, and what it must print."""

    program: str
    stdin: str
    expected: str | None
    """None if it only has to exit with 0."""

    def is_passed_by(self, result: FnCallResult) -> bool:
        if result.exit_code != 0:
            return False
        return self.expected is None or result.stdout.rstrip("\n") == self.expected.rstrip("\n")


def _parse_tests(ground_truth: object) -> dict[str, Any]:
    """Check a task's tests, and give them `inputs`, `outputs` and `assert_case` of one length."""
    if isinstance(ground_truth, str | bytes):
        try:
            ground_truth = json.loads(ground_truth)
        except (ValueError, RecursionError) as error:
            raise InvalidArgument(f"ground_truth is not valid JSON: {error}") from None
    if not isinstance(ground_truth, Mapping):
        raise InvalidArgument("ground_truth must be a map of test cases, or such a map in JSON")

    tests: dict[str, Any] = {"fn_name": ground_truth.get("fn_name")}
    for name in ("inputs", "outputs", "assert_case"):
        value = ground_truth.get(name)
        if value is None:
            continue
        if isinstance(value, str) or not hasattr(value, "__len__"):  # NumPy's arrays are fine
            raise InvalidArgument(f"ground_truth's {name} must be a list")
        tests[name] = list(value)

    if "assert_case" in tests:
        tests.setdefault("inputs", [""] * len(tests["assert_case"]))
        tests.setdefault("outputs", [None] * len(tests["assert_case"]))
    if "inputs" not in tests or "outputs" not in tests:
        raise InvalidArgument("ground_truth must have inputs and outputs, or assert_case")
    tests.setdefault("assert_case", [""] * len(tests["inputs"]))
    for name in ("outputs", "assert_case"):
        if len(tests[name]) != len(tests["inputs"]):
            raise InvalidArgument(
                f"ground_truth has {len(tests['inputs'])} inputs and {len(tests[name])} {name}"
            )
    if not all(isinstance(each, str) for each in tests["assert_case"]):
        raise InvalidArgument("ground_truth's assert_case must be a list of texts")
    return tests


def _cases(code: str, tests: Mapping[str, Any], limit: int | None) -> list[_Case]:
    """Make a program, an input and an expected output of each of the first `limit` tests."""
    cases = []
    columns = (tests[name][:limit] for name in ("inputs", "outputs", "assert_case"))
    for stdin, expected, assertion in zip(*columns, strict=True):
        program = f"{code}\n\n{assertion}"
        if tests["fn_name"]:
            program = _IMPORTS + program + _CALLER.format(name=str(tests["fn_name"]))
        cases.append(
            _Case(
                program,
                stdin="" if stdin is None else str(stdin),
                expected=None if expected is None else str(expected),
            )
        )
    return cases


def default_job() -> str:
    """Return the job under which the work of this run of verl is counted."""
    return f"verl-{os.environ.get('RAY_JOB_ID', 'local')}"


def compute_score(
    data_source: object,
    solution_str: str,
    ground_truth: str | Mapping[str, Any],
    extra_info: object = None,
    *,
    container_image: str = "python",
    layers: Sequence[str] = (),
    preload: Sequence[str] = (),
    timeout: float = 10,
    memory_limit_mb: int = 1024,
    continuous: bool = True,
    max_wait_s: float = 3600,
    address: str | None = None,
    job: str | None = None,
    reward_router_address: object = None,
    reward_model_tokenizer: object = None,
) -> float:
    """Return the share of the test cases in `ground_truth` that the completion's code passes.

    With `continuous`, only the first ten cases count, as in verl's default reward. Time in the
    node's queue has no limit. After a fault of the platform the cases are run again, and if faults
    go on for `max_wait_s`, the last is raised. Any other error is raised at once.

    It blocks, and may be called from many threads and processes at once. verl passes
    `data_source`, `extra_info` and the two `reward_` arguments, and they are not used.
    """
    if not isinstance(solution_str, str):
        raise InvalidArgument(f"solution_str must be text, not {type(solution_str).__name__}")
    for name, value in (("layers", layers), ("preload", preload)):
        if isinstance(value, str):
            raise InvalidArgument(f"{name} must be a list of names, not {value!r}")
    max_wait_s = checks.seconds("max_wait_s", plain(max_wait_s))
    limit = _CASES_THAT_VERL_COUNTS if checks.flag("continuous", plain(continuous)) else None
    tests = _parse_tests(ground_truth)
    code = code_in(solution_str)
    if code is None or not tests["inputs"]:
        return 0.0

    cases = _cases(code, tests, limit)
    batches: dict[str, list[_Case]] = {}
    for case in cases:
        batches.setdefault(case.program, []).append(case)

    passed = 0
    for program, batch in batches.items():
        args = DSecFnCallArgs(
            container_image,
            encode(program),
            layers=list(layers),
            preload=list(preload),
            job=job or default_job(),
            timeout=timeout,
            memory_limit_mb=memory_limit_mb,
            max_output_bytes=max(output_limit(case.expected or "") for case in batch),
        )
        inputs = [encode(case.stdin) for case in batch]
        call = functools.partial(DSecClient.run_fncall_batch, args=args, inputs=inputs)
        results = until_answered(address, call, max_wait_s)
        passed += sum(map(_Case.is_passed_by, batch, results))
    return passed / len(cases)
