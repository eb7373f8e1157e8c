"""Tests what an operator relies on: metrics, draining, and the systemd units."""

import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libdsec import DSecContainerRunArgs, NoCapacity, NotFound, SandboxLost
from support.nodes import BIN, free_address

CHECKOUT = Path(__file__).parents[2]
DEBIAN = DSecContainerRunArgs("debian")


def test_metrics(new_node):
    node = new_node(metrics_address=free_address())
    first, _ = node.client.create_many([DEBIAN] * 2)
    first.exec(["true"])
    first.stop()
    with pytest.raises(NotFound):
        node.client.attach("ffffffff")
    node.wait_for_cleanup()
    families = node.metric_families()
    values = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    assert values["dsec_sandboxes",] == values["dsec_connections",] == 1
    assert values["dsec_requests_total", "create", "ok"] == 2
    assert values["dsec_requests_total", "NotFound", "attach"] == 1
    assert values["dsec_request_seconds_count", "run"] == 1
    assert values["dsec_sandboxes_ended_total", "caller", "stopped"] == 1
    documented = re.findall(r"(?m)^\| `(dsec_\w+)", (CHECKOUT / "docs/operations.md").read_text())
    ours = {f.name for f in families if f.name.startswith("dsec_") and "_created" not in f.name}
    assert {name.removesuffix("_total") for name in documented} == ours


def test_draining(new_node, dsecctl):
    node = new_node()
    first, second = node.client.create_many([DEBIAN] * 2)
    timed_out = dsecctl("drain", "--timeout", "0.1", address=node.address)
    assert timed_out.returncode == 125 and "still has 2" in timed_out.stderr
    assert first.run_shell("echo on").stdout == "on\n"
    node.restart()
    with pytest.raises(NoCapacity, match="draining"):
        node.client.run_container(DEBIAN)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(dsecctl, "drain", address=node.address)
        node.client.attach(first.id).stop()
        assert not waiting.done()
        assert dsecctl("drain", "--stop", address=node.address).returncode == 0
    assert waiting.result().stdout == "The node is empty.\n"
    with pytest.raises(SandboxLost):
        node.client.attach(second.id).run_shell("true")
    assert dsecctl("drain", "--undo", address=node.address).returncode == 0
    assert node.client.run_container(DEBIAN) and not node.client.node_info().draining


def test_the_units_pass_systemds_own_check(tmp_path):
    for unit in (CHECKOUT / "packaging").glob("*.service"):
        text = unit.read_text().replace("/opt/dsec/bin", str(BIN))
        # The check wants each program to exist, and a node's host need not have etcd.
        (tmp_path / unit.name).write_text(text.replace("/usr/bin/etcd", "/usr/bin/true"))
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    done = subprocess.run(command, capture_output=True, text=True)
    said = done.stderr + done.stdout
    assert (len(command), done.returncode) == (6, 0) and "dsec" not in said, said


def test_readiness_is_announced_once_it_serves(new_node, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(30)
        new_node(command=["env", f"NOTIFY_SOCKET={tmp_path}/notify", BIN / "dsecd"])
        assert manager.recv(100) == b"READY=1"


def test_other_users_cannot_read_the_records_in_a_state_directory_that_they_may_enter(new_node):
    node = new_node()
    node.client.run_container(DEBIAN).stop()
    databases = [*node.state.glob("*.db*")]
    assert {each.stat().st_mode & 0o777 for each in databases} == {0o600}
    for name in ("containers", "trajectories", "rollouts"):
        assert (node.state / name).stat().st_mode & 0o777 == 0o700
