"""Tests that the example's 64 rollouts give the same results when the trainer is preempted."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.nodes import text_or_nothing, wait_until

pytestmark = pytest.mark.slow

TRAIN = Path(__file__).parents[2] / "examples/group_rollouts/train.py"
REPLIES = 64 * 6


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("style", ["replay", "worker"])
def test_preemptions_change_nothing(new_node, tmp_path, style):
    node = new_node()

    def train(job, *options):
        command = [sys.executable, "-B", TRAIN, tmp_path / job, f"--style={style}", *options]
        return subprocess.Popen(command, env=os.environ | {"DSEC_ADDRESS": node.address})

    def outcomes(job, trainer):
        assert trainer.wait(300) == 0
        return json.loads((tmp_path / job / "outcomes.json").read_text())

    def wait_for_replies(share):
        def is_reached():
            assert trainer.poll() is None
            return (
                text_or_nothing(tmp_path / "preempted/replies.jsonl").count("\n") > share * REPLIES
            )

        wait_until(is_reached, 200)

    def states():
        return {each.state for each in node.client.list(job="preempted")}

    undisturbed = outcomes("undisturbed", train("undisturbed", "--think=0"))
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]
    for number, kill in enumerate(signals):
        with (trainer := train("preempted", "--ttl=3")):
            try:
                if number == 3:
                    wait_for_replies(0.5)
                    node.restart()
                wait_for_replies(0.03 + 0.17 * number)
            finally:
                trainer.send_signal(kill)
        assert trainer.returncode != 0 and states() <= {"running", "paused"} and states()
        if number == 1:
            assert node.client.pause_job("preempted").sandboxes
            node.restart()
            assert node.client.resume_job("preempted")
        elif number == 2:
            wait_until(lambda: states() == {"paused"}, 120)  # by the idle limit
    assert outcomes("preempted", train("preempted", "--ttl=3")) == undisturbed

    tries = [outcome for group in undisturbed.values() for outcome in group]
    assert len(tries) == 64 and {each["reward"] for each in tries} == {0, 1}
    assert {each["files"]["notes"] for each in tries} == {"".join(f"turn {n}\n" for n in range(5))}
    assert node.client.list() == node.client.list_rollouts() == []
