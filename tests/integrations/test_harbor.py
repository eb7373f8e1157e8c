"""Harbor's own command line, on tasks that are written for these tests."""

import json

import pytest

from support.trees import write_files

pytestmark = [pytest.mark.framework("harbor"), pytest.mark.timeout(900)]

ANSWER = 'test "$(cat answer)" = 42'
ENTRYPOINT = """FROM debian
RUN useradd -m agent && printf '#!/bin/sh\\nsleep 0.3; echo 40 >/tmp/seed; exec "$@"' >/start \\
    && chmod +x /start
USER agent
WORKDIR /home/agent
ENTRYPOINT ["/start"]
"""
COMPOSE = """
services:
  main:
    depends_on:
      web: {condition: service_healthy}
      seeder: {condition: service_completed_successfully}
    environment: {URL: "http://web:${PORT:-8000}"}
    volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}"]
  web:
    build: web
  seeder:
    image: debian
    depends_on: {web: {condition: service_healthy}}
    command: [curl, -sf, "web:8000/page"]
"""
WEB = """FROM debian
RUN echo 42 >/page
HEALTHCHECK CMD curl -sf localhost:8000/page
CMD sleep 2; exec python3 -m http.server
"""


def task(directory, solution, check, settings="", **environment):
    test = f"#!/bin/bash\nif {check}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"
    files = {"task.toml": settings, "instruction.md": "Write the answer.", "tests/test.sh": test}
    files["solution/solve.sh"] = f"#!/bin/bash\n{solution}\n"
    write_files(directory, files | {f"environment/{k}": v for k, v in environment.items()})


def prebuilt(directory):
    settings = (
        '[environment]\ndocker_image = "debian"\nworkdir = "/tmp"\nnetwork_mode = "no-network"\n'
    )
    settings += 'cpus = 1\nmemory_mb = 300\nstorage_mb = 200\nenv = {MORE = "2"}'
    task(directory, "echo $(($(cat given) + MORE)) >answer", ANSWER, settings, given="40")


@pytest.fixture
def trials(run, recipe, tmp_path):
    def trials(agent):
        line, job = recipe("Harbor", "sh")[0].splitlines()[-1], agent.replace(":", "-")
        line = f"{line.replace('oracle', agent)} --job-name {job} --ek limit_storage=true"
        output = run("sh", "-c", f"PYTHONPATH=. {line}")
        found = [json.loads(x.read_text()) for x in tmp_path.glob(f"jobs/{job}/*/result.json")]
        assert found, output
        return found

    return trials


@pytest.fixture
def rewards(trials):
    def rewards(agent):
        found = trials(agent)
        for each in found:
            assert not each["exception_info"], each["exception_info"]["exception_traceback"]
        return {x["task_name"]: x["verifier_result"]["rewards"]["reward"] for x in found}

    return rewards


def test_the_oracle_scores_and_doing_nothing_does_not(rewards, client, tmp_path):
    prebuilt(tmp_path / "tasks/prebuilt")
    solution = "echo $(($(cat /tmp/seed) + 2)) >~agent/answer"
    task(tmp_path / "tasks/entrypoint", solution, f"{ANSWER} -a -O answer", Dockerfile=ENTRYPOINT)
    files = {"Dockerfile": "FROM debian", "docker-compose.yaml": COMPOSE, "web/Dockerfile": WEB}
    settings = 'artifacts = [{source = "/page", service = "web"}]\n'
    settings += '[environment]\nnetwork_mode = "no-network"'
    task(tmp_path / "tasks/services", "curl -s $URL/page >answer", ANSWER, settings, **files)
    names = ["entrypoint", "prebuilt", "services"]
    assert rewards("oracle") == dict.fromkeys(names, 1)
    assert [x.read_text() for x in tmp_path.glob("jobs/oracle/*/artifacts/**/page")] == ["42\n"]
    steps = client.list_images("dsec-step:*")
    assert rewards("nop") == dict.fromkeys(names, 0)
    assert steps and client.list_images("dsec-step:*") == steps
    for job, reward in (("oracle", 1), ("nop", 0)):
        rewarded = [each for each in client.summaries(job=job) if each.reward is not None]
        assert {each.labels["task"]: each.reward for each in rewarded} == dict.fromkeys(
            names, reward
        )


@pytest.mark.parametrize("agent", ["Typist", "Prober"])
def test_an_agent(rewards, tmp_path, agent):
    prebuilt(tmp_path / "tasks/prebuilt")
    assert rewards(f"harbor_agents:{agent}") == {"prebuilt": 1}


@pytest.mark.parametrize(("agent", "is_retried"), [("Filler", False), ("Unlucky", True)])
def test_only_the_platforms_fault_earns_a_retry(trials, tmp_path, agent, is_retried):
    prebuilt(tmp_path / "tasks/prebuilt")
    [trial] = trials(f"harbor_agents:{agent}")
    assert not trial["reward_valid"]
    assert trial["exception_info"]["policy"]["should_retry"] == is_retried, trial["exception_info"]
