"""Tests that lower host-wide limits and then exhaust them. They run only when named, in the lab."""

import contextlib
from pathlib import Path

import pytest

from libdsec import Unavailable
from support.nodes import SLOWNESS, wait_until

SETTINGS = Path("/proc/sys")
OPEN_TERMINALS = "import os\nfor _ in range({}): os.openpty()"
SET_UP_AIO = """import ctypes
if ctypes.CDLL(None).syscall(206, {}, ctypes.byref(ctypes.c_ulong())): exit(1)"""
HOLD = "\nimport time; time.sleep(900)"


@contextlib.contextmanager
def setting(name, value):
    """Change a host-wide kernel setting for the length of a `with` block."""
    assert SLOWNESS > 1, "this changes a setting of the whole host: run it with `tools/dev lab`"
    before = (SETTINGS / name).read_text()
    (SETTINGS / name).write_text(str(value))
    try:
        yield
    finally:
        (SETTINGS / name).write_text(before)


def count(name):
    """Return the number in a file under /proc/sys."""
    return int((SETTINGS / name).read_text())


def test_the_hosts_terminals_run_out(create):
    hog, honest = create(), create()
    with setting("kernel/pty/max", count("kernel/pty/reserve") + count("kernel/pty/nr") + 201):
        assert hog.exec(["python3", "-c", OPEN_TERMINALS.format(999)]).exit_code == 1
        hog.spawn(["python3", "-c", OPEN_TERMINALS.format(200) + HOLD])
        wait_until(lambda: len(hog.list_dir("/dev/pts")) > 200)
        with pytest.raises(Unavailable, match="terminals"):
            honest.spawn(["true"], pty=True)
        with pytest.raises(Unavailable, match="terminals"):
            honest.exec(["python3", "-c", OPEN_TERMINALS.format(1)])
        assert honest.exec(["true"]).exit_code == 0
        assert hog.exec(["python3", "-c", OPEN_TERMINALS.format(1)]).exit_code == 1


def test_the_hosts_asynchronous_io_contexts_run_out(create):
    hog, honest = create(), create()
    with setting("fs/aio-max-nr", 1000):
        hog.spawn(["python3", "-c", SET_UP_AIO.format(990) + HOLD])
        wait_until(lambda: count("fs/aio-nr") >= 990)
        with pytest.raises(Unavailable, match="asynchronous I/O"):
            honest.exec(["python3", "-c", SET_UP_AIO.format(128)])
        assert hog.exec(["python3", "-c", SET_UP_AIO.format(128)]).exit_code == 1
        assert hog.verify("false", paths=["/srv"]).exit_code == 1
