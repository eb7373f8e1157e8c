"""The SWE-ReX deployment, driven with SWE-ReX's own request classes."""

import re

import pytest

pytestmark = pytest.mark.framework("swe-rex")


def test_its_own_classes(run):
    assert run("python", "swerex_calls.py").split() == ["sessions", "interrupts", "files"]


def test_the_recipe(run, recipe):
    [code] = recipe("SWE-ReX", "python")
    assert run("python", "-c", code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
