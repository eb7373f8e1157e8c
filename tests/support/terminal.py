"""A real terminal: the host's tmux, which types the keys and renders the screen."""

import subprocess

import pytest

from support.nodes import wait_until


class Terminal:
    """A private tmux server with one window, whose keys and screen a test controls."""

    def __init__(self, socket):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", socket]

    def tmux(self, *words):
        return subprocess.run(
            [*self._tmux, *words], check=True, capture_output=True, text=True
        ).stdout

    def type(self, line):
        self.tmux("send-keys", "-l", line)
        self.press("Enter")

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def resize(self, rows, columns):
        self.tmux("resize-window", "-y", str(rows), "-x", str(columns))

    def screen(self):
        return self.tmux("capture-pane", "-pJ")

    def shows(self, text):
        try:
            wait_until(lambda: text in self.screen())
        except AssertionError:
            pytest.fail(f"{text!r} is not on the screen:\n{self.screen()}")
