"""Joining the caller's terminal to a command's."""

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
    for fd in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(fd)
            if rows and columns:
                return rows, columns
    return 24, 80


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """Every key then goes to the command, Ctrl-C too."""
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
    with contextlib.suppress(OSError, DSecError):
        while os.read(resized, 4096):
            process.resize(*_size())


def _hang_up(process: Process) -> None:
    """As when a terminal's window is closed, the daemons that were started in it go on."""
    with contextlib.suppress(DSecError):
        process.hang_up()


def run_in_terminal(
    sandbox: Sandbox, argv: list[bytes], interactive: bool, **options: Any
) -> Result:
    resized, on_resize = os.pipe()
    signal.signal(signal.SIGWINCH, lambda number, frame: os.write(on_resize, b"!"))
    with contextlib.ExitStack() as stack:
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
        return dataclasses.replace(result, stdout_bytes=b"", stderr_bytes=b"")  # it has been shown
