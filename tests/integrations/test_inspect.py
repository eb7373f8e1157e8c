"""Inspect's own checks of a sandbox provider, and evals with a mock model."""

import json

import pytest

from support.trees import write_files

pytestmark = [pytest.mark.framework("inspect"), pytest.mark.timeout(600)]

COMPOSE = """
services:
  agent:
    image: debian
    command: sleep infinity
    x-default: true
    environment: [WORD=$SAMPLE_METADATA_WORD]
    depends_on: {web: {condition: service_healthy}}
  web:
    image: debian
    command: [sh, -c, "sleep 1.5; echo served > page; exec python3 -m http.server 80"]
    healthcheck: {test: curl -fs localhost/page}
"""


def test_inspects_own_checks(run, create, tmp_path):
    maker = create()
    maker.run_shell("useradd -m agent")
    maker.pack_diff("with-agent")
    service = {"image": "with-agent", "user": "agent", "working_dir": "/home/agent"}
    service |= {"command": "sleep infinity", "network_mode": "none"}
    write_files(tmp_path, {"compose.yaml": json.dumps({"services": {"default": service}})})
    outcomes = json.loads(run("python", "inspect_checks.py", "compose.yaml"))
    assert {name: how for name, how in outcomes.items() if how != "passed"} == {}
    assert len(outcomes) >= 50
    print(len(outcomes), "checks passed")


@pytest.mark.thorough
def test_an_eval_with_each_kind_of_config(run, client, tmp_path):
    alone = {"image": "debian", "command": "sleep infinity", "hostname": "named"}
    limited = {"source": "debian", "run_args": {"memory_limit_mb": 64}}
    samples = {
        "image": ["cat given; ls /sys/class/net", "a filelo\n", "debian"],
        "dockerfile": ["cat /built; pwd", "made\n/task", "built/Dockerfile"],
        "compose": ["curl -s web/page; echo $WORD", "served\nof the sample", "compose.yaml"],
        "object": ["hostname", "named", {"services": {"default": alone}}],
        "limit": ["python3 -c \"b'a' * 10**8\"; echo $?", "137", limited],
        "timeout": ["sleep 60", "timed out", "debian"],
        "wrong": ["echo this", "that", "debian"],
        "refused": ["true", "", {"services": {"default": alone | {"cap_drop": ["ALL"]}}}],
    }
    files = {"compose.yaml": COMPOSE, "built/Dockerfile": "FROM debian\nWORKDIR /task\n"}
    files["built/Dockerfile"] += "RUN echo made >/built"
    refused = {"refused": samples.pop("refused")}
    write_files(tmp_path, files | {"samples.json": json.dumps(samples)})
    command = ["inspect", "eval", "inspect_tasks.py", "--log-format=json", "--display=plain"]
    output = run(*command)
    log = json.loads(next(tmp_path.glob("logs/*.json")).read_text())
    assert log["status"] == "success", output
    wrong = [x for x in log["samples"] if x["scores"]["includes"]["value"] != "C"]
    assert {x["id"]: x["output"]["completion"] for x in wrong} == {"wrong": "this\n"}
    assert len(log["samples"]) == len(samples)
    summaries = client.summaries(job=f"inspect-{log['eval']['run_id']}")
    rewards = {x.labels["sample"]: x.reward for x in summaries if x.reward is not None}
    assert rewards == {name: int(name != "wrong") for name in samples}

    write_files(tmp_path, {"samples.json": json.dumps(refused)})
    assert "cannot honour `cap_drop`" in run(*command, check=False)


@pytest.mark.thorough
def test_the_recipe_and_cleaning_up_by_hand(run, recipe, client, tmp_path):
    write_files(tmp_path, {"task.py": "import no_tokenizer\n" + recipe("Inspect", "python")[0]})
    line = recipe("Inspect", "sh")[0].splitlines()[-1]
    run("sh", "-c", f"{line} --no-sandbox-cleanup --log-format=json")
    assert json.loads(next(tmp_path.glob("logs/*.json")).read_text())["status"] == "success"
    assert len(client.list(labels={"framework": "inspect"})) == 1
    run("inspect", "sandbox", "cleanup", "dsec")
