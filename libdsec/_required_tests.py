"""Holds a grader's result to the tests that its caller requires to pass."""

import dataclasses
from collections.abc import Mapping, Sequence

from libdsec._inputs import Content, to_bytes, to_content, to_files, to_list
from libdsec._requester import Requester
from libdsec.errors import InvalidArgument
from libdsec.hook_names import may_be_a_hook
from libdsec.protocol import operations
from libdsec.results import Result

MAX_REPORT_BYTES = 64 << 20
_SENT_BYTES = 32 << 10  # This is more of an output than the node keeps.


class RequiredTests:
    """The arguments `required_tests` and `junit_report` of one `verify`, checked."""

    def __init__(self, names: Sequence[str] | None, reports: str | Sequence[str] | None) -> None:
        if names is None or reports is None:
            raise InvalidArgument("required_tests and junit_report must be given together")
        self.names = to_list("required_tests", names, "tests' names")
        self.reports = (
            [reports] if isinstance(reports, str) else to_list("junit_report", reports, "paths")
        )
        for label, values in (("required_tests", self.names), ("junit_report", self.reports)):
            if not values or not all(isinstance(each, str) and each for each in values):
                raise InvalidArgument(f"{label} must have at least one name, and only names")

    def judge(self, result: Result, reports: Mapping[str, bytes]) -> tuple[Result, dict[str, str]]:
        """Return the result, which fails unless all the tests have passed, and those that have not.

        `reports` has the content of each report that the command has left.
        """
        from libdsec import _junit  # Few clients need an XML parser.

        cases = []
        causes = []
        for path in self.reports:
            try:
                cases += _junit.read_report(reports[path])
            except KeyError:
                causes.append(f"{path} is not a file of up to {MAX_REPORT_BYTES >> 20} MiB")
            except _junit.BadReport as error:
                causes.append(f"{path} is not a JUnit report: {error}")
        failed = _junit.not_passed(self.names, cases)
        if not failed or result.exit_code != 0:
            return result, failed
        name, status = next(iter(failed.items()))
        causes.append(
            f"{len(failed)} of the required tests did not pass, such as {name} ({status})"
        )
        said = "".join(f"\n{each}" for each in causes).encode(errors="backslashreplace") + b"\n"
        stderr = (result.stderr_bytes.removesuffix(b"\n") + said).removeprefix(b"\n")
        failure = dataclasses.replace(
            result, exit_code=1, outcome="tests_failed", stderr_bytes=stderr
        )
        return failure, failed


def hooks_among(files: Mapping[str, Content] | None) -> dict[bytes, bytes]:
    """Return those of a sandbox's starting files that the node has to know of."""
    hooks = {}
    for given, text in to_files(files).items():
        path, content = to_bytes("a file's path", given), to_content("a file", text)
        if may_be_a_hook(path.decode(errors="replace"), content):
            hooks[path] = content
    return hooks


async def record_verdict(requester: Requester, grader_id: str, result: Result) -> None:
    """Tell the node the verdict, for the agent's log and job. A replay's repeat changes nothing."""
    arguments = vars(result) | {
        "id": grader_id,
        "stdout_bytes": result.stdout_bytes[-_SENT_BYTES:],
        "stderr_bytes": result.stderr_bytes[-_SENT_BYTES:],
    }
    await Requester(requester.transport).call(operations.RECORD_VERDICT, arguments)
