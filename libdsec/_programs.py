"""Runs a program on the caller's machine, in such a way that a cancelled call ends it."""

import contextlib
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from libdsec._requester import Requester

_TIDYING_S = 5


async def run_program(
    requester: Requester,
    command: Sequence[str],
    log: Path,
    meanwhile: Callable[[], object],
    env: Mapping[str, str] | None = None,
    *,
    output: Path | None = None,
) -> int:
    """Run a program, and return its exit code.

    Its errors are added to `log`, and so is its output unless that is to replace the file `output`.
    `meanwhile` is called a few times a second while it runs.
    """
    with log.open("ab") as stderr, output.open("wb") if output else log.open("ab") as stdout:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env
        )

    def wait(seconds: float = 0.2) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        return process.returncode

    try:
        while (code := await requester.transport.blocking(wait)) is None:
            meanwhile()
        return code
    finally:
        process.terminate()
        if process.returncode is None:
            await requester.transport.shielded(
                requester.transport.blocking(lambda: wait(_TIDYING_S))
            )
        process.kill()
        process.wait()
