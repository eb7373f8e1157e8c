"""Connects the user's terminal to a command that runs in a pseudo-terminal, for `-t`."""

import contextlib
import dataclasses
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any

from libdsec import DSecError, Result
from libdsec.sync import Process, Sandbox

_STDIN = 0


def _size() -> tuple[int, int]:
    """Return the rows and columns of the user's terminal, or 24 by 80 if there is none."""
    for fd in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return 24, 80


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """Put the terminal in raw mode, so that every key goes to the command, Ctrl-C too."""
    settings = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have been closed
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, settings)


def _pass_keys(process: Process) -> None:
    with contextlib.suppress(OSError, DSecError):  # the main thread learns of any trouble too
        while keys := os.read(_STDIN, 64 << 10):
            process.write(keys)
        process.close_stdin()


def _pass_sizes(process: Process, resized: int) -> None:
    """Resize the command's terminal whenever a byte arrives on the pipe `resized`."""
    with contextlib.suppress(OSError, DSecError):
        while os.read(resized, 4096):
            process.resize(*_size())


@contextlib.contextmanager
def _endings_deferred() -> Iterator[None]:
    """Put off SIGHUP and SIGTERM until the block has ended. Ctrl-C still ends it at once."""
    received: list[int] = []
    handlers = {
        each: signal.signal(each, lambda number, frame: received.append(number))
        for each in (signal.SIGHUP, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in received:
            signal.raise_signal(each)


def _hang_up(process: Process) -> None:
    """Hang the command up. As when a window is closed, daemons that it has started go on."""
    with contextlib.suppress(DSecError):
        process.hang_up()


def run_in_terminal(
    sandbox: Sandbox, argv: list[bytes], interactive: bool, **options: Any
) -> Result:
    """Run a command in a pseudo-terminal, and show its output as it comes.

    With `interactive`, keys are passed on too. The result holds no output, since that has been
    shown.
    """
    resized, on_resize = os.pipe()
    signal.signal(signal.SIGWINCH, lambda number, frame: os.write(on_resize, b"!"))
    with contextlib.ExitStack() as stack:
        with _endings_deferred():  # The command may run before its handle has arrived.
            process = sandbox.spawn(argv, pty=_size(), lossless=True, **options)
            stack.callback(_hang_up, process)
        threading.Thread(target=_pass_sizes, args=(process, resized), daemon=True).start()
        if interactive:
            if os.isatty(_STDIN):
                stack.enter_context(_raw_keys())
            threading.Thread(target=_pass_keys, args=(process,), daemon=True).start()
        for data in process.stdout:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        result = process.wait()
        process.close()
        return dataclasses.replace(result, stdout_bytes=b"", stderr_bytes=b"")
