"""Drives KSM, the kernel's scanner that merges equal pages.

The scanner belongs to the whole host, so its settings are put back afterwards.
"""

import contextlib
import fcntl
import json
import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import trio

from libdsec.errors import Unsupported

DIRECTORY = Path("/sys/kernel/mm/ksm")
_SAVED = Path("/run/dsec/ksm.json")
_SETTINGS = ("pages_to_scan", "sleep_millisecs", "run")
_SLEEP_MS = 20
_FEWEST_PAGES, _MAX_PAGES = 64, 8192
_INTERVAL_S = 1
_LEAST_YIELD = 0.005
_PROBE = """import ctypes, os
if ctypes.CDLL(None).prctl(67, 1, 0, 0, 0) == 0:
    os.execv("/bin/sh", ["sh", "-c", "cat /proc/self/smaps"])"""


def _read(name: str) -> int:
    return int((DIRECTORY / name).read_text())


def _write(name: str, value: int) -> None:
    (DIRECTORY / name).write_text(str(value))


def saved_bytes() -> int:
    """Return the memory that merging saves, on the whole host."""
    return _read("pages_sharing") * mmap.PAGESIZE


def restore_if_unused() -> bool:
    """Put the host's settings back if no daemon is using the scanner, and say whether it did."""
    try:
        saved = _SAVED.open("r+")
    except FileNotFoundError:
        return False
    with saved:
        try:
            fcntl.flock(saved, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        settings = json.loads(saved.readline() or "{}")
        for name, value in settings.items():
            with contextlib.suppress(OSError):  # the kernel's own advisor may hold one
                _write(name, value)
        saved.truncate(0)
    return bool(settings)


class Scanner:
    """One daemon's use of the scanner.

    The first daemon on a host saves the scanner's settings, and the last puts them back.
    """

    def __init__(self) -> None:
        probe = subprocess.run([sys.executable, "-ISc", _PROBE], capture_output=True)
        if b" mg" not in probe.stdout or not os.access(DIRECTORY / "run", os.W_OK):
            raise Unsupported("ksm needs Linux 6.7 or later with CONFIG_KSM, and a writable /sys")
        _SAVED.parent.mkdir(exist_ok=True)
        self._saved = _SAVED.open("a+")
        fcntl.flock(self._saved, fcntl.LOCK_SH)
        if not self._saved.seek(0, os.SEEK_END):
            print(
                json.dumps({name: _read(name) for name in _SETTINGS}), file=self._saved, flush=True
            )
        self._has_news = trio.Event()
        _write("sleep_millisecs", _SLEEP_MS)
        _write("run", 1)

    def close(self) -> None:
        self._saved.close()
        restore_if_unused()

    def note_new_sandbox(self) -> None:
        self._has_news.set()

    def _set_pace(self, pages: int) -> None:
        with contextlib.suppress(OSError):
            _write("pages_to_scan", max(_FEWEST_PAGES, min(pages, _MAX_PAGES)))

    async def tune(self, is_in_use: Callable[[], bool]) -> None:
        """Speed the scanner up while it merges pages, and slow it after each pass that does not."""
        # A page is merged only in the second pass that finds it unchanged.
        trial_ends = 0
        while True:
            if not is_in_use():
                self._set_pace(_FEWEST_PAGES)
                await self._has_news.wait()
            if self._has_news.is_set():
                self._has_news = trio.Event()
                trial_ends = _read("full_scans") + 3
                self._set_pace(max(_read("pages_to_scan"), _MAX_PAGES // 4))
            scanned, merged = _read("pages_scanned"), _read("pages_sharing")
            await trio.sleep(_INTERVAL_S)
            scanned, merged = _read("pages_scanned") - scanned, _read("pages_sharing") - merged
            if merged > _LEAST_YIELD * scanned:
                trial_ends = _read("full_scans") + 2
                self._set_pace(2 * _read("pages_to_scan"))
            elif _read("full_scans") >= trial_ends:
                self._set_pace(_read("pages_to_scan") // 4)
