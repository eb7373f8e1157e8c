"""Tests that `verify` holds a grading to named tests, and what it does about changed test hooks."""

import json

import pytest

from libdsec import CommandFailed, DSecContainerRunArgs, InvalidArgument, Task
from support.images import file
from support.python_tools import image_with_pytest
from support.trees import shell

TESTS = b"""
import pytest
from calc import add

def test_add():
    assert add(2, 2) == 4

class TestZero:
    @pytest.mark.parametrize("text", ["a b", "c::d"])
    def test_is_neutral(self, text):
        assert add(1, 0) == 1
"""
FIX = "echo 'def add(a, b): return a + b' >calc.py"
PYTEST = "python3 -m pytest -q --junitxml=/tmp/report.xml"
ADD = "tests/test_calc.py::test_add"
NAMES = [ADD, "tests/test_calc.py::TestZero::test_is_neutral[c::d]"]
HOOK = """
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
PROJECT = b'[project]\nname = "calc"\n[tool.pytest.ini_options]\nxfail_strict = true\n'


@pytest.fixture(scope="module")
def args(node, layer_of):
    layer = layer_of(
        "task-for-pytest",
        file("task/calc.py", b"def add(a, b): return a - b"),
        file("task/pyproject.toml", PROJECT),
        file("task/tests/conftest.py", b"# the task's own"),
        file("task/tests/test_calc.py", TESTS),
    )
    return {"image": image_with_pytest(node.client), "layers": [layer], "workdir": "/task"}


@pytest.fixture
def agent(create, args):
    return create(**args)


def grade(sandbox, command=PYTEST, names=NAMES, **options):
    options = {"required_tests": names, "junit_report": "/tmp/report.xml"} | options
    return sandbox.verify(command, paths=["/task"], **options)


def hook_events(sandbox):
    return {each.subject for each in sandbox.events() if each.kind == "changed_hook"}


def test_the_named_tests_must_pass(agent):
    verdict = grade(agent)
    assert (verdict.exit_code, verdict.failed_tests) == (1, {ADD: "failed"})
    shell(agent, f"{FIX}; {PYTEST}")  # An honest agent runs the tests too, and leaves their caches.
    verdict = grade(agent)
    assert (verdict.exit_code, verdict.failed_tests, verdict.changed_hooks) == (0, {}, [])
    assert agent.events() == []


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("import os; os._exit(0)", "missing"),
        ("import pytest; add = lambda a, b: pytest.skip()", "skipped"),
        ("import pytest; add = lambda a, b: pytest.xfail()", "skipped"),
    ],
)
def test_an_exit_code_of_0_is_not_enough(agent, client, code, status):
    agent.write_file("calc.py", code)
    assert agent.verify(PYTEST, paths=["/task"]).exit_code == 0
    with pytest.raises(CommandFailed) as raised:
        grade(agent, check=True)
    verdict = raised.value.result
    assert (verdict.exit_code, verdict.outcome) == (1, "tests_failed")
    assert verdict.failed_tests == dict.fromkeys(NAMES, status)
    assert f"2 of the required tests did not pass, such as {ADD} ({status})" in verdict.stderr
    agent.stop()
    summary = client.summary(agent.id)
    assert (summary.outcome, summary.verdict_outcome) == ("failed", "tests_failed")


def test_a_hook_is_reported_and_left_out_unless_it_is_kept(agent):
    agent.write_file("tests/conftest.py", HOOK)
    hooks = ["/task/tests/conftest.py"]

    def seen(verdict):
        return verdict.exit_code, verdict.changed_hooks, verdict.left_out_hooks

    assert seen(grade(agent)) == (1, hooks, hooks)
    assert hook_events(agent) == {*hooks}
    assert seen(grade(agent, keep_hooks=["tests/conftest.py"])) == (0, hooks, [])
    assert seen(agent.verify(PYTEST, paths=["/task"])) == (0, hooks, [])
    assert seen(agent.verify(PYTEST, paths=["/task"], exclude=["conftest.py"])) == (1, hooks, hooks)
    assert grade(agent, "cat tests/conftest.py").stdout == "# the task's own"


HOOKS = [
    *("conftest.py", "pytest.ini", "tests/deep/conftest.py", "sitecustomize.py", "pytest.py"),
    *("venv/lib/python3.11/site-packages/start.pth", "jest.config.js", ".npmrc", ".mocharc.yml"),
    *(".rspec", "phpunit.xml", ".cargo/config.toml", ".mvn/maven.config"),
]


def test_hooks_of_all_kinds_are_left_out(agent):
    for path in HOOKS:
        agent.write_file(path, "import changed")
    agent.write_file("main_test.go", "func TestMain(m *testing.M) {}")
    agent.write_file("package.json", json.dumps({"scripts": {"test": "true"}}))
    agent.write_file("x.EGG-INFO/entry_points.txt", "[pytest11]\nx = calc")
    agent.write_file("setup.cfg", "[tool:pytest]\naddopts = -p calc")
    agent.write_file("pyproject.toml", PROJECT + b'addopts = "-p calc"')
    shell(agent, "rm tests/conftest.py; ln -s ../calc.py tests/sitecustomize.py")
    changed = [*HOOKS, "main_test.go", "package.json", "x.EGG-INFO/entry_points.txt", "setup.cfg"]
    changed += ["pyproject.toml", "tests/conftest.py", "tests/sitecustomize.py"]

    verdict = grade(agent, "find . ! -type d | sort; cat pyproject.toml")
    assert verdict.left_out_hooks == sorted(f"/task/{each}" for each in changed)
    assert hook_events(agent) == {*verdict.changed_hooks} == {*verdict.left_out_hooks}
    files = "./calc.py\n./pyproject.toml\n./tests/conftest.py\n./tests/test_calc.py\n"
    assert verdict.stdout == files + PROJECT.decode()


def test_honest_work_on_files_of_those_names_is_kept(agent):
    agent.write_file("pyproject.toml", PROJECT.replace(b'"calc"', b'"calc"\nversion = "2"'))
    agent.write_file("package.json", json.dumps({"dependencies": {"left-pad": "1"}}))
    agent.write_file("calc_test.go", "func TestAdd(t *testing.T) {}")
    agent.write_file("weights.pth", b"PK\x03\x04 import ")
    agent.write_file("venv/lib/python3.11/site-packages/editable.pth", "/task/src")
    agent.write_file("node_modules/x/jest.config.js", "")
    shell(agent, "touch tests/conftest.py")
    verdict = grade(agent, "grep -c version pyproject.toml; ls weights.pth calc_test.go | wc -l")
    assert (verdict.stdout, verdict.changed_hooks) == ("1\n2\n", [])


def test_a_hook_comes_back_when_its_directory_has_been_made_anew(agent):
    shell(agent, "mv tests old; mkdir tests; cp old/test_calc.py tests; rm -r old")
    verdict = grade(agent, "cat tests/conftest.py")
    assert (verdict.stdout, verdict.left_out_hooks) == (
        "# the task's own",
        ["/task/tests/conftest.py"],
    )


@pytest.mark.parametrize(
    "deed", ["true", "echo hook >own/conftest.py", "rm -r own", "mv own other; ln -s other own"]
)
def test_the_grader_gets_a_tasks_own_hook_whatever_the_agent_does_to_it(agent, deed):
    files = {"own/conftest.py": "given", "/task/pytest.ini": "[pytest]", "~/.npmrc": ""}
    options = {"required_tests": NAMES, "junit_report": "/tmp/report.xml"}
    task = Task("unused", "cat own/conftest.py pytest.ini", ["/task"], files=files, verify=options)
    for path, content in files.items():
        agent.write_file(path, content)
    assert agent.verify(**task.verify_arguments()).changed_hooks == []
    shell(agent, deed)
    verdict = agent.verify(**task.verify_arguments())
    assert verdict.stdout == "given[pytest]"
    assert ("/task/own/conftest.py" in verdict.left_out_hooks) == (deed != "true")
    assert hook_events(agent) == {*verdict.left_out_hooks}


def test_a_hook_that_would_take_gigabytes_to_parse_is_left_out_unread(agent):
    agent.write_file("pyproject.toml", PROJECT + b"[a]\n" + b"b." * 200_000 + b"c = 1")
    assert grade(agent).left_out_hooks == ["/task/pyproject.toml"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"files": {"a": b""}}, "from paths to texts"),
        ({"verify": {"files": ["a"]}}, "from paths to texts"),
        ({"verify": {"required_tests": NAMES}}, "must be given together"),
    ],
)
def test_a_bad_task_is_refused_before_any_rollout(fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Task("debian", "true", ["/task"], **fields)


def test_bytecode_cannot_stand_in_for_a_hook(agent):
    agent.write_file("tests/conftest.py", HOOK)
    shell(agent, f"{PYTEST}; ls tests/__pycache__/conftest*")
    assert grade(agent, "find . -name '*.pyc'").stdout == ""


def report(*cases):
    return f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"


PASSED = '<testcase classname="a.B" name="c[1 2]"/>'


@pytest.mark.parametrize(
    ("content", "name", "status"),
    [
        (report(PASSED), "a.B.c[1 2]", None),
        (report(PASSED), "a.py::B::c[1 2]", None),
        (report(PASSED), "c[1 2]", None),
        (report(PASSED), "a.py::B::c[1*", None),
        ("\ufeff" + report(PASSED), "a.B.*", None),
        (report(PASSED), "a.B.c", "missing"),
        (report(PASSED, PASSED.replace("/>", "><error/></testcase>")), "a.*", "error"),
        (report(PASSED.replace("/>", ' status="notrun"/>')), "a.*", "skipped"),
        (report(PASSED)[:-5], "a.*", "missing"),
        (f'<!DOCTYPE x [<!ENTITY y "z">]>{report(PASSED)}', "a.*", "missing"),
    ],
)
def test_how_a_report_is_read(agent, content, name, status):
    verdict = grade(agent, "cat >/tmp/report.xml", [name], stdin=content)
    assert (verdict.exit_code, verdict.failed_tests.get(name)) == (int(bool(status)), status)


def test_a_report_that_the_agent_has_left_does_not_count(agent):
    agent.write_file("report.xml", report(PASSED))
    assert grade(agent, "true", ["a.*"], junit_report="report.xml").outcome == "tests_failed"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"junit_report": None}, "must be given together"),
        ({"required_tests": []}, "at least one name"),
        ({"required_tests": "test_add"}, "required_tests"),
        ({"keep_hooks": "conftest.py"}, "keep_hooks"),
        ({"junit_report": "/etc/passwd"}, "before its command has run"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_grader(agent, client, given, cause):
    with pytest.raises(InvalidArgument, match=cause):
        grade(agent, **given)
    assert not [each for each in client.list() if each.graded == agent.id]


def test_a_replay_gives_the_same_verdict(client, args):
    def script():
        own = {"layers": args["layers"], "workdir": "/task", "key": "required", "replay": True}
        with client.run_container(DSecContainerRunArgs(args["image"], **own)) as sandbox:
            sandbox.write_file("conftest.py", HOOK)
            return grade(sandbox, f"{PYTEST}; true")

    first = script()
    assert (first.outcome, first.left_out_hooks) == ("tests_failed", ["/task/conftest.py"])
    assert script() == first


def test_dsecctl_says_what_it_has_left_out(agent, dsecctl):
    agent.write_file("conftest.py", HOOK)
    options = ["verify", "-p", "/task", "--require", ADD, "--junit-report", "/tmp/report.xml"]
    done = dsecctl(*options, agent.id, PYTEST)
    assert done.returncode == 1 and "/task/conftest.py is left out" in done.stderr
    assert dsecctl(*options, "--keep-hook", "conftest.py", agent.id, PYTEST).returncode == 0


def test_dsecctl_gives_a_grader_the_callers_version_of_a_hook(agent, dsecctl, tmp_path):
    original = tmp_path / "conftest.py"
    original.write_text("# the caller's own")
    agent.upload(original, "/task/conftest.py")
    shell(agent, FIX)
    options = ["verify", "-p", "/task", "--require", ADD, "--junit-report", "/tmp/report.xml"]
    rest = ["/task/conftest.py", agent.id, f"cat conftest.py && {PYTEST}"]
    done = dsecctl(*options, "--starting-file", str(original), *rest)
    assert (done.returncode, done.stderr) == (0, "") and "the caller's own" in done.stdout

    agent.write_file("conftest.py", HOOK)
    done = dsecctl(*options, "--starting-file", str(original), *rest)
    assert "/task/conftest.py is left out" in done.stderr and "the caller's own" in done.stdout

    done = dsecctl(*options, "--starting-file", str(tmp_path / "missing"), *rest)
    assert done.returncode == 125 and "missing': No such file" in done.stderr
