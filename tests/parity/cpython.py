"""Runs CPython's own test suite, through regrtest and its JUnit report."""

import re
from collections import Counter
from xml.etree import ElementTree

from parity.suites import FAILED, PASSED, SKIPPED, Output, Suite, Verdict

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(5[5-7][0-9]{3}|6553[45]);")
"""regrtest copies the tests' output into its report, with characters that XML does not allow."""
_NEED_ONLY_LOOPBACK = ("test_socketserver",)
"""These get regrtest's `network` resource. Without it, tests that need a network are skipped."""
_WITHOUT_CAPTURE = (
    "-c 'import unittest; unittest.TestResult.buffer = property(lambda _: False, lambda *_: None); "
    "from test.libregrtest import main; main()'"
)
"""Starts regrtest without capturing the tests' output. With it, regrtest crashes in test_socket."""


def _script(module: str) -> str:
    resources = "--use=network" if module in _NEED_ONLY_LOOPBACK else ""
    regrtest = _WITHOUT_CAPTURE if module == "test_socket" else "-m test"
    return (
        f"python3 {regrtest} {resources} --junit-xml /var/tmp/report.xml {module} >&2; "
        "status=$?; cat /var/tmp/report.xml; exit $status"
    )


def _verdict(case: ElementTree.Element) -> Verdict:
    for tag, status in (("error", FAILED), ("failure", FAILED), ("skipped", SKIPPED)):
        if (found := case.find(tag)) is not None:
            return Verdict(status, found.text or "")
    return Verdict(PASSED)


def _parse(module: str, output: Output) -> dict[str, Verdict] | None:
    if "Tests result: " not in output.stderr or "(uncaught exception)" in output.stderr:
        return None
    verdicts, seen = {}, Counter[str]()
    report = ElementTree.fromstring(_NOT_XML.sub("", output.stdout) or "<testsuites/>")
    for case in report.iter("testcase"):
        if name := case.get("name", "").removeprefix(f"test.{module}."):
            seen[name] += 1  # a module may run a test twice, with and without its C accelerator
            verdicts[name if seen[name] == 1 else f"{name}#{seen[name]}"] = _verdict(case)
    if not verdicts:  # the whole module was skipped, or has only doctests
        status = SKIPPED if re.search("1 test (skipped|run no tests)", output.stderr) else PASSED
        verdicts[module] = Verdict(FAILED if output.exit_code else status, output.stderr)
    return verdicts


SUITE = Suite(
    name="cpython",
    list_script="python3 -m test --list-tests",
    script=_script,
    parse=_parse,
    timeout=1200,
    short=(
        *("test_os", "test_posix", "test_shutil", "test_fcntl", "test_resource", "test_pty"),
        *("test_tempfile", "test_mmap", "test_posixpath"),
    ),
    left_out={"test_idle": "It cannot be imported without Tk"},
)
