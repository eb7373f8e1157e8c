"""Tests `run_fncall_many`, which runs different programs in one call, and TRL's reward on it."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.tools.harness.ports import reserve_ports
from libdsec import DSecClient, DSecFnCallArgs, InvalidArgument, NotFound, Unavailable
from libdsec.adapters.trl import CodeReward
from support.nodes import wait_until
from support.trees import write_files

EXAMPLE = Path(__file__).parents[2] / "examples/reference_solutions/run.py"


def test_each_program_has_its_own_settings_and_its_place(client):
    results = client.run_fncall_many(
        [
            DSecFnCallArgs("debian", "while True: pass", timeout=0.2),
            DSecFnCallArgs("debian", "echo $WHO; exit 3", "bash", env={"WHO": "bash"}),
            *(
                DSecFnCallArgs("debian", f"print({n} + int(input()))", stdin="1")
                for n in range(300)
            ),
        ]
    )
    assert results[0].outcome == "timed_out"
    assert (results[1].exit_code, results[1].stdout) == (3, "bash\n")
    assert [int(each.stdout) for each in results[2:]] == [*range(1, 301)]
    assert client.run_fncall_many([]) == []


@pytest.mark.anyio
async def test_a_program_that_cannot_be_run_is_named_and_ends_the_others(node):
    programs = [
        DSecFnCallArgs("debian", "sleep 600", "bash", timeout=600),
        DSecFnCallArgs("no", ""),
    ]
    async with DSecClient(node.address) as client:
        with pytest.raises(NotFound) as raised:
            await client.run_fncall_many(programs, return_errors=True)
    assert raised.value.__notes__ == ["It was for item 1 of list_of_args."]


def test_a_platform_fault_can_be_returned_in_one_programs_place(client):
    unreachable = DSecFnCallArgs(f"127.0.0.1:{reserve_ports()}/image", "")
    programs = [DSecFnCallArgs("debian", "print(1)"), unreachable]
    result, error = client.run_fncall_many(programs, return_errors=True)
    assert result.stdout == "1\n" and isinstance(error, Unavailable)


ADD = "def add(a, b): return a + b"
UNITTEST = """import unittest
class Test(unittest.TestCase):
    def test(self): self.assertEqual(add(2, 2), 4)
unittest.main()"""
SCORED = [
    (ADD, "assert add(2, 2) == 4", 1),
    (f"Here:\n```python\n{ADD}\n```", ["assert add(2, 2) == 4", "assert add(0, 0) == 0"], 1),
    ([{"role": "assistant", "content": ADD}], "assert add(2, 2) == 4", 1),
    ("def add(a, b): return 4", json.dumps(["assert add(2, 2) == 4", "assert add(0, 0) == 0"]), 0),
    ("raise SystemExit(0)", "assert add(2, 2) == 4", 0),
    ("import os; os._exit(0)", "assert add(2, 2) == 4", 0),
    ("def add(a, b): exit(0)", "assert add(2, 2) == 4", 0),
    ('add = eval("lambda *a: exit()")', "assert add(2, 2) == 4", 0),
    ("from sys import exit as one", "assert one() == 1", 0),
    ("def add(a, b): exit(0)", "exit(add(2, 2) - 4)", 0),
    (ADD, "exit(add(2, 2) - 4)", 1),
    (f"```bash\nls\n```\n```py\n{ADD}\n```\nIt prints:\n```\n4\n```", "assert add(2, 2) == 4", 1),
    ("from unittest import main as one", "assert one() == 1  # exit()", 0),
    (f'It is in a ```python block.\n```py3 title="a"\n{ADD}\n```', "assert add(2, 2) == 4", 1),
    (f"Here: ```\n{ADD}\n```\nIt prints:\n```\n4\n```", "assert add(2, 2) == 4", 1),
    (ADD, UNITTEST, 1),
    ("def add(a, b): return 5", UNITTEST, 0),
    ("print(2 * int(input()), '')", {"stdin": "2", "stdout": "4\n", "code": None}, 1),
    ("print(4); exit(1)", {"stdout": "4"}, 0),
    ("print('\ud800')", {"stdout": "4"}, 0),
]


def test_code_reward_pays_only_for_tests_that_have_run_to_their_end(node):
    completions, tests, expected = zip(*SCORED, strict=True)
    prompts = [""] * len(SCORED)
    assert CodeReward("debian", address=node.address)(prompts, completions, tests=tests) == [
        *expected
    ]
    in_part = CodeReward("debian", address=node.address, partial_credit=True)
    assert in_part(prompts, completions, tests=tests)[3] == 0.5


def test_code_reward_takes_the_block_in_its_language(node):
    reward = CodeReward("debian", address=node.address, language="bash")
    completion = "```sh\necho 4\n```\nIn Python:\n```python\nprint(5)\n```"
    assert reward([""], [completion], tests=[{"stdout": "4"}]) == [1]


@pytest.mark.parametrize(
    "columns", [{}, {"tests": [[]]}, {"tests": [{"input": ""}]}, {"tests": [" "]}]
)
def test_code_reward_gives_no_score_for_a_row_without_tests(node, columns):
    with pytest.raises(InvalidArgument, match="'tests'"):
        CodeReward("debian", address=node.address)([""], [ADD], **columns)


def test_a_kill_of_the_daemon_changes_no_reward(new_node):
    node = new_node()
    completions = [f"import time; time.sleep(0.1); print({n % 2})" for n in range(40)]
    reward = CodeReward("debian", address=node.address, job="killed")
    with ThreadPoolExecutor() as pool:
        rewards = pool.submit(reward, completions, completions, tests=[{"stdout": "1"}] * 40)
        wait_until(node.client.list_jobs)
        node.restart(signal.SIGKILL)
    assert rewards.result() == [0, 1] * 20


def test_the_example_compares_reference_solutions_with_plain_python(node, tmp_path, monkeypatch):
    check = "def check(f): assert f() == 1"
    humaneval = {"prompt": "def f():\n", "canonical_solution": " return 1", "test": check}
    mbpp = [{"code": ADD, "test_list": [f"assert add(2, 2) == {n}"]} for n in (4, 5)]
    differs = {"code": "import os", "test_list": ["print(os.getcwd())"]}
    files = {"a.jsonl": humaneval | {"entry_point": "f"}, "b.json": mbpp, "c.jsonl": differs}
    write_files(tmp_path, {name: json.dumps(rows) for name, rows in files.items()})
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    command = [sys.executable, EXAMPLE, f"--python={sys.executable}", "--rounds=1", *files]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if line[0] != " "] == [
        "a.jsonl: 1 of 1 pass, and 1 have the same result both ways",
        "b.json: 1 of 2 pass, and 2 have the same result both ways",
        "c.jsonl: 1 of 1 pass, and 0 have the same result both ways",
    ], done.stderr
    assert done.returncode == 1 and done.stdout.count("programs a second") == 6
