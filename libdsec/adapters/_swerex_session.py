"""Implements SWE-ReX's bash sessions on DSec's sessions and terminals."""

import contextlib
import re
import time
from collections.abc import Sequence

import anyio
from swerex.exceptions import BashIncorrectSyntaxError, CommandTimeoutError, NonZeroExitCodeError
from swerex.runtime.abstract import BashAction, BashInterruptAction, BashObservation

from libdsec.process import Process
from libdsec.results import Result
from libdsec.sandbox import Sandbox
from libdsec.session import Session

PROMPT = "SHELLPS1PREFIX"
"""What SWE-ReX reports as matched when the shell is ready again."""
_MAX_UNREAD_CHARACTERS = 16 << 20
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[@-_])")
# This prints a script that recreates the shell's directory, variables, functions and aliases.
_STATE = "printf 'cd %q\\n' \"$PWD\"; export -p; declare -f; echo shopt -s expand_aliases; alias"


def text_of(output: bytes) -> str:
    return output.decode(errors="backslashreplace")


def _plain(output: str) -> str:
    """Remove a terminal's escape sequences and carriage returns from output."""
    return _ESCAPE.sub("", output).replace("\r\n", "\n")


def check_exit(command: object, result: Result, error_msg: str) -> None:
    """Raise SWE-ReX's `NonZeroExitCodeError` if the command has failed."""
    if result.exit_code != 0:
        output = text_of(result.stdout_bytes + result.stderr_bytes)
        message = f"Command {command!r} failed with exit code {result.exit_code}:\n{output!r}"
        raise NonZeroExitCodeError(f"{error_msg}: {message}" if error_msg else message)


def timeout_error(command: object, seconds: float | None) -> CommandTimeoutError:
    return CommandTimeoutError(f"timeout after {seconds} seconds while running command {command!r}")


class BashSession:
    """One of SWE-ReX's bash sessions.

    Ordinary commands run in a DSec session. An interactive command starts a program in a terminal,
    with a copy of that session's state, and later commands are typed into it until it ends.
    """

    def __init__(self, sandbox: Sandbox, shell: Session) -> None:
        self._sandbox = sandbox
        self._shell = shell
        self._program: Process | None = None
        self._unread = ""

    async def run(self, action: BashAction) -> BashObservation:
        is_interactive = action.is_interactive_command or action.is_interactive_quit
        if self._program or is_interactive or (action.expect and action.check == "ignore"):
            return await self._type(action)
        syntax = await self._sandbox.exec(["bash", "-n", "-O", "extglob"], stdin=action.command)
        if syntax.exit_code == 2:
            raise BashIncorrectSyntaxError(
                f"bash cannot parse {action.command!r}:\n{syntax.stderr}",
                extra_info={"bash_stdout": syntax.stdout, "bash_stderr": syntax.stderr},
            )
        result = await self._shell.run_shell(
            action.command, timeout=action.timeout, merge_stderr=True
        )
        if result.outcome == "timed_out":
            raise timeout_error(action.command, action.timeout)
        if action.check == "raise":
            check_exit(action.command, result, action.error_msg)
        code = None if action.check == "ignore" else result.exit_code
        output = _plain(text_of(result.stdout_bytes))
        return BashObservation(output=output, exit_code=code, expect_string=PROMPT)

    async def _type(self, action: BashAction) -> BashObservation:
        """Type a command into the interactive program, or start the command as that program."""
        if self._program:
            with contextlib.suppress(BrokenPipeError):
                await self._program.write(f"{action.command}\n")
        else:
            state = (await self._shell.run_shell(_STATE)).stdout_bytes
            script = b"{\n%b} 2>/dev/null; stty -echo\n%b" % (state, action.command.encode())
            argv = [b"bash", b"-c", script]
            self._program = await self._sandbox.spawn(argv, pty=True, on_gap="skip")
        try:
            output, matched = await self._expect(action.expect, action.timeout)
        except TimeoutError:
            raise timeout_error(action.command, action.timeout) from None
        output = output.lstrip().removeprefix(action.command.strip()).strip()
        return BashObservation(output=output, exit_code=0, expect_string=matched)

    async def _expect(self, patterns: Sequence[str], seconds: float | None) -> tuple[str, str]:
        """Read until a pattern matches or the program ends.

        Return the output before the earliest match, and the pattern that matched.
        """
        assert self._program
        program = self._program
        deadline = time.monotonic() + (seconds or 0)
        while True:
            searches = (re.search(pattern, self._unread, re.S) for pattern in patterns)
            matches = [match for match in searches if match]
            if matches:
                first = min(matches, key=lambda match: match.start())
                output = self._unread[: first.start()]
                self._unread = self._unread[first.end() :]
                return _plain(output), first.re.pattern
            with anyio.fail_after(None if seconds is None else deadline - time.monotonic()):
                piece = await program.stdout.text().read()
            if not piece:
                return await self._end_program(), PROMPT
            self._unread = (self._unread + piece)[-_MAX_UNREAD_CHARACTERS:]

    async def _end_program(self) -> str:
        """End any interactive program, and return its output that has not been read."""
        program = self._program
        output = self._unread
        self._program = None
        self._unread = ""
        if program:
            await program.close()
        return _plain(output)

    async def interrupt(self, action: BashInterruptAction) -> BashObservation:
        """Interrupt the running command. End an interactive program that ignores Ctrl-C."""
        await self._shell.interrupt()
        for _ in range(action.n_retry):
            if self._program is None:
                break
            with contextlib.suppress(BrokenPipeError):
                await self._program.write("\x03")
            with contextlib.suppress(TimeoutError):
                output, matched = await self._expect(action.expect, action.timeout)
                return BashObservation(output=output.strip(), exit_code=0, expect_string=matched)
        output = await self._end_program()
        return BashObservation(output=output.strip(), exit_code=0, expect_string=PROMPT)

    async def close(self) -> None:
        await self._end_program()
        await self._shell.close()
