"""Shortens a grader's result to the verdict that goes into its agent's log."""

import dataclasses

from dsec.dsecd.core.call import Call
from dsec.dsecd.trajectories.secrets import Secrets
from libdsec import wire
from libdsec.results import Result

KEPT_BYTES = 16 << 10
"""How much of the end of each of a grader's outputs goes into its agent's log."""


class OutputEnds:
    """Keeps the ends of the outputs that a call sends before its result."""

    def __init__(self, call: Call) -> None:
        self._ends = {wire.STDOUT: b"", wire.STDERR: b""}
        self._next_tap = call.tap
        call.tap = self._take

    def _take(self, stream: int, offset: int, data: wire.Buffer) -> None:
        if stream in self._ends:  # One more byte shows that there were too many.
            self._ends[stream] = (self._ends[stream] + data[-KEPT_BYTES - 1 :])[-KEPT_BYTES - 1 :]
        if self._next_tap:
            self._next_tap(stream, offset, data)

    def shorten(self, result: Result, secrets: Secrets) -> Result:
        """Return the call's result with only the end of each output."""
        whole = dataclasses.replace(
            result,
            stdout_bytes=self._ends[wire.STDOUT] + result.stdout_bytes,
            stderr_bytes=self._ends[wire.STDERR] + result.stderr_bytes,
        )
        return shortened(whole, secrets)


def shortened(result: Result, secrets: Secrets) -> Result:
    """Return a result with only the end of each output."""
    outputs = (result.stdout_bytes, result.stderr_bytes)
    stdout, stderr = (
        secrets.without_cut_secret(each[-KEPT_BYTES:]) if len(each) > KEPT_BYTES else each
        for each in outputs
    )
    is_cut = result.truncated or (stdout, stderr) != outputs
    return dataclasses.replace(result, stdout_bytes=stdout, stderr_bytes=stderr, truncated=is_cut)
