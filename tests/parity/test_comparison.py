"""Tests that the comparison finds differences, allows only listed ones, and needs real results."""

import pytest

from parity import allowed, report
from parity.allowed import Allowance
from parity.comparison import ALLOWED, DIFFERENT, FLAKY, SAME, compare
from parity.results import UNFINISHED
from parity.suites import FAILED, PASSED, SKIPPED, Verdict


def verdicts(**statuses):
    return {test: Verdict(status) for test, status in statuses.items()}


def kinds(first, second=None, allowances=()):
    def run_again():
        assert second, "there was no reason to run it again"
        return second

    return {each.test: each.kind for each in compare("go:os", first, run_again, allowances)}


def test_equal_verdicts_need_no_second_run():
    both = verdicts(A=PASSED, B=FAILED)
    assert kinds((both, both)) == {"go:os:A": SAME, "go:os:B": SAME}


@pytest.mark.parametrize("sandbox", [verdicts(A=FAILED), verdicts(A=SKIPPED), verdicts()])
def test_a_test_that_differs_twice_fails_the_run(sandbox):
    pair = (verdicts(A=PASSED), sandbox)
    tests = compare("go:os", pair, lambda: pair, [])
    assert [each.kind for each in tests] == [DIFFERENT]
    assert report.objections({"go": tests}) == [
        "go has differences that tests/parity/allowed.toml does not list"
    ]


def test_a_test_that_differs_in_one_round_is_flaky():
    runc = verdicts(A=PASSED, B=PASSED)
    first, second = verdicts(A=FAILED, B=PASSED), verdicts(A=PASSED, B=FAILED)
    assert kinds((runc, first), (runc, second)) == {"go:os:A": FLAKY, "go:os:B": FLAKY}


def test_an_allowance_covers_only_its_own_pair_of_statuses():
    allowances = [Allowance("A row", PASSED, SKIPPED, ["go:os:A"])]
    runc = verdicts(A=PASSED)
    assert kinds((runc, verdicts(A=SKIPPED)), None, allowances) == {"go:os:A": ALLOWED}
    worse = (runc, verdicts(A=FAILED))
    assert kinds(worse, worse, allowances) == {"go:os:A": DIFFERENT}


def test_two_sides_that_are_equally_broken_fail_the_run():
    broken = {UNFINISHED: Verdict(FAILED)}
    tests = compare("go:os", (broken, broken), pytest.fail, [])
    assert report.objections({"go": tests}) == [
        "go has modules that finished on neither side",
        "no test of go passed under runc, so the comparison shows nothing",
    ]


def test_each_allowed_difference_has_its_row_in_the_docs(tmp_path):
    assert allowed.load()
    (page := tmp_path / "page.md").write_text("| Something else | Why |\n")
    with pytest.raises(ValueError, match="names the row"):
        allowed.load(page=page)
