"""The fixtures for the tests of what a job shows afterwards."""

import os
import subprocess

import pytest

from support.nodes import BIN


@pytest.fixture
def job():
    """Return a name that no other test's job has."""
    return f"job-{os.urandom(6).hex()}"


@pytest.fixture
def dsecctl(node):
    """Return a function that runs `dsecctl` on the shared node, and returns its output."""

    def run(*words, **options):
        command = [BIN / "dsecctl", f"--address={node.address}", *words]
        done = subprocess.run(command, capture_output=True, **{"text": True} | options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
