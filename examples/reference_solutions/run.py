"""Runs HumanEval's and MBPP's reference solutions as function calls, and as plain subprocesses.

It compares each program's two results, and the two rates. It needs a running dsecd with the starter
image. The subprocesses are not isolated, so give it only data sets that you trust.
"""

import argparse
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from libdsec import DSecFnCallArgs
from libdsec.sync import DSecClient

TIMEOUT_S = 60
KILLED = 137

Outcome = tuple[int, bytes, list[bytes]]
"""The exit code, the output, and the last line of the errors, since a traceback names the file."""


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read a list in JSON or a file of JSON lines, which may be compressed with gzip."""
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = data.decode("utf-8-sig")
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def program(row: dict[str, Any]) -> str:
    """Return a row's reference solution, followed by its tests."""
    if "canonical_solution" in row:
        solution = row["prompt"] + row["canonical_solution"]
        return f"{solution}\n{row['test']}\ncheck({row['entry_point']})\n"
    # MBPP's copy in InterCode has other names for the columns.
    solution = row.get("code") or row["gold"]
    tests = row.get("test_list") or row["tests"]
    setup = [*row.get("test_imports", ()), row.get("test_setup_code", "")]
    return "\n".join([solution, *setup, *tests, ""])


def as_function_calls(client: DSecClient, image: str, programs: list[str]) -> list[Outcome]:
    results = client.run_fncall_many(
        DSecFnCallArgs(image, each, timeout=TIMEOUT_S) for each in programs
    )
    return [(x.exit_code, x.stdout_bytes, x.stderr_bytes.splitlines()[-1:]) for x in results]


def as_subprocesses(python: str, programs: list[str]) -> list[Outcome]:
    def run(source: str) -> Outcome:
        try:
            done = subprocess.run(
                [python, "-"],
                input=source.encode(),
                capture_output=True,
                timeout=TIMEOUT_S,
                cwd=directory,
            )
        except subprocess.TimeoutExpired as error:
            return KILLED, error.stdout or b"", (error.stderr or b"").splitlines()[-1:]
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:]

    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(cores) as pool:
        return list(pool.map(run, programs))


def compare(client: DSecClient, path: Path, options: argparse.Namespace) -> bool:
    """Print one data set's results and rates, and return whether all the results are the same."""
    programs = [program(row) for row in read_rows(path)]
    ways: dict[str, Callable[[], list[Outcome]]] = {
        "function calls": lambda: as_function_calls(client, options.image, programs),
        "subprocesses": lambda: as_subprocesses(options.python, programs),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    rounds = []
    for _ in range(options.rounds):
        for name, run in ways.items():
            started = time.monotonic()
            rounds.append(run())
            rates[name].append(len(programs) / (time.monotonic() - started))

    by_program = [*zip(*rounds, strict=True)]
    different = [
        n for n, outcomes in enumerate(by_program) if any(x != outcomes[0] for x in outcomes)
    ]
    passed = sum(exit_code == 0 for exit_code, _, _ in rounds[0])
    same = len(programs) - len(different)
    print(
        f"{path.name}: {passed} of {len(programs)} pass, and {same} have the same result both ways"
    )
    for name, values in rates.items():
        print(f"  {name:<15} {statistics.median(values):7.1f} programs a second")
    for number in different:
        print(f"  row {number + 1} differs: {by_program[number]!r:.500}")
    return not different


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="HumanEval or MBPP")
    parser.add_argument("--image", default="debian")
    parser.add_argument("--python", default="/usr/bin/python3", help="for the subprocesses")
    parser.add_argument("--rounds", type=int, default=3, help="the rates are their medians")
    arguments = parser.parse_args()
    with DSecClient() as connected:
        agreements = [compare(connected, each, arguments) for each in arguments.files]
    sys.exit(0 if all(agreements) else 1)
