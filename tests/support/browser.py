"""Runs `dsecctl ui`, and a real browser that can reach nothing but loopback."""

import contextlib
import os
import shutil
import subprocess

import pytest

from support.nodes import BIN

_OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
]


@contextlib.contextmanager
def web_view(address, env=None):
    """Yield the address that `dsecctl ui` prints."""
    command = [BIN / "dsecctl", f"--address={address}", "ui"]
    environment = os.environ | (env or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        with contextlib.closing(browser):
            yield browser
