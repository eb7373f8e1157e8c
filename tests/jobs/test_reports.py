"""How a job's sandboxes are counted and listed."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from libdsec import DSecFnCallArgs, NotFound

EXAMPLE = Path(__file__).parents[2] / "examples/job_review/run.py"


@pytest.mark.parametrize(
    "count", [24, pytest.param(1000, marks=[pytest.mark.thorough, pytest.mark.timeout(900)])]
)
def test_one_command_names_each_category_that_the_example_plants(node, client, dsecctl, job, count):
    command = [sys.executable, "-P", EXAMPLE, f"--job={job}", f"--rollouts={count}"]
    subprocess.run(command, env=os.environ | {"DSEC_ADDRESS": node.address}, check=True)
    planted = defaultdict(set)
    for info in client.list(job=job, include_ended=True):
        if not info.graded:
            planted[info.labels["planted"]].add(info.id)

    report = json.loads(dsecctl("job", "show", "--json", job))
    categories = {name: set(category["ids"]) for name, category in report["categories"].items()}
    assert all(
        category["count"] == len(category["ids"]) for category in report["categories"].values()
    )
    failures = ("wrong_answer", "memory", "hang", "full_disk")
    assert report["sandboxes"] == count
    assert set(report["failed"]) == set().union(*map(planted.get, failures))
    assert categories["suspect"] == planted["tampering"] | planted["denied_lookup"]
    assert categories["error:FAILED: expected 42, got 23"] == planted["wrong_answer"]
    names = {
        "cause:wrong_answer": "wrong_answer",
        "cause:memory": "memory",
        "cause:timeout": "hang",
        "cause:disk": "full_disk",
        "event:changed_program": "tampering",
        "event:denied_name": "denied_lookup",
        "outcome:platform_fault": "platform_fault",
    }
    assert {name: categories[name] for name in names} == {k: planted[v] for k, v in names.items()}
    assert planted["memory"] <= categories["memory:90"] and report["waited_s"] > 0

    def ps(*words):
        return dsecctl("ps", "-q", "--job", job, *words).split()

    assert len(ps("-a")) == count and len(ps("-a", "--graders")) > 1.9 * count
    assert set(ps("-a")[: len(categories["suspect"])]) == categories["suspect"]
    assert set(ps("--outcome=failed", "--event=limit:memory", "--since=1h")) == planted["memory"]
    assert set(ps("--fault=platform")) == planted["platform_fault"]
    assert ps("-a", "--until=1h") == []
    lines = dsecctl("job", "export", "--category=cause:timeout", job).splitlines()
    assert {json.loads(line)["id"] for line in lines} == planted["hang"]
    assert dsecctl("job", "show", job).splitlines()[2] == "Passed, with a suspicious event"
    assert "A /usr/local/bin/cmp" in dsecctl("diff", min(planted["tampering"]))


def test_function_calls_are_counted_in_their_job(client, dsecctl, job):
    args = DSecFnCallArgs("debian", "import sys; sys.exit(int(input()))", job=job)
    client.run_fncall_batch(args, ["0", "0", "1"])
    assert client.job_report(job).function_calls == {"succeeded": 2, "failed": 1}
    [row] = [line.split() for line in dsecctl("job", "ls").splitlines() if line.startswith(job)]
    assert row[1:10] == [*"0000000", "3", "-"]
    with pytest.raises(NotFound, match="there is no job"):
        client.job_report(f"{job}-other")


def test_what_a_sandbox_wrote_stays_text_in_the_terminal(create, dsecctl, job):
    job += "\x1b[2J"
    agent = create(job=job, labels={"task": "\x1b]0;title\x07"})
    agent.verify(
        r"printf 'bad \e[31m\u009b\u202e'; exit 1", paths=["/srv"], env={"LANG": "C.UTF-8"}
    )
    commands = [("job", "ls"), ("job", "show", job), ("job", "export", job), ("ps", "-a")]
    for words in [*commands, ("log", agent.id)]:
        assert dsecctl(*words).replace("\n", "").isprintable()
    assert r"bad \x1b[31m\x9b\u202e" in dsecctl("job", "show", job)


@pytest.mark.slow
def test_the_counts_outlast_a_kill_of_the_daemon_and_a_change_of_shards(new_node):
    node = new_node(shards=3)
    agents = [node.run(job="kept") for _ in range(9)]
    for number, agent in enumerate(agents):
        agent.run_shell("sleep 9", timeout=0.01)
        agent.record_reward(number % 3)
    for agent in agents[:6]:
        agent.stop()
    node.client.run_fncall(DSecFnCallArgs("debian", "pass", job="kept"))
    before = node.client.job_report("kept")
    with node.run(job="kept") as last:
        last.run_shell("sleep 9", timeout=0.01)
    node.stop(9)
    node.config.write_text(node.config.read_text().replace("shards = 3", "shards = 2"))
    node.start()
    assert len(node.client.node_info().shard_pids) == 2
    after = node.client.job_report("kept")
    assert after.outcomes == {"passed": 6, "failed": 3, "ungraded": 1}
    assert after.categories["event:limit:timeout"].count == 10
    assert (set(after.failed), after.function_calls) == (set(before.failed), {"succeeded": 1})
    node.client.attach(agents[0].id).record_reward(10)
    assert node.client.job_report("kept").mean_reward == pytest.approx(19 / 9)
    newest = node.client.summaries(job="kept", limit=2)
    assert [each.id for each in newest] == [last.id, agents[-1].id]
