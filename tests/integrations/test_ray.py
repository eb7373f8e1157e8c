"""Ray's actors can pass clients, sandboxes and sessions to each other."""

import re

import pytest

pytestmark = [pytest.mark.framework("ray"), pytest.mark.timeout(300)]


def test_two_async_actors_share_a_sandbox(run):
    assert run("python", "ray_actors.py").splitlines()[-2:] == ["shared", "stopped False"]


def test_the_recipe(run, recipe):
    [code] = recipe("Ray", "python")
    assert run("python", "-c", code).splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
