"""Turns a case's samples into its result, and a result into a table."""

import math
import statistics
from typing import Any

CPU_FIGURE = "{}: the machine's CPU ms for each"


class Times(list[float]):
    """One contender's samples, with the CPU time that the whole machine used while they ran."""

    machine_cpu_s = 0.0


def summarise(
    name: str, description: str, peer: str, samples: dict[str, list[float]], count: int = 1
) -> dict[str, Any]:
    """Return a case's result, with one row of statistics for each contender.

    Each sample is the seconds that `count` operations took. A row's ratio is its median time over
    that of `peer`.
    """
    base = statistics.median(samples[peer])
    rows = [
        {
            "contender": contender,
            "median_s": statistics.median(times),
            "p99_s": sorted(times)[math.ceil(0.99 * len(times)) - 1],
            "per_second": count / statistics.median(times),
            "ratio": statistics.median(times) / base,
            "samples_s": times,
        }
        for contender, times in samples.items()
    ]
    costs = {
        CPU_FIGURE.format(contender): 1e3 * times.machine_cpu_s / len(times) / count
        for contender, times in samples.items()
        if isinstance(times, Times)
    }
    return {"name": name, "description": description, "peer": peer, "rows": rows, "costs": costs}


def table(case: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows that show a case's result."""
    headings = ["", "median ms", "p99 ms", "per second", f"time / {case['peer']}", "samples"]
    return headings, [
        [
            row["contender"],
            f"{row['median_s'] * 1e3:.2f}",
            f"{row['p99_s'] * 1e3:.2f}",
            f"{row['per_second']:.0f}",
            f"{row['ratio']:.2f}",
            str(len(row["samples_s"])),
        ]
        for row in case["rows"]
    ]
