"""Waits for one of Harbor's commands, and ends it as Docker's environment would."""

import contextlib

import anyio
from harbor.environments.base import ExecResult, OutputCallback

from libdsec.adapters._harbor_errors import Faults
from libdsec.errors import DSecError
from libdsec.process import Process
from libdsec.sandbox import Sandbox

MAX_OUTPUT_BYTES = 64 << 20
_KILL_TIMEOUT_S = 5


async def _wait(
    process: Process, timeout_s: float | None, on_output: OutputCallback | None
) -> ExecResult:
    """Wait for a process, pass its lines to any `on_output`, and return Harbor's result.

    The node times the wait, so that time in which the node was away does not count.
    """
    lines: list[str] = []

    async def pass_on_lines() -> None:
        assert on_output
        size = 0
        async for line in process.stdout.lines():
            size += len(line)
            if size <= MAX_OUTPUT_BYTES:
                lines.append(line)
            await on_output(line, "stdout")

    try:
        async with anyio.create_task_group() as tasks:
            if on_output:
                tasks.start_soon(pass_on_lines)
            result = await process.wait(timeout_s)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    output = "".join(lines) if on_output else result.stdout
    return ExecResult(stdout=output or None, return_code=result.exit_code)


async def _kill(sandbox: Sandbox, process: Process) -> None:
    """Kill only the command's own process, and raise any fault that has touched the command."""
    with anyio.CancelScope(shield=True):
        # The node does not know that the kill stands for a timeout. Asked now, it counts a stall
        # that has held the command up.
        await sandbox.info()
        await process.send_signal("KILL")
        with contextlib.suppress(TimeoutError):
            await process.wait(_KILL_TIMEOUT_S)


async def result_of(
    sandbox: Sandbox,
    process: Process,
    timeout_s: float | None,
    on_output: OutputCallback | None,
    faults: Faults,
) -> ExecResult:
    """Return the result of a command, and kill it on a timeout or a cancellation.

    Processes that the command has started go on, as under Docker.
    """
    try:
        return await _wait(process, timeout_s, on_output)
    except TimeoutError:
        await _kill(sandbox, process)
        raise RuntimeError(f"Command timed out after {timeout_s} seconds") from None
    except anyio.get_cancelled_exc_class():
        try:
            await _kill(sandbox, process)
        except DSecError as error:  # the cancellation has to go on, so it is raised later
            faults.note(error)
        raise
