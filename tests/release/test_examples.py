"""The examples in the docs of release 0.1.0 still work, whatever today's docs show.

Those that need only this host are run, and must print what their comments say. The others need
more hosts, a registry, systemd or a long benchmark, so their command lines are only parsed.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from dsec.dsecd.config import node_config
from dsec.tools.dsecctl.main import main
from support.nodes import BIN

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
TEXT = Path(__file__).with_name("examples-0.1.0.md").read_text()
PAGES = dict(section.split("\n", 1) for section in TEXT.split("\n## ")[1:])
PAGES_WHOSE_SHELL_RUNS = ["cli", "layers", "reward-integrity"]
# A framework gets only loopback, so that it cannot call home.
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "-"]


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def examples(language, pages):
    return [
        pytest.param(code, id=f"{page}-{number}")
        for page in pages
        for number, code in enumerate(blocks(language, page))
    ]


def example_with(words, language):
    [code] = [code for code in blocks(language, "integrations") if words in code]
    return code


def promised_by(code):
    return re.findall(r"print\(.*\)  # (.*)", code)


@pytest.fixture(scope="module")
def node(start_node):
    """Give a node of their own to the examples, whose keys today's docs may use too."""
    with start_node(cache_dir=None, lazy_load=True) as node:
        yield node


@pytest.fixture
def output_of(node, embedded_config, tmp_path):
    def run(*command, programs=BIN):
        env = os.environ | {
            "DSEC_ADDRESS": node.address,
            "DSEC_CONFIG": str(embedded_config),
            "HOME": str(tmp_path),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run


@pytest.mark.timeout(300)
@pytest.mark.parametrize("code", examples("python", [x for x in PAGES if x != "integrations"]))
def test_a_python_example(request, code, output_of):
    if "run_microvm" in code:
        request.getfixturevalue("guest_kernel")
    assert output_of(sys.executable, "-Pc", code) == promised_by(code)


@pytest.mark.parametrize("code", examples("sh", PAGES_WHOSE_SHELL_RUNS))
def test_a_shell_example(code, output_of):
    assert output_of("bash", "-ec", code) == re.findall(r"  # (.*)", code)


@pytest.mark.parametrize("code", examples("toml", PAGES))
def test_a_configuration_parses(code):
    node_config.parse(code.encode())


def other_dsecctl_lines():
    pages = [page for page in PAGES if page not in PAGES_WHOSE_SHELL_RUNS]
    shell = "".join(code for page in pages for code in blocks("(?:sh|console)", page))
    return re.findall(r"dsecctl (project token \w+|.*?)(?: +#| &&|\)?$)", shell, re.MULTILINE)


@pytest.mark.parametrize("line", other_dsecctl_lines())
def test_a_command_line_that_cannot_run_here_parses(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dsec-host").mkdir()
    Path("desktop.qcow2").touch()
    command = main
    words = shlex.split(line.replace("/mnt/guest", "."))
    while isinstance(command, click.Group):
        if command.name == "bench" and words[0] not in command.commands:
            words.insert(0, "run")
        command = command.commands[words.pop(0)]
    command.make_context("dsecctl", words)


def test_the_daemon_has_the_options_that_were_shown(output_of):
    [synopsis] = blocks("sh", "configuration")
    words = " ".join(output_of("dsecd", "--help")).split()
    assert set(re.findall(r"--[\w-]+", synopsis)) <= set(words)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("framework", "words"),
    [
        pytest.param("swe-rex", "from swerex", marks=pytest.mark.framework("swe-rex")),
        pytest.param("ray", "import ray", marks=pytest.mark.framework("ray")),
    ],
)
def test_a_frameworks_example(framework, words, output_of):
    code = example_with(words, "python")
    programs = CHECKOUT / "build/frameworks" / framework / "bin"
    assert output_of(*OFFLINE, "python", "-c", code, programs=programs) == promised_by(code)


@pytest.mark.timeout(300)
@pytest.mark.framework("inspect")
def test_the_example_for_inspect(output_of, tmp_path):
    preamble = (CHECKOUT / "tests/integrations/programs/no_tokenizer.py").read_text()
    (tmp_path / "task.py").write_text(preamble + example_with("from inspect_ai", "python"))
    line = example_with("inspect eval", "sh").splitlines()[-1]
    programs = CHECKOUT / "build/frameworks/inspect/bin"
    output_of(*OFFLINE, *line.split(), "--log-format=json", programs=programs)
    [log] = tmp_path.glob("logs/*.json")
    assert '"status": "success"' in log.read_text()
