"""Tests a neighbour that reaches a process limit around the node, as systemd or a pod sets one."""

import contextlib
import os
from pathlib import Path

import pytest

from dsec.dsecd._native import remove_tree
from dsec.isolation.cgroup_host import UNIFIED, find_own_cgroups
from libdsec import DSecContainerRunArgs, DSecFnCallArgs, Unavailable
from support.execution_modes import ExecutionModes, assert_true_or_retryable
from support.nodes import BIN, aether_of, node_cgroups, wait_until

DEBIAN = DSecContainerRunArgs("debian")
HOG = """python3 -c '
import os, time
for _ in range(3000):
    try:
        if not os.fork(): time.sleep(900)
    except OSError: time.sleep(.005)
' >/dev/null 2>&1 &"""
FORKS = """python3 -c '
import os, time
try:
    for _ in range(20):
        if not os.fork(): time.sleep(.5); os._exit(0)
    print("forked")
except OSError: print("could not fork")'"""


@contextlib.contextmanager
def limited(node, count):
    """Limit the node's processes, and yield a function that says whether the limit is reached.

    The kernel treats the node's own cgroup as it does any other above the sandboxes.
    """
    [file] = [
        path / "pids.max"
        for path in map(Path, node_cgroups(node.id))
        if path.name == f"dsec-{node.id}" and (path / "pids.max").exists()
    ]
    before = file.read_text()
    file.write_text(str(count))
    yield lambda: int(file.with_name("pids.current").read_text()) >= count
    file.write_text(before)


def test_each_mode_gives_the_true_result_or_a_retryable_error(new_node):
    node = new_node()
    node.client.run_fncall(DSecFnCallArgs("debian", ":", "bash"))
    with (
        ExecutionModes(node.client, DEBIAN) as modes,
        node.run() as hog,
        limited(node, 200) as is_full,
    ):
        # The plain command has to meet the limit, so it waits for that without forking.
        hold = Path(f"/proc/{aether_of(node, modes.sandboxes['command'])}/root/dev/shm/hold")
        hold.touch()
        hog.run_shell(f"(sleep 1; {HOG}) &")
        modes.start(f"sleep 2; while [ -e /dev/shm/hold ]; do :; done; {FORKS}", timeout=6)
        wait_until(is_full)
        hold.unlink()
        outcomes = modes.outcomes()
        assert_true_or_retryable(outcomes, stdout="forked\n")
        assert "process ids" in str(outcomes["command"])
        hog.stats()
        assert hog.info().platform_faults == []


def test_a_limit_around_the_daemon_counts_too(start_node):
    own = find_own_cgroups()
    with contextlib.ExitStack() as stack:
        parent = own.directories.get("pids") or own.directories[UNIFIED].parent
        (unit := parent / f"test-unit-{os.getpid()}").mkdir()
        stack.callback(remove_tree, unit, cgroup=True)
        command = ["sh", "-c", 'echo $$ >"$0/cgroup.procs"; exec "$@"', unit, BIN / "dsecd"]
        node = stack.enter_context(start_node(command=command))
        hog, honest = stack.enter_context(node.run()), stack.enter_context(node.run())
        shell = honest.session()
        (unit / "pids.max").write_text("300")
        stack.callback((unit / "pids.max").write_text, "max")
        hog.run_shell(HOG)
        wait_until(lambda: int((unit / "pids.current").read_text()) >= 300)
        with pytest.raises(Unavailable, match="process ids"):
            shell.run_shell("(:); true", timeout=1)


def test_a_sandbox_that_takes_the_processes_itself_earns_no_retry(new_node):
    node = new_node()
    with node.run() as greedy, node.run(pids_limit=10) as small, limited(node, 200):
        grab = HOG.replace("time.sleep(.005)", "os.kill(0, 9)").rstrip("&")
        assert greedy.run_shell(grab).exit_code == 137
        wait_until(lambda: not greedy.stats().threads)  # Until they have gone, the node is full.
        assert small.run_shell(FORKS).stdout == "could not fork\n"


def test_an_agent_that_holds_the_processes_earns_its_grader_no_retry(new_node):
    node = new_node()
    with node.run() as agent, limited(node, 200) as is_full:
        agent.run_shell(HOG)
        wait_until(is_full)
        assert agent.verify(f"exec {FORKS}", paths=["/srv"]).stdout == "could not fork\n"
