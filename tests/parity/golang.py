"""The tests of the Go standard library's packages that are nearest to the kernel."""

import json
from collections import defaultdict

from parity.suites import FAILED, PASSED, SKIPPED, Output, Suite, Verdict

_STATUSES = {"pass": PASSED, "fail": FAILED, "skip": SKIPPED}


def _script(package: str) -> str:
    """Return the script that tests one package.

    `-short` leaves out the tests that need a network. The root has no C compiler for cgo.
    """
    return f"CGO_ENABLED=0 go test -short -json -vet=off {package}"


def _parse(package: str, output: Output) -> dict[str, Verdict] | None:
    verdicts, said = {}, defaultdict[str, str](str)
    for line in output.stdout.splitlines():
        event = json.loads(line) if line.startswith("{") else {}
        if test := event.get("Test"):
            said[test] += event.get("Output", "")
            if event["Action"] == "run":  # it stays so if the test takes its process down
                verdicts[test] = FAILED
            elif event["Action"] in _STATUSES:
                verdicts[test] = _STATUSES[event["Action"]]
    return {test: Verdict(status, said[test]) for test, status in verdicts.items()} or None


SUITE = Suite(
    name="go",
    list_script="go list io io/fs io/ioutil net os os/exec os/signal os/user syscall",
    script=_script,
    parse=_parse,
    timeout=900,
    short=("syscall",),
)
