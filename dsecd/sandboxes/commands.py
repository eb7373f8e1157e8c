"""Builds what aether needs to start a program in a sandbox, and reads how the program ended."""

import errno
import os
import posixpath
import signal
from collections.abc import Mapping

from dsec.dsecd._native import lib
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.aether import Op
from dsec.isolation.aether_frames import Done, Program
from libdsec.checks import MAX_WORD_BYTES
from libdsec.errors import FileError, InvalidArgument, SessionEnded, Unavailable
from libdsec.results import Outcome

MAIN_PROCESS = b"main".ljust(16)
"""The id of the operation that runs a sandbox's main process."""
MAX_ARGUMENT_BYTES = (2 << 20) - (16 << 10)
"""The limit on arguments and variables together: the kernel's, less a margin."""
SHOWN_BYTES = 1000
"""How much of a program's output goes into an error's message."""

_BYTES_PER_WORD = 9  # The kernel counts each word's pointer and its final zero too.
_KILLED = 128 + signal.SIGKILL
_LIMITS = {errno.E2BIG: "More entries than max_entries", errno.EFBIG: "Larger than the limit"}


def starts_at_home(path: bytes) -> bool:
    return path == b"~" or path.startswith(b"~/")


def absolute(sandbox: Sandbox, path: bytes, home: str | None) -> bytes:
    """Resolve a path against the workdir, or against `home` if it starts with `~`.

    `home` is the variable HOME. If that is not set, the `~` stays, and aether looks the user's
    home up in the sandbox's own /etc/passwd, as it does to set HOME for a command.
    """
    if starts_at_home(path):
        if not home:
            return path
        path = home.encode(errors="surrogateescape").rstrip(b"/") + path[1:] or b"/"
    return posixpath.join(sandbox.info.workdir.encode(), path)


def shell_arguments(script: bytes) -> list[bytes]:
    """Return the shell's arguments. A script too long to be one argument is passed as several."""
    if len(script) <= MAX_WORD_BYTES:
        return [b"-c", b"--", script] if script.startswith((b"-", b"+")) else [b"-c", script]
    parts = []
    while script:
        size = MAX_WORD_BYTES
        # Cut between characters: bytes 0x80 to 0xBF continue one.
        while size > MAX_WORD_BYTES - 3 and script[size : size + 1] and script[size] >> 6 == 2:
            size -= 1
        parts.append(script[:size])
        script = script[size:]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return [b"-c", f'eval "set --; {joined}"'.encode(), b"bash", *parts]


def program(
    sandbox: Sandbox,
    argv: list[bytes],
    *,
    env: Mapping[str, str] | None = None,
    cwd: bytes = b".",
    user: bytes = b"",
    has_terminal: bool = False,
) -> Program:
    """Describe a program, with the sandbox's variables. An empty `user` is the sandbox's own."""
    variables = sandbox.setup.environment
    if sandbox.service_variables:
        variables = {**variables, **sandbox.service_variables}
    if env:
        variables = {**variables, **env}
    if has_terminal:
        variables = {"TERM": "xterm-256color"} | variables
    texts = [
        f"{name}={value}".encode(errors="surrogateescape") for name, value in variables.items()
    ]
    size = sum([len(word) + _BYTES_PER_WORD for word in argv + texts])
    if size > MAX_ARGUMENT_BYTES:
        raise InvalidArgument(
            f"the arguments and variables take {size} bytes; the limit is {MAX_ARGUMENT_BYTES}"
        )
    return Program(user, absolute(sandbox, cwd, variables.get("HOME")), argv, texts)


def check(done: Done, *, user: object = None, path: bytes | None = None) -> None:
    """Raise if an operation did not run, unless the sandbox's memory was too full for that.

    `user` and `path` are the request's, for the error's message.
    """
    match done.failure:
        case lib.FAILURE_NONE:
            pass
        case lib.FAILURE_USER:
            raise InvalidArgument(f"the sandbox has no user {user!r}")
        case lib.FAILURE_SESSION_ENDED:
            raise SessionEnded("the session's shell has exited, or the session was closed")
        case lib.FAILURE_TOO_MANY:
            raise InvalidArgument(
                f"the sandbox has {lib.AETHER_MAX_RETAINED} processes, sessions and connections, "
                "which is the limit; close some, or wait for those that have ended"
            )
        case lib.FAILURE_SPECIAL_FILE:
            raise FileError(done.errno, path, "Is a FIFO, a socket or a device")
        case lib.FAILURE_FILE:
            raise FileError(done.errno, path, _LIMITS.get(done.errno))
        case _ if done.errno != errno.ENOMEM:
            raise Unavailable(f"the node could not start the work: {os.strerror(done.errno)}")


async def start_retained(op: Op, *, user: object = None) -> int:
    """Wait for a process that is to outlive its call to start. If this raises, it is dropped.

    Returns its pid, or 0 if its program could not be started.
    """
    try:
        started = await op.accepted()
        if isinstance(started, Done):
            check(started, user=user)
            started = 0
    except BaseException:
        op.forget()
        raise
    op.ends_with_block = False
    return started


def ending(done: Done) -> tuple[int, Outcome]:
    """Return the exit code and the outcome of a command that `check` has passed."""
    if done.failure:  # The sandbox is too full for a command even to start.
        return _KILLED, "out_of_memory"
    if done.ending == lib.ENDED_BY_TIMEOUT:
        return _KILLED, "timed_out"
    return decode_wait_status(done.wait_status, done.oom_kills)


def decode_wait_status(status: int, oom_kills: int) -> tuple[int, Outcome]:
    """Return the exit code, as a shell gives it, and the outcome of a program that has ended."""
    signaled = os.WIFSIGNALED(status & 0xFFFF)
    code = 128 + (status & 0x7F) if signaled else status >> 8 & 0xFF
    # A shell whose last child was killed passes that on as its own exit code.
    if code == _KILLED and oom_kills:
        return code, "out_of_memory"
    return code, "signaled" if signaled else "exited"


async def output_tail(op: Op, done: Done) -> str:
    """Return the end of a finished command's output, for an error's message."""
    tail = b""
    for index, output in enumerate(done.outputs):
        if output.total:
            tail += (await op.read(index, max(0, output.total - SHOWN_BYTES), SHOWN_BYTES)).content
    return tail.decode(errors="replace").strip()
