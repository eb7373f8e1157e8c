"""Keeps processes from running while a test looks at what the others do."""

import contextlib
import ctypes
import os
import signal


@contextlib.contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def thread_held(tid):
    """Keep one thread from running, while the others of its process go on."""
    seize, interrupt, detach = 0x4206, 0x4207, 17
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(seize, tid, None, None) == 0
    try:
        assert ptrace(interrupt, tid, None, None) == 0
        assert os.WIFSTOPPED(os.waitpid(tid, 0)[1])
        yield
    finally:
        ptrace(detach, tid, None, None)
