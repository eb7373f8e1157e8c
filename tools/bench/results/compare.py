"""Whether two runs differ by more than chance, and by enough to matter.

A machine's speed drifts, so each time is taken over the peer's in the same rounds. Neighbouring
samples are alike, so the test is on the medians of blocks of them.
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
    case: str
    contender: str
    verdict: Verdict
    change: float | None = None
    """In its time over its peer's: 0.15 is 15% slower."""
    raw_change: float | None = None
    p: float | None = None


def _medians(samples: Sequence[float], count: int) -> list[float]:
    edges = [number * len(samples) // count for number in range(count + 1)]
    return [statistics.median(samples[edges[n] : edges[n + 1]]) for n in range(count)]


def _ratios(case: dict[str, Any], row: dict[str, Any]) -> list[float]:
    [peer] = [each["samples_s"] for each in case["rows"] if each["contender"] == case["peer"]]
    count = min(BLOCKS, len(peer), len(row["samples_s"]))
    pairs = zip(_medians(row["samples_s"], count), _medians(peer, count), strict=True)
    return [own / peers for own, peers in pairs]


@functools.cache
def _orders(ones: int, others: int, most: int) -> int:
    """How many orders of the two groups have at most that many pairs with the first above."""
    if most < 0 or not ones or not others:
        return int(most >= 0)
    return _orders(ones - 1, others, most - others) + _orders(ones, others - 1, most)


def p_value(ones: Sequence[float], others: Sequence[float]) -> float:
    """Of Mann and Whitney's exact test, on both sides. A tie counts against a difference."""
    above = sum(one >= other for one in ones for other in others)
    below = sum(one <= other for one in ones for other in others)
    orders = _orders(len(ones), len(others), min(above, below))
    return min(1.0, 2 * orders / math.comb(len(ones) + len(others), len(ones)))


def compare(before: Run, after: Run, significance: float, least: float) -> Iterator[Change]:
    later = {
        (case["name"], row["contender"]): (case, row)
        for case in after["cases"]
        for row in case["rows"]
    }
    for case in before["cases"]:
        for row in filter(functools.partial(is_subject, case), case["rows"]):
            if (names := (case["name"], row["contender"])) not in later:
                yield Change(*names, "missing")
                continue
            new_case, new_row = later[names]
            ones, others = _ratios(case, row), _ratios(new_case, new_row)
            change = statistics.median(other / one for one in ones for other in others) - 1
            p, verdict = p_value(ones, others), "same"
            raw = statistics.median(new_row["samples_s"]) / statistics.median(row["samples_s"]) - 1
            effect = math.log1p(change)
            if case.get("is_its_own_peer"):  # it is no slower for its peer's having got faster
                effect = statistics.median([0, effect, math.log1p(raw)])
            if not (case.get("is_valid", True) and new_case.get("is_valid", True)):
                verdict = "not valid"
            elif 2 / math.comb(len(ones) + len(others), len(ones)) > significance:
                verdict = "too few samples"
            elif p <= significance and abs(effect) >= math.log1p(least):
                verdict = "slower" if change > 0 else "faster"
            yield Change(*names, verdict, change, raw, p)  # type: ignore[arg-type]


def differences(before: Run, after: Run) -> list[str]:
    """In the machine or the settings, which can explain a change as well as the code can."""
    return [
        f"{name} was {value}, and is {after[part][name]}"
        for part in ("machine", "settings")
        for name, value in before[part].items()
        if after[part].get(name, value) != value
    ]
