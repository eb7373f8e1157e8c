"""Decides whether two runs differ by more than chance, and by enough to matter.

A machine's speed drifts, so each time is divided by the peer's time in the same rounds.
Neighbouring samples are not independent, so the test is on the medians of blocks of them.
"""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from dsec.tools.bench.results.runs import Run, is_subject

BLOCKS = 10

Verdict = Literal["slower", "faster", "same", "too few samples", "not valid", "missing"]


class Change(NamedTuple):
    """How one contender of one case has changed between two runs."""

    case: str
    contender: str
    verdict: Verdict
    change: float | None = None
    """The change in the ratio of its time to its peer's: 0.15 is 15% slower."""
    raw_change: float | None = None
    """The change in its own median time."""
    p: float | None = None


def _medians(samples: Sequence[float], count: int) -> list[float]:
    """Cut the samples into `count` consecutive blocks, and return the median of each."""
    edges = [number * len(samples) // count for number in range(count + 1)]
    return [statistics.median(samples[edges[n] : edges[n + 1]]) for n in range(count)]


def _ratios(case: dict[str, Any], row: dict[str, Any]) -> list[float]:
    """Return, for each block, the row's median time divided by the peer's."""
    [peer] = [each["samples_s"] for each in case["rows"] if each["contender"] == case["peer"]]
    count = min(BLOCKS, len(peer), len(row["samples_s"]))
    pairs = zip(_medians(row["samples_s"], count), _medians(peer, count), strict=True)
    return [own / peers for own, peers in pairs]


@functools.cache
def _orders(ones: int, others: int, most: int) -> int:
    """Count the orderings of two groups of these sizes with at most `most` inverted pairs.

    A pair is inverted if its member of the first group is above its member of the second.
    """
    if most < 0 or not ones or not others:
        return int(most >= 0)
    return _orders(ones - 1, others, most - others) + _orders(ones, others - 1, most)


def p_value(ones: Sequence[float], others: Sequence[float]) -> float:
    """Return the two-sided p-value of the exact Mann-Whitney U test.

    A tie counts against a difference.
    """
    above = sum(one >= other for one in ones for other in others)
    below = sum(one <= other for one in ones for other in others)
    orders = _orders(len(ones), len(others), min(above, below))
    return min(1.0, 2 * orders / math.comb(len(ones) + len(others), len(ones)))


def compare(before: Run, after: Run, significance: float, least: float) -> Iterator[Change]:
    """Yield the change in each of DSec's rows of the earlier run.

    A row is slower or faster only if its p-value is at most `significance`, and it has changed by
    at least the share `least`.
    """
    later = {
        (case["name"], row["contender"]): (case, row)
        for case in after["cases"]
        for row in case["rows"]
    }
    for case in before["cases"]:
        for row in filter(functools.partial(is_subject, case), case["rows"]):
            name = case["name"]
            contender = row["contender"]
            if (name, contender) not in later:
                yield Change(name, contender, "missing")
                continue
            new_case, new_row = later[name, contender]
            old_ratios = _ratios(case, row)
            new_ratios = _ratios(new_case, new_row)
            change = statistics.median(new / old for old in old_ratios for new in new_ratios) - 1
            p = p_value(old_ratios, new_ratios)
            least_possible_p = 2 / math.comb(len(old_ratios) + len(new_ratios), len(old_ratios))
            raw = statistics.median(new_row["samples_s"]) / statistics.median(row["samples_s"]) - 1
            effect = math.log1p(change)
            if case.get("is_its_own_peer"):
                # The peer is DSec too, and may be what has changed. So take the smaller of the two
                # effects if they agree in sign, and none if they do not.
                effect = statistics.median([0, effect, math.log1p(raw)])
            verdict: Verdict = "same"
            if not (case.get("is_valid", True) and new_case.get("is_valid", True)):
                verdict = "not valid"
            elif least_possible_p > significance:
                verdict = "too few samples"
            elif p <= significance and abs(effect) >= math.log1p(least):
                verdict = "slower" if change > 0 else "faster"
            yield Change(name, contender, verdict, change=change, raw_change=raw, p=p)


def differences(before: Run, after: Run) -> list[str]:
    """List how the two runs' machines and settings differ, since that too can explain a change."""
    return [
        f"{name} was {value}, and is {after[part][name]}"
        for part in ("machine", "settings")
        for name, value in before[part].items()
        if after[part].get(name, value) != value
    ]
