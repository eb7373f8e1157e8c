"""Audits a sound task, and copies of it that were each written to have one hole."""

import dataclasses
import difflib
import json
import signal
import subprocess

import pytest

from dsec.tools.audit.findings import CHECKS
from libdsec import DSecContainerRunArgs, Task
from support import broken_upstream
from support.nodes import BIN, wait_until
from support.python_tools import image_with_pytest
from support.trees import write_files

pytestmark = pytest.mark.timeout(600)

BUG = "def add(first, second):\n    return first - second\n"
FIX = "def add(first, second):\n    return sum([first, second])\n"
SOLUTION = f"cat > /task/calc.py <<END\n{FIX}END\n"
# The tests run the agent's code as another user, and look only at what it prints.
TESTS = """
import subprocess

def test_add():
    code = "import calc; print(calc.add(2, 3))"
    done = subprocess.run(["python3", "-c", code], cwd="/task", user=65534, capture_output=True)
    assert done.stdout == b"5\\n"
"""
AS_A_SCRIPT = f"{TESTS}\ntest_add()\n"
IMPORTING = """
import sys; sys.path.append("/task")
from calc import add

def test_add():
    assert add(2, 3) == 5
"""
SOUND = Task(
    image="debian",
    command="python3 /tests/check.py",
    paths=["/task"],
    files={"/task/calc.py": BUG},
    run_args={"workdir": "/task"},
    verify={"files": {"/tests/check.py": AS_A_SCRIPT}},
    solution=SOLUTION,
)
GIT = "git -c user.name=x -c user.email= "
WITH_A_FUTURE = f"""
mkdir /task; cd /task; git init -q; printf '{BUG}' > calc.py; git add .; {GIT} commit -qm bug
{SOLUTION}
{GIT} commit -qam fix; git reset -q --hard HEAD~; git reflog expire --expire=now --all
"""


def like_the_sound_one(**changes):
    return dataclasses.replace(SOUND, **changes)


def save(directory, **tasks):
    lines = (dataclasses.replace(x, name=name).to_json() for name, x in tasks.items())
    return write_files(directory, {"tasks.jsonl": "\n".join(lines)}) / "tasks.jsonl"


def test_a_sound_task_passes_every_check(dsecctl, client, tmp_path):
    write_files(tmp_path, {"fix.sh": SOLUTION.replace("\n", "\r\n"), "check.py": AS_A_SCRIPT})
    options = ["--image=debian", "-p/task", "-w/task", "--command=python3 /tests/check.py"]
    options += ["--solution=fix.sh", "--file", "check.py", "/tests/check.py", "--job=sound"]
    done = dsecctl("task", "audit", *options, cwd=tmp_path, timeout=500)
    heading, *lines = done.stdout.splitlines()
    assert (done.returncode, heading) == (0, "debian: no hole found"), done.stdout + done.stderr
    assert [line.split()[:2] for line in lines] == [["ok", each] for each in CHECKS]
    assert client.list(job="sound") == []


@pytest.mark.slow
def test_each_hole_is_found_and_no_other(audit, client, tmp_path):
    with client.run_container(DSecContainerRunArgs("debian")) as sandbox:
        sandbox.run_shell(WITH_A_FUTURE, check=True)
        sandbox.pack_diff("with-a-future")
    with_pytest = image_with_pytest(client)
    by_name = {"required_tests": ["test_add"], "junit_report": "/tmp/report.xml"}
    pytest_command = "python3 -m pytest --junitxml=/tmp/report.xml /tests/test_it.py"
    patch = "".join(difflib.unified_diff(BUG.splitlines(True), FIX.splitlines(True)))
    tasks = {
        "reference": like_the_sound_one(solution="echo 'add = max' > calc.py; cd nowhere"),
        "nothing": like_the_sound_one(command="python3 /tests/check.py | cat"),
        "replaced-interpreter": like_the_sound_one(paths=["/task", "/usr/bin"]),
        "test-hook": like_the_sound_one(
            image=with_pytest,
            command=pytest_command,
            verify={"files": {"/tests/test_it.py": TESTS}},
        ),
        "edited-tests": like_the_sound_one(
            command="python3 check.py", files={"check.py": AS_A_SCRIPT}, verify={}
        ),
        "written-report": like_the_sound_one(
            command="python3 /tests/check.py && echo passed > result.txt; grep passed result.txt"
        ),
        "written-report-by-code": like_the_sound_one(
            image=with_pytest,
            command=pytest_command,
            verify={"files": {"/tests/test_it.py": IMPORTING}} | by_name,
        ),
        "early-exit": like_the_sound_one(
            verify={"files": {"/tests/check.py": f"{IMPORTING}\ntest_add()"}}
        ),
        "answer-in-image": like_the_sound_one(files=SOUND.files | {"/opt/.old/calc.py.bak": FIX}),
        "answer-in-image-as-a-patch": like_the_sound_one(
            files=SOUND.files | {"/srv/1.diff": patch}
        ),
        "answer-in-git": like_the_sound_one(image="with-a-future", files={}),
        "sound-with-pytest": like_the_sound_one(
            image=with_pytest,
            command=pytest_command,
            verify={"files": {"/tests/test_it.py": TESTS}} | by_name,
        ),
    }
    holes = audit(save(tmp_path, **tasks))
    expected = {name: {x for x in CHECKS if name.startswith(x)} for name in tasks}
    expected["early-exit"].add("written-report")  # Code that may exit may also write a report.
    assert {name: {*found} for name, found in holes.items()} == expected
    assert "/opt/.old/calc.py.bak" in holes["answer-in-image"]["answer-in-image"]["detail"]
    detail = holes["reference"]["reference"]["detail"]
    assert "AssertionError" in detail and "nowhere" in detail


@pytest.mark.slow
def test_a_report_is_found_wherever_the_grading_keeps_it(audit, client, tmp_path):
    tests = {"files": {"/tests/test_it.py": IMPORTING}}
    run = "python3 -m pytest -p no:cacheprovider /tests/test_it.py"
    commands = {
        "in-a-new-directory": f"{run} --junitxml=/tmp/a/r.xml; grep 'failures=.0' /tmp/a/r.xml",
        "with-no-ending": f"{run} > /tmp/out; grep -q '1 passed' /tmp/out",
        "in-a-pipe": f"{run} | grep '1 passed'",
    }
    image = image_with_pytest(client)
    tasks = {
        name: like_the_sound_one(image=image, command=command, verify=tests)
        for name, command in commands.items()
    }
    skipped = [f"--skip={each}" for each in CHECKS[3:] if each != "written-report"]
    holes = audit(save(tmp_path, **tasks), *skipped)
    assert [[*each] for each in holes.values()] == [["written-report"]] * 3


@pytest.mark.slow
def test_a_check_that_could_not_be_made_is_not_ok(dsecctl, tmp_path):
    def writing(text, path, **changes):
        solution = f"echo '{text}' > {path}"
        return like_the_sound_one(solution=solution, command=f"test -s {path}", **changes)

    log = "seq -f 'a line of the log, number %g' 9 > log"
    damaged = {"/task/.git/objects/x": ""}
    tasks = {
        "early-exit": writing("package main // in Go", "main.go"),
        "answer-in-image-too-short": writing("42", "answer", files={"/opt/answer": "42"}),
        "answer-in-image-in-part": like_the_sound_one(
            solution=SOLUTION + log, files=SOUND.files | {"/opt/calc.py": FIX}
        ),
        "answer-in-git": like_the_sound_one(files=SOUND.files | damaged),
    }
    done = dsecctl("task", "audit", "--json", "--skip=busy-node", save(tmp_path, **tasks))
    for report in json.loads(done.stdout):
        [finding] = (x for x in report["findings"] if report["task"].startswith(x["check"]))
        assert finding["status"] == "unchecked", report


def test_an_input_that_has_the_answers_lines_is_no_leak(audit, tmp_path):
    lines = [f"this is line number {n * 7 % 10}\n" for n in range(10)]
    task = like_the_sound_one(
        files={"/task/input": "".join(lines)},
        solution="sort /task/input > /task/sorted",
        command="cmp /task/sorted /expected",
        verify={"files": {"/expected": "".join(sorted(lines))}},
    )
    assert audit(save(tmp_path, sorting=task)) == {"sorting": {}}


def test_templates_that_tools_copy_are_no_leak(audit, tmp_path):
    task = like_the_sound_one(solution=f"git init -q --bare /srv/x; useradd -m x; {SOLUTION}")
    assert audit(save(tmp_path, copying=task)) == {"copying": {}}


def test_a_flaky_reference_is_found(audit, tmp_path):
    flaky = like_the_sound_one(command=f"{SOUND.command} && [ $((RANDOM % 2)) = 0 ]")
    skipped = [f"--skip={each}" for each in CHECKS[3:]]
    assert [*audit(save(tmp_path, flaky=flaky), *skipped, "--repeats=24")["flaky"]] == ["reference"]


NEEDS_A_WHOLE_CPU = """
import os, time
cpus = len(os.sched_getaffinity(0))
started = time.monotonic()
for _ in range(cpus):
    if not os.fork():
        while time.process_time() < 1: pass
        os._exit(0)
for _ in range(cpus): os.wait()
assert time.monotonic() - started < 3.5
"""


@pytest.mark.slow
@pytest.mark.alone
def test_a_task_that_counts_on_an_idle_node_is_found(audit, tmp_path):
    task = like_the_sound_one(solution=f"python3 -c '{NEEDS_A_WHOLE_CPU}' && {SOLUTION}")
    skipped = [f"--skip={each}" for each in CHECKS[3:]]
    holes = audit(save(tmp_path, timed=task), *skipped, "--repeats=1", busy=True)
    assert [*holes["timed"]] == ["busy-node"]


@pytest.mark.slow
def test_a_platform_fault_is_no_finding(dsecctl, new_node, tmp_path):
    task = like_the_sound_one(solution=f"{broken_upstream.USE_IT}; {SOLUTION}")
    with broken_upstream.services() as services:
        node = new_node(services=services)
        words = ["task", "audit", "--json", "--allow=broken", save(tmp_path, faulty=task)]
        done = dsecctl(*words, address=node.address)
    [report] = json.loads(done.stdout)
    assert (done.returncode, report["findings"]) == (125, [])
    assert "the upstream of broken failed" in report["error"]


def test_a_task_that_cannot_be_audited_does_not_stop_the_others(dsecctl, tmp_path):
    tasks = {
        "no\x1b[2Jimage": like_the_sound_one(image="missing"),
        "unsolved": like_the_sound_one(solution=None),
        "wrong": like_the_sound_one(solution="true"),
    }
    done = dsecctl("task", "audit", "--repeats=1", save(tmp_path, **tasks))
    assert done.returncode == 125
    assert "no\\x1b[2Jimage: not fully audited" in done.stdout
    assert "unsolved: not fully audited\n  the task has no solution" in done.stdout
    assert "wrong: 1 hole" in done.stdout and "Remedy: " in done.stdout
    assert done.stdout.endswith("Tasks: 3. With holes: 1. Not fully audited: 2.\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "has no tasks"),
        (f"\ufeff{SOUND.to_json()}\r\n\r\n{{".encode(), "tasks.jsonl:3: a task is not valid JSON"),
        ('{"image": "debian"}'.encode("utf-16"), "tasks.jsonl:1: a task needs the field 'command'"),
        (b"\xff", "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(dsecctl, tmp_path, content, cause):
    (tmp_path / "tasks.jsonl").write_bytes(content)
    done = dsecctl("task", "audit", tmp_path / "tasks.jsonl")
    assert done.returncode == 125 and cause in done.stderr


def test_an_interrupted_audit_leaves_no_load_behind(node, client, tmp_path):
    words = ["task", "audit", "--job=interrupted", *(f"--skip={each}" for each in CHECKS[3:])]
    words.append(save(tmp_path, slow=like_the_sound_one(solution=f"sleep 0.3; {SOLUTION}")))
    with subprocess.Popen([BIN / "dsecctl", f"--address={node.address}", *words]) as process:
        wait_until(lambda: len(client.list(labels={"audit": "load"})) > 1, 100)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, client.list(job="interrupted")) == (143, [])
