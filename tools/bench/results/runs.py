"""Reads and checks the JSON file that `dsecctl bench -o` writes."""

import json
import math
from pathlib import Path
from typing import Any

from libdsec import InvalidArgument
from libdsec.versions import check_version

FORMAT = 1
MAX_BYTES = 256 << 20

Run = dict[str, Any]


def _check(run: Run) -> None:
    """Raise an error unless the run has all that the reports and comparisons use."""
    maps = (run["machine"], run["settings"], run.get("failed", {}), run.get("skipped", {}))
    if not all(isinstance(each, dict) for each in maps) or not 0 <= run["time"] < 1e11:
        raise ValueError("a part that should be a map is not, or its time is out of range")
    texts = [run["version"], run.get("commit", ""), *run["machine"], *run["settings"]]
    numbers: list[float] = []
    for case in run["cases"]:
        contenders = [row["contender"] for row in case["rows"]]
        texts += [case["name"], case["description"], *contenders]
        numbers += case.get("figures", {}).values()
        if contenders and case["peer"] not in contenders:
            raise ValueError(f"{case['name']} lacks its peer")
        for row in case["rows"]:
            times = [*row["samples_s"], *(row[x] for x in ("median_s", "p99_s", "ratio"))]
            numbers += [*times, row["per_second"]]
            if not row["samples_s"] or min(times) <= 0:
                raise ValueError(f"{case['name']} has no samples, or a time that is not above 0")
    if not all(isinstance(each, str) for each in texts) or not all(map(math.isfinite, numbers)):
        raise ValueError("a name is not text, or a number is not finite")


def read(path: Path) -> Run:
    """Return the run in a file. Refuse one that is malformed, too large, or of a newer format."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        run: Run = json.loads(data)
        check_version(path, found=run["format"], supported=FORMAT)
        _check(run)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidArgument(f"{path} is not from `dsecctl bench -o`: {cause}") from None
    return run


def title(run: Run) -> str:
    return f"DSec {run['version']} at {run.get('commit', 'an unknown commit')}"


def is_subject(case: dict[str, Any], row: dict[str, Any]) -> bool:
    """Return whether a row times DSec, and is neither the peer nor another program."""
    others = ("crun", "runc", "bubblewrap")
    return row["contender"] != case["peer"] and not row["contender"].startswith(others)
