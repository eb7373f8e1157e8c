"""Each test runs a framework's own programs, from the environment that `tools/dev` made for it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def environment(request):
    """Give the virtual environment of the test's framework."""
    return CHECKOUT / "build/frameworks" / request.node.get_closest_marker("framework").args[0]


@pytest.fixture
def run(environment, node, tmp_path):
    """Give a function that runs a command in the framework's environment, and returns its output.

    The command runs in `tmp_path`, which has the files of `programs`. No sandbox may be left when
    the test ends.
    """

    def run(*command, check=True, alone=True):
        env = os.environ | {"HOME": str(tmp_path / "home"), "DSEC_ADDRESS": node.address}
        env |= {"PATH": f"{environment}/bin:{env['PATH']}", "COLUMNS": "200"}
        env |= {"HARBOR_TELEMETRY": "0", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        env["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"
        if alone:  # with only loopback, so that no framework can reach the internet
            script = 'ip link set lo up; exec "$@"'
            command = ["unshare", "--net", "sh", "-c", script, "-", *command]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        if not check:
            return done.stdout + done.stderr
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for each in Path(__file__).with_name("programs").glob("*.py"):
        (tmp_path / each.name).write_bytes(each.read_bytes())
    (tmp_path / "home").mkdir()
    before = {each.id for each in node.client.list()}
    yield run
    assert {each.id for each in node.client.list()} <= before


@pytest.fixture
def recipe():
    """Give a function that returns the code blocks of one language in a section of the docs."""

    def find(heading, language, page="integrations.md"):
        manual = (CHECKOUT / "docs" / page).read_text()
        section = manual.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)

    return find
