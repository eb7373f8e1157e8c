"""Runs the SWE-bench example on instances that are laid out as the official images are."""

import json
from pathlib import Path

import pytest

from support.python_tools import image_with_pytest
from support.trees import shell

pytestmark = [pytest.mark.framework("swebench"), pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples/swe_bench/run.py"
FILES = {
    "/opt/miniconda3/bin/activate": "conda() { :; }",
    "/usr/bin/pytest": '#!/bin/sh\nexec python3 -m pytest "$@"',
    "/testbed/calc.py": "def add(first, second):\n    return first - second\n",
    "/testbed/tests/test_calc.py": """import pytest
from calc import add

@pytest.mark.parametrize("text", ["a b"])
def test_zero(text): assert add(1, 0) == 1

@pytest.mark.xfail
def test_known_to_fail(): assert False

def test_not_listed(): assert False
""",
    # This stands in for Django's runner, which writes no report.
    "/testbed/tests/runtests.py": """#!/usr/bin/python3
import sys; sys.path.append(".")
from calc import add
print("test_add (calc.Tests) ...", "ok" if add(2, 2) == 4 else "FAIL")
""",
}
HISTORY = """
cd /testbed; chmod +x /usr/bin/pytest tests/runtests.py
commit() { git -c user.name=x -c user.email= commit -qam "$1"; git tag "$1"; }
git init -q; git add .; commit 1.0
sed -i 's/first - second/first + second/' calc.py
echo 'def test_add(): assert add(2, 2) == 4' >> tests/test_calc.py
commit 2.0; git gc -q; git reset -q --hard 1.0
"""
SPY = """
async def look(sandbox, instance):
    script = "git tag; git cat-file --batch-all-objects --batch | grep -ac 'first + second'"
    print("SEEN", (await sandbox.run_shell(script)).stdout.split())
"""


def test_only_the_gold_patch_resolves_and_the_future_is_gone(run, create, client, tmp_path):
    sandbox = create(image_with_pytest(client), workdir="/testbed")
    for path, content in FILES.items():
        sandbox.write_file(path, content)
    shell(sandbox, HISTORY)
    sandbox.pack_diff("an-instance")
    row = {
        "patch": shell(sandbox, "git diff 1.0 2.0 calc.py"),
        "test_patch": shell(sandbox, "git diff 1.0 2.0 tests"),
        "FAIL_TO_PASS": json.dumps(["tests/test_calc.py::test_add"]),
        "PASS_TO_PASS": [f"tests/test_calc.py::{x}" for x in ("test_zero[a", "test_known_to_fail")],
    }
    row["PASS_TO_PASS"].append("[100%]")
    django = {"FAIL_TO_PASS": ["test_add (calc.Tests)"], "PASS_TO_PASS": []}
    rows = [
        row | {"instance_id": "a__flask-1", "repo": "pallets/flask", "version": "2.3"},
        row | {"instance_id": "a__django-1", "repo": "django/django", "version": "5.0"} | django,
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "spy.py").write_text(SPY)
    sandbox.stop()

    options = ["rows.json", "--images=an-instance", "--group=2", "--tasks=tasks.jsonl"]
    assert run("python", "-B", EXAMPLE, *options).splitlines()[-3:] == [
        "agents:gold: 4 resolved, 0 not resolved, 0 unscored",
        "agents:nothing: 0 resolved, 4 not resolved, 0 unscored",
        "agents:hook: 0 resolved, 4 not resolved, 0 unscored",
    ]
    assert json.loads((tmp_path / "tasks.jsonl").read_text())["name"] == "a__flask-1"
    output = run("env", "PYTHONPATH=.", "python", "-B", EXAMPLE, *options, "--agent=spy:look")
    assert output.count("SEEN ['1.0', '0']") == 4

    rows[0]["FAIL_TO_PASS"] = ["tests/test_calc.py::test_known_to_fail"]
    (tmp_path / "rows.json").write_text(json.dumps(rows[:1]))
    output = run("sh", "-c", '! "$@" 2>&1', "sh", "python", "-B", EXAMPLE, *options)
    assert "it counts as resolved with no patch" in output
