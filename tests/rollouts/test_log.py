"""Tests the trajectory log: what it records, what it keeps out, and when it is deleted."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import (
    DSecContainerRunArgs,
    InvalidArgument,
    NotFound,
    TrajectoryIncomplete,
    Unsupported,
)
from libdsec.sync import DSecClient
from support.nodes import BIN, file_sizes, wait_until

SECRET = "hunter2-ünïque"


def log_file(node, sandbox):
    [path] = node.state.glob(f"trajectories/*/{sandbox.id}")
    return path


def test_the_log_has_each_operation_and_result_in_order(client, sandbox):
    result = sandbox.run_shell("cat; printf '\\377' >&2; exit 3", stdin="in", env={"A": "b"})
    assert client.trajectory(sandbox.id)[-1].result == result  # before the reply
    sandbox.write_file("/tmp/a", data := os.urandom(300_000))
    sandbox.read_file("/etc/hostname")
    with pytest.raises(FileNotFoundError):
        sandbox.stat("/missing")
    sandbox.info()
    sandbox.stop()
    create, run, write, read, stat, end = steps = client.trajectory(sandbox.id[:10])
    assert [step.number for step in steps] == [*range(6)]
    assert (create.operation, create.arguments["container_image"]) == ("create", "debian")
    assert (run.input, run.arguments["env"], run.result) == (b"in", {b"A": b"b"}, result)
    assert (write.input, read.output) == (data, f"{sandbox.info().hostname}\n".encode())
    assert stat.error["errno"] == "ENOENT"
    assert end.reply == {"reason": "stopped", "fault": "caller", "detail": None}
    assert all(step.is_whole for step in steps)


def test_only_a_key_keeps_results_whole(client, sandbox, keyed):
    for each, is_whole in ((sandbox, False), (keyed(), True)):
        result = each.run_shell("seq 500000")
        step = client.trajectory(each.id)[-1]
        assert step.is_whole == is_whole
        whole = result.stdout_bytes
        ends = whole[: 64 << 10] + whole[-(64 << 10) :]
        assert step.result.stdout_bytes == (whole if is_whole else ends)


def test_the_log_outlives_the_daemon_with_no_step_twice_and_repairs_a_torn_end(new_node):
    node = new_node()
    with DSecClient(node.address) as client, ThreadPoolExecutor() as pool:
        sandbox = client.run_container(DSecContainerRunArgs("debian"))
        pieces = []
        text = "echo one; until [ -e /tmp/go ]; do sleep 0.02; done; echo two"
        running = pool.submit(
            sandbox.run_shell, text, on_output=lambda _, data: pieces.append(data)
        )
        wait_until(lambda: pieces)
        node.stop(9)
        with log_file(node, sandbox).open("ab") as file:
            file.write(b"\x40\0\0\0half a record")
        node.start()
        sandbox.write_file("/tmp/go", "")
        running.result()
        sandbox.stop()
    node.restart()
    steps = node.client.trajectory(sandbox.id)
    assert [step.operation for step in steps] == ["create", "run", "write_file", "end"]
    assert steps[1].result.stdout == "one\ntwo\n"


def test_secrets_are_kept_out_and_a_replay_still_has_them(node, client, keyed):
    def script():
        sandbox = keyed(env={"TOKEN": SECRET}, secrets=[SECRET])
        pieces = []
        slowly = 'echo -n "${TOKEN:0:5}"; sleep 0.1; echo -n "${TOKEN:5} hunt"'
        sandbox.run_shell(slowly, on_output=lambda _, data: pieces.append(data))
        sandbox.write_file("/tmp/a", bytes((256 << 10) - 5) + SECRET.encode())
        result = sandbox.run_shell(f"echo {SECRET}; tail -c 20 /tmp/a")
        return sandbox, b"".join(pieces), result, sandbox.read_file("/tmp/a")

    sandbox, *first = script()
    sandbox.stop()
    assert first[0] == f"{SECRET} hunt".encode()
    assert [*script()[1:]] == first
    stored = b"".join(p.read_bytes() for p in node.state.glob("trajectories/*/*"))
    assert b"unter2" not in stored and SECRET[5:].encode() not in stored
    steps = client.trajectory(sandbox.id)
    assert steps[1].result.stdout == "[secret 0] hunt"
    assert steps[0].arguments["env"] == {"TOKEN": "[secret 0]"}
    with pytest.raises(InvalidArgument, match="at least 4 bytes"):
        keyed(key="other", secrets=["abc"])


def test_the_quota_bounds_the_log_and_a_replay_reports_the_loss(new_node):
    node = new_node(log_quota_mb=1)
    args = DSecContainerRunArgs("debian", key="k", replay=True)
    large, small = "echo ran >> /tmp/count; head -c 3M /dev/urandom", "cat /tmp/count"
    sandbox = node.client.run_container(args)
    assert len(sandbox.run_shell(large).stdout_bytes) == 3 << 20
    result = sandbox.run_shell(small)
    assert log_file(node, sandbox).stat().st_size < 1 << 20
    again = node.client.run_container(args)
    with pytest.raises(TrajectoryIncomplete, match="step 1 .* log_quota_mb"):
        again.run_shell(large)
    assert again.run_shell(small) == result
    assert again.run_shell(small).stdout == "ran\n"


def test_old_logs_are_deleted_and_free_their_keys(new_node):
    client = (node := new_node(log_retention_s=1)).client
    live = client.run_container(DSecContainerRunArgs("debian"))
    with client.run_container(args := DSecContainerRunArgs("debian", key="k")) as ended:
        pass
    wait_until(lambda: not [*node.state.glob("trajectories/key*/*")])
    with pytest.raises(NotFound, match="removed"):
        client.trajectory(ended.id)
    assert client.run_container(args).id != ended.id
    assert client.trajectory(live.id)


def test_logs_are_evicted_for_space_and_a_replay_reports_the_loss(new_node):
    client = (node := new_node(log_total_mb=4)).client
    for key in "abcdef":
        with client.run_container(DSecContainerRunArgs("debian", key=key)) as sandbox:
            sandbox.run_shell("head -c 900K /dev/urandom")
    logs = node.state / "trajectories/keyed-logs"
    # A sweep removes the logs one after another.
    wait_until(lambda: len(sizes := file_sizes(logs)) < 6 and sum(sizes.values()) < 4 << 20)
    with pytest.raises(TrajectoryIncomplete, match="no longer has the log"):
        client.run_container(DSecContainerRunArgs("debian", key="a", replay=True))


def test_a_node_without_the_log_refuses_keys(new_node):
    client = new_node(log_trajectories=False).client
    with pytest.raises(NotFound, match="log_trajectories"):
        client.trajectory(client.run_container(DSecContainerRunArgs("debian")).id)
    with pytest.raises(Unsupported, match="log_trajectories"):
        client.run_container(DSecContainerRunArgs("debian", key="k"))


def test_nothing_inside_can_read_the_log(node, sandbox):
    sandbox.run_shell("echo needle-$((6 * 7))")
    assert b"needle-42" in log_file(node, sandbox).read_bytes()
    search = (
        f"ls {node.state}; find / -name {sandbox.id} -type f; readlink /proc/*/fd/* | grep traj"
    )
    assert sandbox.run_shell(search).stdout == ""


def test_dsecctl_log(node, sandbox, dsecctl):
    command = [BIN / "dsecctl", f"--address={node.address}", "log", "--follow", sandbox.id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        assert "create `debian` -> ok" in follower.stdout.readline()
        sandbox.run_shell("printf '\\033[2Jhi\\377'; exit 4")
        assert "-> exit 4" in follower.stdout.readline()
        assert follower.stdout.readline() == "     | \\x1b[2Jhi\ufffd\n"
        sandbox.stop()
        assert "end -> stopped (caller)" in follower.stdout.read()
    assert follower.returncode == 0
    steps = [*map(json.loads, dsecctl("log", "--json", sandbox.id).stdout.splitlines())]
    assert steps[1]["result"]["stdout_bytes"] == {"base64": "G1sySmhp/w=="}
    assert dsecctl("log", "ffffffffffffff").returncode == 125


def test_dsecctl_replay_shows_what_differs(create, dsecctl, tmp_path):
    parent = create(secrets=[SECRET])
    (tmp_path / "file").write_bytes(os.urandom(400_000))
    parent.upload(tmp_path, "/srv/tree")
    with parent.session() as shell:
        shell.run_shell(f"cd /srv; echo {SECRET} | md5sum > sum")
        shell.run_shell("cat sum; md5sum tree/file")
    [fork] = parent.fork(1)
    with fork:
        process = fork.spawn(["cat"])
        process.write("echo\n")
        assert process.stdout.readline() == b"echo\n"
        fork.list_dir("/srv")
        fork.run_shell("cat /srv/sum; seq 100000")
        env = os.environ | {"TOKEN": SECRET}
        same = dsecctl("replay", "--secret=TOKEN", fork.id, env=env)
        assert (same.returncode, same.stdout) == (0, "0 of 5 steps differ\n"), same.stderr
        fork.run_shell("echo same; cat /proc/sys/kernel/random/uuid")
    other = dsecctl("replay", "--secret=TOKEN", fork.id, env=env)
    assert other.returncode == 1
    assert "step 6, run `echo same; cat" in other.stdout and "1 of 6 steps" in other.stdout
    assert "give --secret" in dsecctl("replay", fork.id).stderr
