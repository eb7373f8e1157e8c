"""Tests the daemon as a process: who may connect, how it starts and stops, and its capacity."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import UNIFIED, find_own_cgroups
from libdsec import DSecContainerRunArgs, NoCapacity, SandboxLost, Unauthorized, Unavailable
from libdsec.sync import DSecClient
from support.capacity import create_briefly
from support.nodes import BIN, children, node_cgroups, wait_until, write_config

DEBIAN = DSecContainerRunArgs("debian")


def connect_as(node, uid, gid, groups):
    """Try to run a command as another user, and return "served", "refused" or "failed".

    The attempt is made in a forked child, which has the SDK loaded already.
    """
    if (pid := os.fork()) == 0:
        code = 2
        try:
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
            with DSecClient(node.address) as client:
                code = client.run_container(DEBIAN).run_shell("true").exit_code
        except Unauthorized:
            code = 1
        finally:
            os._exit(code)
    return ["served", "refused", "failed"][os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_only_root_and_the_group_may_connect(new_node):
    closed, shared = new_node(), new_node(group=4242)
    assert connect_as(closed, 65534, 65534, []) == "refused"
    for node in (closed, shared):
        node.socket.chmod(0o666)  # so that the daemon's own check is what decides
        assert connect_as(node, 65534, 0, [0, 4243]) == "refused"
    assert connect_as(shared, 65534, 4242, []) == "served"
    assert connect_as(shared, 65534, 65534, [7, 4242]) == "served"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_clean_shutdown(new_node, number):
    node = new_node(log_level="debug")
    with DSecClient(node.address) as client, ThreadPoolExecutor() as pool:
        sandbox = client.run_container(DEBIAN)
        running = pool.submit(sandbox.run_shell, "touch /tmp/up; sleep 900")
        wait_until(lambda: sandbox.run_shell("ls /tmp").stdout)
        processes = children(node.pid)
        assert node.stop(number) == 0
        with pytest.raises(SandboxLost) as raised:
            running.result()
    assert (raised.value.reason, raised.value.retryable) == ("node_stopped", True)
    assert not any(Path(f"/proc/{pid}").exists() for pid in processes)
    assert sorted(os.listdir(node.state)) == [
        "kept-disks",
        "node.json",
        "records.db",
        "replies.db",
        "rollouts",
        "store-url",
        "summaries-0.db",
        "trajectories",
    ]
    assert node_cgroups(node.id) == [] and not node.socket.exists()
    events = [(line["event"], line.get("sandbox")) for line in node.events()]
    assert events[:2] == [("ready", None), ("sandbox created", sandbox.id)]
    assert events[-2:] == [("sandbox ended", sandbox.id), ("stopped", None)]


def node_limit(node, controller):
    directories = find_own_cgroups().directories
    parent = directories.get(controller, directories[UNIFIED])
    return next(
        p for p in (parent / f"dsec-{node.id}", parent.parent / f"dsec-{node.id}") if p.exists()
    )


def test_a_kill_for_the_nodes_memory_is_not_the_agents_fault(new_node):
    node = new_node()
    sandbox = node.client.run_container(DEBIAN)
    for name in ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
        if (file := node_limit(node, "memory") / name).exists():
            file.write_text("100M")
    with pytest.raises(Unavailable, match="ran out of memory") as raised:
        sandbox.run_shell("seq 100000; python3 -c 'x = b\"x\" * (400 << 20)'")
    assert raised.value.result.stdout.split() == [*map(str, range(1, 100001))]


def test_a_node_out_of_process_ids_is_not_the_agents_fault(new_node):
    script = "from dsec.isolation import cgroups as c; c.node_pids_limit = lambda: 40\n"
    node = new_node(command=[sys.executable, "-Pc", script + "import dsec.dsecd.__main__"])
    greedy, victim = node.client.create_many([DEBIAN] * 2)
    # Each of these takes a process id back as soon as one is free.
    fill = """if True:
        import os, time
        os.fork() and os._exit(0)
        while True:
            try: os.fork() or time.sleep(900)
            except OSError: time.sleep(.01)
    """
    greedy.exec(["python3", "-c", fill])
    wait_until(lambda: int((node_limit(node, "pids") / "pids.current").read_text()) >= 40)
    with pytest.raises(Unavailable, match=r"process ids|could not start"):
        victim.exec(["sh", "-c", "echo a | cat | cat"])


def test_a_full_node_queues_creates(new_node):
    client = new_node(max_sandboxes=2).client
    first, _ = client.create_many([DEBIAN] * 2)
    with pytest.raises(NoCapacity):
        create_briefly(client, DEBIAN)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.run_container, DEBIAN, timeout=60)
        first.stop()
        assert waiting.result().run_shell("echo in").stdout == "in\n"


def test_a_creates_timeout_holds_when_the_node_does_not_answer(new_node):
    node = new_node()
    node.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match="did not answer"):
            node.client.run_container(DEBIAN, timeout=0.1)
    finally:
        node.process.send_signal(signal.SIGCONT)
    node.client.run_container(DEBIAN).stop()
    wait_until(lambda: not node.client.list())


def test_a_host_without_pressure_accounting_is_refused_with_the_remedy(scratch):
    """With psi=0 the kernel has no /proc/pressure. A mount hides it here."""
    hiding = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none /proc/pressure; exec "$@"',
        "sh",
    ]
    directory = scratch()
    config = write_config(directory, socket=directory / "socket")
    for command in (["dsecd", "--config", config], ["dsecctl", "doctor", "--state-dir", directory]):
        command = [*hiding, BIN / command[0], *command[1:]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert done.returncode == 1 and "psi=1" in done.stdout + done.stderr


def test_a_second_daemon_is_refused_the_state_directory_and_the_socket(node, scratch):
    for options, cause in (([], "state directory"), (["--state-dir", scratch()], "listening")):
        command = [BIN / "dsecd", "--config", node.config, *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and cause in done.stderr
    command = [BIN / "dsecd", "--config", node.config, "--state-dir", scratch()]
    command += ["--socket", scratch() / "socket", "--parent-cgroup", "/no/such"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "start its service first" in done.stderr and "Traceback" not in done.stderr
    with DSecClient(node.address) as client:
        client.run_container(DEBIAN).stop()


def test_a_directory_with_other_content_is_not_taken_over(node, scratch):
    directory = scratch()
    (directory / "layers").mkdir()
    command = [BIN / "dsecd", "--config", node.config, "--state-dir", directory]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "not a DSec state directory" in done.stderr
    for state, cause in (
        (scratch(), "not a DSec store"),
        (directory, "within the state directory"),
    ):
        command = [
            BIN / "dsecd",
            "--config",
            node.config,
            "--state-dir",
            state,
            "--store",
            directory,
        ]
        command += ["--socket", scratch() / "socket"]
        assert cause in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    assert os.listdir(directory) == ["layers"]


def test_daemons_on_one_host_never_share_ids(new_node):
    script = "import random; random.seed(1)\nimport dsec.dsecd.__main__"  # both begin at one range
    nodes = [new_node(command=[sys.executable, "-Pc", script]) for _ in range(2)]
    sandboxes = [sandbox for node in nodes for sandbox in node.client.create_many([DEBIAN] * 3)]
    assert len({each.exec(["cat", "/proc/self/uid_map"]).stdout for each in sandboxes}) == 6


def test_odd_and_long_paths(new_node, scratch):
    directory = scratch() / ("a b,c:d" * 20)
    client = new_node(state_dir=directory / "state", socket=directory / "dsecd.sock").client
    assert client.run_container(DEBIAN).run_shell("echo fine").stdout == "fine\n"
