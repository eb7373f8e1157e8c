"""The manual's examples run and print what they say, and it names every call."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

import libdsec
from dsec.tools.dsecctl.main import main
from support.nodes import BIN

CHECKOUT = Path(__file__).parents[2]


def examples(language, *pages):
    """Return the pages' code blocks in one language, as a test's parameters."""
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
        )
    ]


@pytest.fixture
def output_of(node, embedded_config, tmp_path):
    env = {"DSEC_ADDRESS": node.address, "DSEC_CONFIG": str(embedded_config)}
    env = os.environ | env | {"PATH": f"{BIN}:{os.environ['PATH']}"}

    def run(*command):
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    "code",
    examples(
        "python",
        "README.md",
        "docs/tutorial.md",
        "docs/sdk.md",
        "docs/faults.md",
        "docs/layers.md",
        "docs/density.md",
        "docs/rollouts.md",
        "docs/network.md",
        "docs/fncall.md",
        "docs/vms.md",
        "docs/reward-integrity.md",
        "docs/jobs.md",
    )
    + examples("python", "docs/training.md")[:1],  # The others need their frameworks.
)
def test_a_python_example(request, code, output_of):
    if "run_microvm" in code:
        request.getfixturevalue("guest_kernel")
    assert output_of(sys.executable, "-Pc", code) == re.findall(r"print\(.*\)  # (.*)", code)


@pytest.mark.parametrize(
    "code",
    examples(
        "sh",
        "docs/cli.md",
        "docs/images.md",
        "docs/layers.md",
        "docs/reward-integrity.md",
        "docs/audit.md",
    ),
)
def test_a_shell_example(code, output_of):
    assert output_of("bash", "-ec", code) == re.findall(r"  # (.*)", code)


def test_every_call_is_in_the_manual():
    manual = (CHECKOUT / "docs/sdk.md").read_text()
    names = {*libdsec.__all__}
    for kind in (getattr(libdsec, name) for name in libdsec.__all__):
        if not issubclass(kind, Exception):
            names |= {name for name, _ in inspect.getmembers(kind, inspect.isfunction)}
    assert not [n for n in names if n[0] != "_" and not re.search(rf"`[^`\n]*\b{n}\b", manual)]


def test_every_subcommand_and_option_is_in_the_manual():
    manual = (CHECKOUT / "docs/cli.md").read_text()

    def missing(command):
        for option in command.params:
            shown = isinstance(option, click.Option) and not option.hidden
            if shown and not any(re.search(rf"[`\[ ]{name}\b", manual) for name in option.opts):
                yield option.opts
        for name, inner in getattr(command, "commands", {}).items():
            pattern = rf"`(bench |image |layer |rollout |vm |cluster |project |job |task )?{name}\b"
            if re.search(pattern, manual):
                yield from missing(inner)
            else:
                yield name

    assert [*missing(main)] == []
