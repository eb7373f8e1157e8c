"""Reads JUnit reports, which a grader's command has written and so cannot be trusted."""

import re
from collections.abc import Iterable, Mapping
from xml.parsers import expat

_STATUS_OF_ELEMENT = {"failure": "failed", "error": "error", "skipped": "skipped"}
_NOT_RUN = {"notrun", "disabled", "skipped", "suppressed"}
_BEST_FIRST = ("passed", "skipped", "failed", "error")


class BadReport(Exception):
    """The content is not a JUnit report."""


def read_report(content: bytes) -> list[tuple[str, str, str]]:
    """Return each test case's class, name and status."""
    cases: list[tuple[str, str, str]] = []
    open_elements: list[str] = []

    def start(element: str, attributes: dict[str, str]) -> None:
        if element == "testcase":
            said = {attributes.get("status"), attributes.get("result")}
            status = "skipped" if said & _NOT_RUN else "passed"
            cases.append((attributes.get("classname", ""), attributes.get("name", ""), status))
        elif element in _STATUS_OF_ELEMENT and open_elements[-1:] == ["testcase"]:
            owner, name, status = cases[-1]
            cases[-1] = (owner, name, _worst([status, _STATUS_OF_ELEMENT[element]]))
        open_elements.append(element)

    def refuse_doctype(*fields: object) -> None:
        raise BadReport("it has a DOCTYPE")  # Its entities could expand without bound.

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda element: open_elements.pop()
    parser.StartDoctypeDeclHandler = refuse_doctype
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise BadReport(f"it is not XML: {error}"[:200]) from None
    return cases


def _worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=_BEST_FIRST.index, default="missing")


def dotted(name: str) -> str:
    """Turn one of pytest's node ids into its class and name, as a report has them."""
    start, bracket, parameters = name.partition("[")
    if "::" not in start:
        return name
    file, *rest = start.split("::")
    module = re.sub(r"\.py$", "", file).replace("/", ".")
    return ".".join([module, *rest]) + bracket + parameters


def not_passed(required: Iterable[str], cases: Iterable[tuple[str, str, str]]) -> dict[str, str]:
    """Return the status of each required test that has not passed.

    A name may stand for several cases, as one that ends with `*` does. Then all of them must pass.
    """
    by_name: dict[str, list[str]] = {}
    for owner, name, status in cases:
        for key in {name, f"{owner}.{name}"}:
            by_name.setdefault(key, []).append(status)
    statuses = {name: _worst(_statuses_of(name, by_name)) for name in required}
    return {name: status for name, status in statuses.items() if status != "passed"}


def _statuses_of(name: str, by_name: Mapping[str, list[str]]) -> list[str]:
    if exact := by_name.get(name) or by_name.get(dotted(name)):
        return exact
    if not name.endswith("*"):
        return []
    starts = (name[:-1], dotted(name)[:-1])
    return [status for key, each in by_name.items() if key.startswith(starts) for status in each]
