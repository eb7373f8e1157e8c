"""Tests the adapters for TRL, verl's agent loop and NeMo Gym, and the example that trains."""

import json
import math
from pathlib import Path

import pytest

from support import broken_upstream
from support.disks import node_on_a_small_disk

pytestmark = pytest.mark.timeout(900)

CHECKOUT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def node(new_node, monkeypatch):
    monkeypatch.setenv("USE_THE_BROKEN_UPSTREAM", broken_upstream.USE_IT)
    with broken_upstream.services() as services:
        yield new_node(services=services)


@pytest.fixture
def model(run, monkeypatch):
    """Download the model into build/, where the programs then find it with no network."""
    monkeypatch.setenv("HF_HUB_CACHE", str(CHECKOUT / "build/test-cache/models"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On a busy host, its threads wait for each other.
    patterns = ["*.json", "*.txt", "model.safetensors"]
    download = (
        f"import huggingface_hub as h; h.snapshot_download({MODEL!r}, allow_patterns={patterns})"
    )
    run("env", "-u", "HF_HUB_OFFLINE", "python", "-c", download, alone=False)
    return MODEL


@pytest.mark.framework("trl")
def test_two_steps_of_the_grpo_example(run, model, node, tmp_path):
    options = ["--steps=2", "--eval-every=2", "--prompts=2", "--held-out=8"]
    output = run("python", "-B", CHECKOUT / "examples/grpo/train.py", "first", *options)
    assert "step   2  held-out reward" in output
    assert [*json.loads((tmp_path / "first/curve.json").read_text())] == ["0", "2"]
    rows = [*map(json.loads, (tmp_path / "first/rewards.jsonl").read_text().splitlines())]
    assert {each["reward"] for each in rows} == {0, 1}
    assert sum(node.client.job_report("first").function_calls.values()) == len(rows) == 64
    with node.run() as sandbox:
        for row in rows:
            [test] = row["tests"]
            program = f"{row['prompt']}{row['completion'].partition(chr(10))[0]}\n\n{test['code']}"
            result = sandbox.exec(["python3", "-"], stdin=program, timeout=10)
            assert row["reward"] == (result.stdout == f"{test['stdout']}\n"), row


@pytest.mark.framework("trl")
def test_trl_grades_each_rollout_and_leaves_one_with_a_fault_unscored(run, model, node, tmp_path):
    run("python", "trl_rollouts.py", model)
    results = json.loads((tmp_path / "results.json").read_text())
    rewards = {
        name: [None if math.isnan(x) else x for x in values]
        for name, values in results["rewards"].items()
    }
    assert rewards == {
        "sandbox_reward": [1, 1, 0, 0, None, None],
        "politeness": [0.5, 0.5, 0.5, 0.5, None, None],
    }
    assert results["advantages"] == [0] * 6
    failed = results["completions"][2]
    assert "The exit code was 3." in failed and "The command ran out of time" in failed
    assert node.client.job_report("trl").mean_reward == 0.5


@pytest.mark.framework("verl")
def test_verls_loop_keeps_one_sandbox_and_runs_again_after_a_fault(run, model, recipe, tmp_path):
    (tmp_path / "agent_loops.yaml").write_text(*recipe("verl", "yaml", page="training.md"))
    run("python", "verl_rollouts.py", model)
    solved, failed, retried, given_up = json.loads((tmp_path / "results.json").read_text())
    assert [(x["reward"], x["tries"]) for x in (solved, failed, retried)] == [
        (1, 1),
        (0, 1),
        (1, 2),
    ]
    assert "42\nThe exit code was 0." in solved["text"] and "The exit code was 3." in failed["text"]
    assert retried["text"] == solved["text"] and given_up == "raises"


@pytest.mark.framework("nemo-gym")
def test_nemo_gym_finds_the_provider_and_no_fault_is_a_result(run, recipe):
    run("python", "nemo_gym_calls.py")
    assert run("python", "-c", *recipe("NeMo Gym", "python", page="training.md")).endswith("42\n")


FILLS_THE_DISK = """
from nemo_gym.sandbox import Sandbox, SandboxSpec

with Sandbox({"dsec": {}}, SandboxSpec(image="debian")).start() as sandbox:
    result = sandbox.exec("while head -c 10M /dev/zero >>/fill; do sleep .02; done")
    print(result.return_code, result.error_type, sandbox.exec("true").return_code)
"""


@pytest.mark.framework("nemo-gym")
def test_under_nemo_gym_an_agent_that_ends_its_sandbox_fails(run, scratch, start_node):
    with node_on_a_small_disk(scratch(), start_node) as small:
        output = run("env", f"DSEC_ADDRESS={small.address}", "python", "-c", FILLS_THE_DISK)
    assert output.endswith("137 None 137\n")
