"""Tests that a rollout has no result after a platform fault, even one that its worker never saw."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from libdsec import DSecContainerRunArgs, DSecError, DSecRolloutArgs, RolloutLost, Unavailable
from support import broken_upstream
from support.broken_upstream import RULES, USE_IT
from support.nodes import aether_of, wait_until

TRAIN = Path(__file__).parents[2] / "examples/group_rollouts/train.py"
ARGS = DSecContainerRunArgs("debian", network_rules=RULES)
LOOP = """
import json, os, urllib.request
from libdsec.sync import DSecClient

client = DSecClient().open()
agent = client.attach(os.environ["DSEC_SANDBOX_ID"])
[fork] = agent.fork(1)
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/completions", json.dumps(fork.id).encode())
"""


@pytest.fixture(scope="module")
def node(start_node):
    with broken_upstream.services() as services, start_node(services=services) as node:
        yield node


@pytest.mark.parametrize("victim", ["agent", "worker", "fork", None])
def test_a_fault_after_the_last_command_loses_the_rollout(node, victim):
    args = DSecRolloutArgs(worker=ARGS, sandbox=ARGS, command=["python3", "-c", LOOP])
    rollout = node.client.start_rollout(args)
    call = rollout.next_call()
    ids = {"agent": rollout.sandbox_id, "worker": rollout.info().worker_id, "fork": call.json()}
    if victim:
        with pytest.raises(Unavailable):
            node.client.attach(ids[victim]).run_shell(USE_IT)
    node.client.attach(ids["fork"]).stop()
    if victim == "fork":  # the next daemon must know of a sandbox that has ended
        node.restart()
        rollout = node.client.attach_rollout(rollout.id)
    rollout.answer(call, "done")
    if victim:
        with pytest.raises(RolloutLost, match="upstream"):
            rollout.collect()
    else:
        assert rollout.collect().outcome == "completed"


def test_the_loss_of_a_sandbox_that_nobody_calls_again_loses_the_rollout(node):
    args = DSecRolloutArgs(worker=ARGS, sandbox=ARGS, command=["python3", "-c", LOOP])
    rollout = node.client.start_rollout(args)
    fork = node.client.attach((call := rollout.next_call()).json())
    os.kill(aether_of(node, fork), signal.SIGKILL)
    wait_until(lambda: fork.info().fault)
    rollout.answer(call, "done")
    with pytest.raises(RolloutLost, match="aether died"):
        rollout.collect()


@pytest.mark.slow
def test_the_example_runs_a_group_again_after_a_fault_between_its_calls(node, tmp_path):
    command = [sys.executable, "-B", TRAIN, tmp_path / "touched", "--tries=1", "--think=1"]
    env = os.environ | {"DSEC_ADDRESS": node.address}

    def first_fork():
        return next((x for x in node.client.list(job="touched") if x.parent), None)

    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as trainer:
        fork = node.client.attach(wait_until(first_fork).id)
        trainer.send_signal(signal.SIGSTOP)  # so that the fault is reported to this test
        try:
            fork.set_network_rules(RULES)
            with pytest.raises(DSecError, match="upstream"):
                fork.run_shell(USE_IT)
        finally:
            trainer.send_signal(signal.SIGCONT)
        said = trainer.communicate(timeout=200)[1]
    assert (trainer.returncode, said.count("is not scored")) == (0, 1), said
    assert len(json.loads((tmp_path / "touched/outcomes.json").read_text())) == 8
