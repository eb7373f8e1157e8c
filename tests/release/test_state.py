"""Today's daemon opens the state directory, the store and the logs that release 0.1.0 wrote.

write_fixture.py made the archive. The release's daemon was killed with sandboxes running, so the
archive is what a node finds when its host has crashed and DSec has been upgraded meanwhile.
"""

import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from libdsec import (
    AlreadyExists,
    DSecContainerRunArgs,
    NotFound,
    RolloutLost,
    SandboxLost,
    TrajectoryDiverged,
)
from release import scenario
from release.scenario import as_json
from support.nodes import BIN

ARCHIVE = Path(__file__).with_name("0.1.0.tar.gz")
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))
SANDBOXES = EXPECTED["node"]["sandboxes"]
LOST = {"state": "ended", "reason": "node_restarted", "fault": "platform"}


def assert_has(found, expected, where="it"):
    """Assert that all which the release reported is reported still. New fields may be added."""
    if isinstance(expected, dict):
        assert isinstance(found, dict) and found.keys() >= expected.keys(), where
        for key, item in expected.items():
            assert_has(found[key], item, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, item in enumerate(expected):
            assert_has(found[number], item, f"{where}[{number}]")
    else:
        assert found == expected, where


def unpack(top):
    """Unpack the archive, and return the settings of a daemon that uses what is in it."""
    # The files get today's time, or the logs would be removed for their age.
    subprocess.run(["tar", "--extract", "--touch", "--file", ARCHIVE, "-C", top], check=True)
    return {"state_dir": top / "state", "store": None, "cache_dir": None, "replay_patience_s": 0.2}


@pytest.fixture
def node(new_node, scratch):
    return new_node(**unpack(scratch()))


def test_records_logs_and_journals_say_what_they_said(node):
    for _ in range(2):  # the second time, today's daemon has added to the release's files
        found = scenario.read_node(node.client)
        assert found["node_id"] == EXPECTED["node"]["node_id"]
        assert found["sandboxes"].keys() == SANDBOXES.keys()
        for id, info in SANDBOXES.items():
            log = EXPECTED["node"]["logs"][id]
            if info["state"] == "ended":
                assert_has(found["sandboxes"][id], info, id)
                assert_has(found["logs"][id], log, id)
            else:
                ending = LOST | {"ended_at": found["sandboxes"][id]["ended_at"]}
                assert_has(found["sandboxes"][id], info | ending, id)
                finished = [step for step in log if step["ended_at"]]
                assert_has([found["logs"][id][x["number"]] for x in finished], finished, id)
                assert found["logs"][id][-1]["reply"]["reason"] == "node_restarted"
        assert_has(found["model_calls"], EXPECTED["node"]["model_calls"])
        assert_has(found["rollouts"]["completed"], EXPECTED["node"]["rollouts"]["completed"])
        keyed = node.client.attach(EXPECTED["script"][0])
        assert_has(as_json(keyed.events()), EXPECTED["events"])
        assert [event for event in node.events() if event["level"] == "error"] == []
        node.restart()
    assert node.footprint()["files"] == []


def test_a_keyed_script_is_replayed_from_its_log(client):
    assert_has(scenario.run_keyed_script(client), EXPECTED["script"])
    sandbox = client.run_container(scenario.keyed_args("finished"))
    with pytest.raises(TrajectoryDiverged):
        sandbox.run_shell("echo something else")


def test_a_lost_sandbox_is_replayed_as_far_as_its_log_goes(client):
    sandbox = client.run_container(scenario.keyed_args("interrupted"))
    assert_has(as_json(sandbox.run_shell("echo before the crash")), EXPECTED["before_the_crash"])
    with pytest.raises(SandboxLost):
        sandbox.run_shell("echo after the crash")


def test_keys_are_still_taken(client):
    with pytest.raises(AlreadyExists, match="pass replay=True"):
        client.run_container(scenario.keyed_args("finished", replay=False))
    with pytest.raises(AlreadyExists, match=r"with another memory_limit_mb$"):
        client.run_container(scenario.keyed_args("finished", memory_limit_mb=512))
    with pytest.raises(NotFound, match="has been collected"):
        client.start_rollout(scenario.rollout_args("collected"))


def test_rollouts_can_be_collected(client):
    result = client.start_rollout(scenario.rollout_args("completed")).collect()
    assert_has(as_json(result), EXPECTED["rollout_result"])
    assert result.value == {"reward": 1.0}
    with pytest.raises(RolloutLost):
        client.start_rollout(scenario.rollout_args("waiting")).wait(timeout=60)


def test_a_log_can_be_run_again_in_a_fresh_sandbox(node):
    [id] = [id for id, info in SANDBOXES.items() if info["labels"] == {"role": "packed"}]
    said = subprocess.check_output([BIN / "dsecctl", "--address", node.address, "replay", id])
    assert said.splitlines()[-1] == b"0 of 4 steps differ"


@pytest.mark.parametrize("source", ["cache", "store", "store, on demand"])
def test_images_layers_and_snapshots_run(new_node, scratch, hello_layer, tmp_path, source):
    settings = unpack(scratch())
    if source != "cache":
        shutil.rmtree(settings["state_dir"] / "cache")
    client = new_node(lazy_load=source != "store", **settings).client
    assert_has(scenario.read_store(client), EXPECTED["store"])
    assert client.gc_images().layers == 0

    (tmp_path / "hello.tar").write_bytes(hello_layer)
    client.build_layer(tmp_path / "hello.tar", "hello")
    with client.run_container(DSecContainerRunArgs("base:v1", layers=["tools:v1"])) as sandbox:
        assert [each.name for each in sandbox.list_dir()] == ["link", "removed-by-snapshot", "text"]
        grade = sandbox.stat("/opt/grade")
        assert (grade.uid, grade.mode) == (1000, 0o750)
    with client.run_container(DSecContainerRunArgs("snapshot:v1", layers=["hello"])) as sandbox:
        assert sandbox.exec(["/hello", "again"]).stdout == "hello again"
        sandbox.write_file("newer", "today")
        sandbox.pack_diff("snapshot:v2")
    with client.run_container(DSecContainerRunArgs("snapshot:v2")) as sandbox:
        found = {each.name: sandbox.read_file(each.name) for each in sandbox.list_dir()}
        assert sandbox.read_file("/opt/grade") == b"rules"
    text = scenario.TEXT
    assert found == {"answer": b"42", "link": text, "newer": b"today", "text": text}
