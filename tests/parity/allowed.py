"""Reads the list of differences that are allowed because the documentation states them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

LIST = Path(__file__).with_name("allowed.toml")
PAGE = Path(__file__).resolve().parents[2] / "docs/like-docker.md"


@dataclass(frozen=True)
class Allowance:
    """One entry of `allowed.toml`, which describes the fields."""

    row: str
    runc: str
    sandbox: str
    tests: list[str]


def load(listing: Path = LIST, page: Path = PAGE) -> list[Allowance]:
    """Read the list. Raise ValueError if an entry names no row of a table on the page."""
    allowances = [Allowance(**entry) for entry in tomllib.loads(listing.read_text())["allowed"]]
    lines = page.read_text().splitlines()
    first_cells = [line.split("|")[1].strip() for line in lines if line.startswith("|")]
    for allowance in allowances:
        if not any(cell.startswith(allowance.row) for cell in first_cells):
            raise ValueError(f"{listing} names the row {allowance.row!r}, which {page} lacks")
    return allowances
