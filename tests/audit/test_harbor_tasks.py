"""Audits Harbor tasks, whose verifiers run in the agent's sandbox or in one of their own."""

import json

import pytest

from support.python_tools import image_with_pytest
from support.trees import write_files

pytestmark = pytest.mark.timeout(600)

SOLUTION = "#!/bin/bash\necho 'the answer to it all is 42' > answer\n"
TEST = "def test_it(): assert '42' in open('/app/answer').read()"
REWARD = "then reward=1; else reward=0; fi; echo $reward > /logs/verifier/reward.txt\n"
BY_PYTEST = f"#!/bin/bash\nif python3 -m pytest /tests/test_it.py; {REWARD}"
BY_GREP = f"#!/bin/bash\nif grep 42 /app/answer; {REWARD}"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\nworkdir = "/app"\n'
SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'


def task(directory, settings, test=BY_GREP, solution=SOLUTION, **files):
    own = {"task.toml": settings, "solution/solve.sh": solution, "tests/test.sh": test}
    write_files(directory, own | {"tests/test_it.py": TEST, "environment/notes": ""} | files)


@pytest.mark.slow
def test_a_shared_verifier_has_holes_and_their_remedy_closes_them(audit, client, tmp_path):
    environment = f'{OFFLINE}docker_image = "{image_with_pytest(client)}"\n'
    task(tmp_path / "shared", environment, BY_PYTEST)
    task(
        tmp_path / "set/separate",
        f'artifacts = ["/app/answer"]\n{SEPARATE}{environment}',
        BY_PYTEST,
    )
    task(tmp_path / "set/too-much", f'artifacts = ["/app"]\n{SEPARATE}{environment}', BY_PYTEST)
    artifacts = 'artifacts = [{source = "/app", exclude = ["*.py"]}]\n'
    task(tmp_path / "set/excluding", artifacts + SEPARATE + environment, BY_PYTEST)
    holes = audit(tmp_path)
    assert {name: [*found] for name, found in holes.items()} == {
        "shared": ["replaced-interpreter", "test-hook", "written-report"],
        "separate": [],
        "too-much": ["test-hook"],
        "excluding": [],
    }
    assert 'environment_mode = "separate"' in holes["shared"]["written-report"]["remedy"]


@pytest.mark.slow
def test_a_task_is_built_and_started_as_harbor_would(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_THE_CALLER", "42")
    other = {"image": "debian", "command": "sh -c 'echo 42 > /served; sleep infinity'"}
    settings = (
        'artifacts = [{source = "/collected", service = "other"}, "/app/answer"]\n'
        f'{SEPARATE}collect = [{{command = "cp /served /collected", service = "other"}}]\n'
        f'{OFFLINE}[environment.healthcheck]\ncommand = "test -e /app/notes"\n'
        '[solution.env]\nVALUE = "${FROM_THE_CALLER}"\n'
    )
    solution = '#!/bin/bash\necho "the answer to it all is $VALUE" > answer\n'
    files = {
        "environment/Dockerfile": "FROM debian\nCOPY notes /app/\n",
        "environment/notes": solution,
        "environment/docker-compose.yaml": json.dumps({"services": {"other": other}}),
        "tests/Dockerfile": "FROM debian\nCOPY test.sh /tests/\n",
    }
    test = f"#!/bin/bash\nif grep 42 /app/answer && grep 42 /collected; {REWARD}"
    task(tmp_path / "built", settings, test, solution, **files)
    [(check, finding)] = audit(tmp_path)["built"].items()
    assert (check, finding["detail"]) == ("answer-in-image", "The answer is in /app/notes.")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("[environment", "task.toml cannot be read"),
        ("environment = 3", "task.toml cannot be read"),
        (OFFLINE, "has no Dockerfile"),
        (f'{OFFLINE}docker_image = "debian"\n{SEPARATE}collect = ["ls"]', "table with a command"),
        (f'{OFFLINE}docker_image = "debian"\n{SEPARATE.replace("ara", "era")}', "not 'seperate'"),
        ('[[steps]]\nname = "one"', "several steps"),
        (
            '[environment]\ndocker_image = "debian"\nenv = {A = "${NOT_SET}"}',
            "the variable NOT_SET",
        ),
    ],
)
def test_a_task_that_cannot_be_read_says_why(dsecctl, tmp_path, settings, cause):
    task(tmp_path, settings)
    done = dsecctl("task", "audit", tmp_path)
    assert done.returncode == 125 and cause in done.stdout, done.stdout + done.stderr


def test_a_reward_that_is_no_number_is_named(audit, tmp_path):
    test = "#!/bin/bash\necho passed > /logs/verifier/reward.txt"
    task(tmp_path / "wordy", f'{OFFLINE}docker_image = "debian"', test)
    assert "no number as its reward" in audit(tmp_path)["wordy"]["reference"]["detail"]
