"""No framework counts a reward after a fault of the platform, however the fault has been missed."""

import collections
import json
import math
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.tools.harness.ports import reserve_ports
from support import broken_upstream
from support.broken_upstream import RULES, USE_IT
from support.nodes import wait_until
from support.stores import MIB, noise_layer
from support.trees import write_files

pytestmark = pytest.mark.timeout(600)

IDLE = {"image": "debian", "command": "sleep infinity"}
CHECK = 'if [ "$(cat /tmp/answer)" = 42 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt'
IMAGE = '[environment]\ndocker_image = "debian"\nworkdir = "/tmp"\n'


@pytest.fixture
def node(new_node, monkeypatch):
    monkeypatch.setenv("USE_THE_BROKEN_UPSTREAM", USE_IT)
    with broken_upstream.services() as services:
        yield new_node(services=services, lazy_load=True)


def harbor_task(directory, scenario, settings="", timeout=300, check=CHECK, **environment):
    files = {
        "task.toml": f"[agent]\ntimeout_sec = {timeout}\n{IMAGE}{settings}",
        "instruction.md": scenario,
        "tests/test.sh": f"#!/bin/bash\n{check}\n",
    }
    write_files(directory, files | {f"environment/{k}": v for k, v in environment.items()})
    (directory / "environment").mkdir(exist_ok=True)


@pytest.fixture
def harbor(run, tmp_path):
    """Give a function that runs Harbor on the tasks.

    For each task, it returns the valid reward or None, the error, and how often the agent ran.
    """

    def harbor(*options):
        command = ["env", "PYTHONPATH=.", "harbor", "run", "--path=tasks", "--job-name=job"]
        command += ["--env=libdsec.adapters.harbor:DSecEnvironment", "--agent=harbor_faults:Agent"]
        output = run(*command, f"--ek=public_rules={json.dumps(RULES)}", *options, check=False)
        assert (tmp_path / "attempts").exists(), output
        attempts = collections.Counter((tmp_path / "attempts").read_text().split())
        outcomes = {}
        for path in tmp_path.glob("jobs/job/*/result.json"):
            trial = json.loads(path.read_text())
            reward = trial["verifier_result"] and trial["verifier_result"]["rewards"]["reward"]
            assert trial["reward_valid"] == (reward is not None)
            error = trial["exception_info"] and trial["exception_info"]["exception_type"]
            outcomes[trial["task_name"]] = (reward, error, attempts[trial["task_name"]])
        return outcomes

    return harbor


@pytest.mark.slow
@pytest.mark.framework("harbor")
def test_harbor_runs_a_trial_again_whatever_else_has_happened_to_it(harbor, tmp_path):
    tasks = tmp_path / "tasks"
    harbor_task(tasks / "timeout", "runs_out_of_time", timeout=1)
    harbor_task(tasks / "cancelled", "fault_during_its_last_command", timeout=2)
    harbor_task(tasks / "between-calls", "fault_while_it_thinks", timeout=1)
    compose = {"docker-compose.yaml": json.dumps({"services": {"other": IDLE}})}
    harbor_task(tasks / "service", "fault_in_another_service", **compose)
    late = f"{USE_IT}; {CHECK}"
    harbor_task(tasks / "verifier", "runs_out_of_time", timeout=1, check=late)
    separate = '[verifier]\nenvironment_mode = "separate"\n'
    harbor_task(tasks / "separate-verifier", "runs_out_of_time", separate, timeout=1, check=late)
    first_try = json.dumps(f"test -e /tried || {{ touch /tried; {USE_IT}; }}")
    health = f"[environment.healthcheck]\ncommand = {first_try}\ninterval_sec = 0.5\nretries = 20\n"
    harbor_task(tasks / "health-check", "solves", health)

    retried = ["cancelled", "between-calls", "service", "verifier", "separate-verifier"]
    assert harbor("--max-retries=1", "--n-concurrent=7") == {
        "timeout": (0, "AgentTimeoutError", 1),
        "health-check": (1, None, 1),
        **dict.fromkeys(retried, (None, "RuntimeRequestError", 2)),
    }


@pytest.mark.slow
@pytest.mark.framework("harbor")
def test_harbors_timeout_does_not_hide_a_stall(harbor, node, importer, tmp_path, monkeypatch):
    data = noise_layer(importer, tmp_path / "data", [MIB] * 4)
    harbor_task(tmp_path / "tasks/stalled", "layers_stall", timeout=4)
    with node.client.run_container(data.args):
        monkeypatch.setenv("LAYER_SERVER", str(node.layer_server()))
        outcomes = harbor(f"--ek=run_args={json.dumps({'layers': [data.name]})}")
    assert outcomes == {"stalled": (None, "RuntimeRequestError", 1)}


@pytest.mark.slow
@pytest.mark.framework("harbor")
def test_time_in_which_the_daemon_is_away_is_not_the_agents(harbor, node, tmp_path):
    harbor_task(tmp_path / "tasks/command", "daemon_restarts")
    harbor_task(tmp_path / "tasks/agent", "daemon_restarts_and_time_runs_out", timeout=4)

    def requests():
        return [*node.state.glob("containers/sandboxes/*/upper/restart-the-daemon")]

    with ThreadPoolExecutor() as pool:
        outcomes = pool.submit(harbor, "--n-concurrent=1")
        for _ in range(2):
            [request] = wait_until(requests, 300)
            request.unlink()
            node.stop(signal.SIGKILL)
            time.sleep(4)  # longer than either timeout
            node.start()
    assert outcomes.result() == {
        "command": (1, None, 1),
        "agent": (None, "RuntimeRequestError", 1),
    }


@pytest.mark.slow
@pytest.mark.framework("inspect")
def test_inspect_retries_a_touched_sample_and_never_scores_it(run, tmp_path):
    write_files(
        tmp_path, {"compose.yaml": json.dumps({"services": {"default": IDLE, "other": IDLE}})}
    )
    options = ["--retry-on-error=1", "--no-fail-on-error", "--log-format=json", "--display=plain"]
    output = run("inspect", "eval", "inspect_faults.py", *options)
    log = json.loads(next(tmp_path.glob("logs/*.json")).read_text())
    samples = {each["id"]: each for each in log["samples"]}
    assert not samples.pop("untouched").get("error"), output
    assert len(samples) == 3
    for sample in samples.values():
        assert "Unavailable" in sample["error"]["message"] and len(sample["error_retries"]) == 1
        assert all(math.isnan(score["value"]) for score in sample["scores"].values())
    assert log["results"]["scores"][0]["metrics"]["mean"]["value"] == 1


@pytest.mark.slow
@pytest.mark.framework("mini-swe-agent")
def test_the_batch_saves_no_prediction_that_the_platform_has_spoilt(run, tmp_path):
    submit = {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo the patch"}
    model = {"model_class": "mini_faults.Model", "model_name": "script"}
    model["outputs"] = [{"role": "assistant", "content": "", "extra": {"actions": [submit]}}]
    config = {"model": model, "agent": {"step_limit": 1}}
    config["environment"] = {"cwd": "/", "run_args": {"network_rules": RULES}}
    instances = {
        "solved": ("debian", "It submits."),
        "given-up": ("debian", "It works until its limit."),
        "early": ("debian", "A fault falls before it submits."),
        "late": ("debian", "It works until its limit. A fault falls after its last command."),
        "registry-down": (f"127.0.0.1:{reserve_ports()}/image", ""),
        "not-pulled": ("mistyped", ""),
    }
    rows = [
        json.dumps({"instance_id": name, "image_name": image, "problem_statement": text})
        for name, (image, text) in instances.items()
    ]
    write_files(tmp_path, {"data/test.jsonl": "\n".join(rows), "own.yaml": json.dumps(config)})
    options = ["--subset=data", "--split=test", "-oout", "-cswebench.yaml", "-cown.yaml"]
    run("python", "-m", "libdsec.adapters.minisweagent_swebench", *options)
    predictions = json.loads((tmp_path / "out/preds.json").read_text())
    patches = {name: each["model_patch"] for name, each in predictions.items()}
    assert patches == {"solved": "the patch\n", "given-up": ""}
    log = (tmp_path / "out/minisweagent.log").read_text()
    for name in ("early", "late"):
        assert re.search(f"{name} gets no prediction: .*the upstream of broken failed", log)


@pytest.mark.framework("swe-rex")
def test_swe_rex_raises_a_fault_until_the_deployment_has_stopped(run):
    assert run("python", "swerex_faults.py").splitlines() == [
        "returns returns returns",
        "raises raises raises",
        "returns returns raises",
    ]
