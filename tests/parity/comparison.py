"""Compares the two sides' verdicts for one module, test by test."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from parity.allowed import Allowance
from parity.results import Verdicts
from parity.suites import Verdict

SAME, DIFFERENT, ALLOWED, FLAKY = "same", "different", "allowed", "flaky"
_ABSENT = Verdict("absent")
"""For a test that only the other side reported."""


class Compared(NamedTuple):
    """One test's two verdicts, and what the comparison makes of them."""

    test: str
    kind: str
    runc: Verdict
    sandbox: Verdict


def full_name(module: str, test: str) -> str:
    """Return the test's full name. A module that is a single test, as a stressor is, names it."""
    return module if module.endswith(f":{test}") else f"{module}:{test}"


def _compare(
    module: str, runc: Verdicts, sandbox: Verdicts, allowances: Sequence[Allowance]
) -> dict[str, Compared]:
    allowed = {(test, each.runc, each.sandbox) for each in allowances for test in each.tests}
    found = {}
    for test in runc | sandbox:
        name = full_name(module, test)
        theirs, ours = runc.get(test, _ABSENT), sandbox.get(test, _ABSENT)
        if theirs.status == ours.status:
            kind = SAME
        elif (name, theirs.status, ours.status) in allowed:
            kind = ALLOWED
        else:
            kind = DIFFERENT
        found[name] = Compared(name, kind, theirs, ours)
    return found


def compare(
    module: str,
    first: tuple[Verdicts, Verdicts],
    run_again: Callable[[], tuple[Verdicts, Verdicts]],
    allowances: Sequence[Allowance],
) -> list[Compared]:
    """Compare runc's verdicts with the sandbox's. A test is different only if it differs twice."""
    before = _compare(module, *first, allowances)
    if all(each.kind != DIFFERENT for each in before.values()):
        return [*before.values()]
    after = _compare(module, *run_again(), allowances)
    found = []
    for name, latest in (before | after).items():
        differed = [each[name].kind == DIFFERENT for each in (before, after) if name in each]
        # A test that is in one round alone has a name that varies, or its module crashed once.
        is_flaky = any(differed) and differed != [True, True]
        found.append(latest._replace(kind=FLAKY) if is_flaky else latest)
    return found
