"""Prints the differences and each suite's counts, and decides whether the run has passed."""

import textwrap
from collections import Counter

from parity.comparison import ALLOWED, DIFFERENT, FLAKY, SAME, Compared
from parity.results import UNFINISHED
from parity.suites import PASSED

_DETAIL_LINES = 12


def _is_unfinished(each: Compared) -> bool:
    return each.kind == SAME and each.test.endswith(UNFINISHED)


def print_findings(tests: list[Compared]) -> None:
    """Print each test of a module that is not simply the same on both sides."""
    for each in tests:
        if each.kind == SAME and not _is_unfinished(each):
            continue
        statuses = f"{each.runc.status} under runc, {each.sandbox.status} in a sandbox"
        print(f"{each.kind}: {each.test}: {statuses}", flush=True)
        if each.kind in (DIFFERENT, SAME):
            for side, verdict in (("runc", each.runc), ("sandbox", each.sandbox)):
                tail = "\n".join(verdict.detail.strip().splitlines()[-_DETAIL_LINES:])
                if tail:
                    print(textwrap.indent(tail, f"    {side} | "), flush=True)


def print_counts(suites: dict[str, list[Compared]]) -> None:
    """Print a table with one row for each suite."""
    kinds = (SAME, DIFFERENT, ALLOWED, FLAKY)
    rows = [("suite", "run", *kinds, "passed on both")]
    for name, tests in suites.items():
        counts = Counter(each.kind for each in tests)
        passed = sum(each.runc.status == each.sandbox.status == PASSED for each in tests)
        rows.append((name, len(tests), *(counts[kind] for kind in kinds), passed))
    print()
    for row in rows:
        print("{:<10}{:>8}{:>8}{:>11}{:>9}{:>7}{:>16}".format(*row))


def objections(suites: dict[str, list[Compared]]) -> list[str]:
    """Say why the run has failed. Two sides that are equally broken do not make it pass."""
    found = []
    for name, tests in suites.items():
        if any(each.kind == DIFFERENT for each in tests):
            found.append(f"{name} has differences that tests/parity/allowed.toml does not list")
        if any(map(_is_unfinished, tests)):
            found.append(f"{name} has modules that finished on neither side")
        if not any(each.runc.status == PASSED for each in tests):
            found.append(f"no test of {name} passed under runc, so the comparison shows nothing")
    return found
