"""What a sandbox's log has of its verdicts, its rewards and its long output."""

import math
import os
import signal

import numpy
import pytest

from libdsec import DSecContainerRunArgs, DSecRolloutArgs, InvalidArgument, SandboxLost
from support.nodes import aether_of


@pytest.mark.parametrize("key", [None, "keyed"])
def test_a_verdict_is_in_the_agents_log(create, client, dsecctl, job, key):
    agent = create(job=job, key=key)
    agent.verify("seq 100000; sleep 0.3; echo '=== 1 failed ==='; exit 3", paths=["/srv"])
    [step] = [each for each in client.trajectory(agent.id) if each.operation == "verify"]
    assert (step.result.exit_code, step.result.truncated) == (3, True)
    assert step.result.stdout.endswith("100000\n=== 1 failed ===\n")
    assert step.ended_at - step.started_at >= step.result.duration_s >= 0.3
    shown = dsecctl("log", agent.id)
    assert "-> exit 3" in shown and "| === 1 failed ===" in shown
    summary = client.summary(agent.id)
    assert (summary.outcome, summary.cause, summary.error) == ("failed", "wrong_answer", "1 failed")


def test_a_follower_hears_of_a_grading_with_its_verdict(create, client):
    agent = create()
    agent.verify("echo streamed; exit 1", paths=["/srv"], on_output=lambda *piece: None)
    agent.verify("true", paths=["/srv"])
    agent.stop()
    heard = []
    client.trajectory(agent.id, follow=True, on_step=heard.append)
    verdicts = [each.result for each in heard if each.operation == "verify"]
    assert [(each.exit_code, each.stdout) for each in verdicts] == [(1, "streamed\n"), (0, "")]
    assert client.summary(agent.id).outcome == "passed"


@pytest.mark.parametrize("count", [20_000, 300_000])
def test_a_log_has_both_ends_of_long_output(sandbox, client, dsecctl, count):
    whole = sandbox.run_shell(f"seq {count} | tee /dev/stderr").stdout_bytes
    step = client.trajectory(sandbox.id)[-1]
    expected, gaps = whole, {}
    if len(whole) > 128 << 10:
        expected = whole[: 64 << 10] + whole[-(64 << 10) :]
        gaps = dict.fromkeys(("stdout", "stderr"), (64 << 10, len(whole) - len(expected)))
    assert (step.result.stdout_bytes, step.result.stderr_bytes) == (expected, expected)
    assert step.gaps == gaps
    assert f"| {count}\n" in dsecctl("log", sandbox.id)
    assert dsecctl("replay", sandbox.id) == "0 of 1 steps differ\n"


def test_no_part_of_a_secret_is_left_where_output_is_cut(create, client):
    secret = "QWERTYUIOPASDFGHJKL"
    agent = create(secrets=[secret], env={"WORD": secret})
    script = "for i in $(seq 20000); do printf $WORD; done; exit 1"
    agent.run_shell(script)
    agent.verify(script, paths=["/srv"])
    outputs = [each.result.stdout for each in client.trajectory(agent.id) if each.result]
    assert [set(each.split("[secret 0]")) for each in outputs] == [{""}, {""}]
    assert client.summary(agent.id).error.startswith("[secret 0]")


def test_the_last_reward_counts_also_after_the_end(create, client, job):
    agent = create(job=job)
    agent.record_reward(numpy.float32(0.5), value="a detail", tests=[1, 2])
    assert client.job_report(job).outcomes == {"passed": 1}
    agent.stop()
    agent.record_reward(False)
    report = client.job_report(job)
    assert (report.outcomes, report.failed, report.mean_reward) == ({"failed": 1}, [agent.id], 0)
    assert [x.arguments for x in client.trajectory(agent.id) if x.operation == "record_reward"] == [
        {"value": 0.5, "details": {"value": "a detail", "tests": [1, 2]}},
        {"value": 0, "details": {}},
    ]


@pytest.mark.parametrize(
    ("value", "details", "cause"),
    [
        (math.nan, {}, "must be a number"),
        ("1", {}, "must be a number"),
        (1, {"data": b"\xff"}, "what JSON can hold"),
        (1, {"text": "x" * 70_000}, "the limit is 65536"),
    ],
)
def test_a_bad_reward_is_refused(sandbox, client, value, details, cause):
    with pytest.raises(InvalidArgument, match=cause):
        sandbox.record_reward(value, **details)
    assert client.summary(sandbox.id).reward is None


def test_no_secret_is_logged_with_a_reward(create, client):
    secret = "a-secret-of-the-trainer"
    agent = create(secrets=[secret])
    agent.record_reward(1, output=secret)
    agent.stop()
    agent.record_reward(1, output=[secret], tests=3)
    plain = create()
    plain.stop()
    plain.record_reward(1, output="text")

    def details(sandbox):
        steps = client.trajectory(sandbox.id)
        return [x.arguments["details"] for x in steps if x.operation == "record_reward"]

    before, after = details(agent)
    assert before == {"output": "[secret 0]"} and after["tests"] == 3 and secret not in str(after)
    assert details(plain) == [{"output": "text"}]


def test_a_fault_in_a_grader_voids_the_outcome_until_the_next_verdict(node, create, client, job):
    agent = create(job=job)

    def kill_the_grader(stream, data):
        [grader] = [each for each in client.list(job=job) if each.graded]
        os.kill(aether_of(node, grader), signal.SIGKILL)

    with pytest.raises(SandboxLost):
        agent.verify("echo up; sleep 99", paths=["/srv"], on_output=kill_the_grader)
    assert client.summary(agent.id).outcome == "platform_fault"
    agent.verify("true", paths=["/srv"])
    assert client.summary(agent.id).outcome == "passed"


def test_a_workers_verdict_is_logged_and_does_not_count(client):
    program = (
        "import os; from libdsec.sync import DSecClient; "
        "DSecClient().open().attach(os.environ['DSEC_SANDBOX_ID']).verify('true', paths=['/srv'])"
    )
    args = DSecContainerRunArgs("debian")
    rollout = client.start_rollout(DSecRolloutArgs(args, ["python3", "-c", program], args))
    result = rollout.collect()
    assert result.exit_code == 0, result.log
    assert [x.result.exit_code for x in client.trajectory(rollout.sandbox_id) if x.result] == [0]
    assert client.summary(rollout.sandbox_id).verdict_exit_code is None
