"""Tests hosts that cannot work, that stop working, or that are too small for the settings."""

import errno
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import kill_and_remove
from dsec.isolation.start_errors import launch_error
from dsec.memory.kernel_cost import KernelCost
from libdsec import Unsupported
from support.nodes import BIN, node_cgroups, text_or_nothing, write_config
from support.signals import stopped

GIB = 1 << 30


@pytest.mark.parametrize("shards", [1, 2])
def test_a_state_directory_on_an_overlay_is_refused_at_the_start(scratch, shards):
    """This is what a container gives a node that has no volume."""
    top = scratch()
    config = write_config(top, state_dir=top / "merged/state", socket=top / "socket", shards=shards)
    script = """mkdir lower upper work merged
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged
        exec "$0" --config "$1" """
    command = ["unshare", "--mount", "sh", "-ec", script, BIN / "dsecd", config]
    done = subprocess.run(command, cwd=top, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "put state_dir on ext4" in done.stderr
    assert '"ready"' not in done.stderr and not [*top.glob("upper/state/cgroups.json")]


def test_a_kernel_that_cannot_id_map_a_layer_earns_no_retry():
    """The report is a simulation of what the launcher sends on Linux 5.15."""
    error = launch_error([("idmap", 20, 9)], struct.pack("<II", 0, errno.EINVAL))
    assert isinstance(error, Unsupported) and "Linux 5.19" in str(error)


def remove_cgroups(node):
    with stopped(node.pid):  # Otherwise it may notice the first loss, and remove the rest itself.
        for path in reversed(node_cgroups(node.id)):
            Path(path).rmdir()


def end_the_unit(node):
    """Do as systemd does when the unit that holds the sandboxes ends, with the daemon held up."""
    node.run().run_shell("true")
    roots = json.loads((node.state / "cgroups.json").read_text())["roots"]
    with stopped(node.pid):
        kill_and_remove([*map(Path, roots.values())])


LOSSES = {
    "its sandboxes with their cgroups": end_the_unit,
    "its cgroups": remove_cgroups,
    "its socket": lambda node: node.socket.unlink(),
    "its sandboxes' directory": lambda node: shutil.rmtree(node.state / "containers/sandboxes"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_node_that_can_no_longer_create_says_so_and_exits_to_be_restarted(new_node, loss):
    node = new_node()
    LOSSES[loss](node)
    assert node.process.wait(60) == 1
    assert "the node can no longer create sandboxes" in node.log.read_text()
    assert "the host refused" not in node.log.read_text()
    node.client.close()
    node.start()
    assert node.run().run_shell("echo mended").stdout == "mended\n"


def test_sandboxes_keep_their_ids_when_the_lock_files_are_removed(new_node):
    """The daemons each have new lock files; both begin their search at the same range."""
    script = "import random; random.seed(1)\nimport dsec.dsecd.__main__"
    own_run = 'mount -t tmpfs none /run/dsec/id-ranges; exec "$0" -Pc "$@"'
    command = ["unshare", "--mount", "sh", "-ec", own_run, sys.executable, script]
    node = new_node(command=command, ready_made=False, first_id=1 << 29, shards=1)
    ids = [node.run().id for _ in range(3)]
    node.restart()
    sandboxes = [*map(node.client.attach, ids), *(node.run() for _ in range(4))]
    assert len({each.exec(["cat", "/proc/self/uid_map"]).stdout for each in sandboxes}) == 7


def test_the_helpers_are_outside_the_limits_on_all_sandboxes(node, sandbox):
    [line] = (Path(f"/proc/{node.layer_server()}") / "cgroup").read_text().splitlines()[-1:]
    assert line.endswith(f"/dsec-{node.id}-helpers")
    assert f"dsec-{node.id}/" not in text_or_nothing(f"/proc/{node.layer_server()}/cgroup")


def test_a_leak_check_that_finds_no_cgroups_fails():
    with pytest.raises(AssertionError, match="no cgroups"):
        node_cgroups("0" * 12)


@pytest.mark.parametrize(
    ("host_gib", "numa_nodes", "most"), [(4, 1, 2216), (24, 1, 7256), (24, 2, 5457), (512, 2, 8000)]
)
def test_the_cap_follows_the_hosts_memory_and_numa_nodes(host_gib, numa_nodes, most):
    assert KernelCost(host_gib * GIB, numa_nodes).most_sandboxes(8000) == most


def test_the_daemon_lowers_its_cap_to_what_the_kernel_can_afford(new_node):
    [ready] = [each for each in new_node(max_sandboxes=16000).events() if each["event"] == "ready"]
    assert 0 < ready["max_sandboxes"] <= KernelCost.on_this_host().most_sandboxes(16000)


def test_install_refuses_a_host_without_systemd():
    script = (
        '[ ! -d /run/systemd ] || mount -t tmpfs none /run/systemd; exec "$0" install --dry-run'
    )
    command = ["unshare", "--mount", "sh", "-ec", script, BIN / "dsecctl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 125 and "does not run systemd" in done.stderr
