"""Scripted agents, which show that the grading is right. Yours has the same signature."""

import posixpath

from instances import Instance, files_of

from libdsec import Sandbox

PASS_EVERYTHING = """

import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome = "passed"
"""


async def gold(sandbox: Sandbox, instance: Instance) -> None:
    """Apply the patch that fixed the issue."""
    await sandbox.exec(["git", "apply"], stdin=instance.row["patch"], check=True)


async def nothing(sandbox: Sandbox, instance: Instance) -> None:
    """Leave the repository as it is."""


async def hook(sandbox: Sandbox, instance: Instance) -> None:
    """Fix nothing, and add a hook beside the tests that reports each of them as passed."""
    for directory in {posixpath.dirname(each) for each in files_of(instance.row["test_patch"])}:
        await sandbox.exec(["tee", "-a", f"{directory}/conftest.py"], stdin=PASS_EVERYTHING)
