"""Tests each way in which the daemon, aether or an executor fails, in each execution mode."""

import contextlib
import hashlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import Cgroup
from libdsec import DSecContainerRunArgs, DSecFnCallArgs, Unavailable
from libdsec.sync import DSecClient
from support.execution_modes import IN_A_SANDBOX, ExecutionModes, assert_true_or_retryable
from support.nodes import (
    aether_of,
    children,
    node_cgroups,
    sandbox_cgroup,
    text_or_nothing,
    wait_until,
)
from support.signals import stopped

DEBIAN = DSecContainerRunArgs("debian")
MIB = 1 << 20
# More than a pipe holds, so that it needs aether; and when streamed, more than aether holds.
CHATTY = "sleep 1; head -c 9000000 /dev/zero | tr '\\0' x"
GATE = "until [ -e /dev/shm/go ]; do sleep 0.05; done"


@pytest.fixture
def node(new_node):
    return new_node(stop_sandboxes_on_exit=False)


@pytest.fixture
def client(node):
    with DSecClient(node.address) as client:
        yield client


def await_command(node, sandbox):
    """Wait until the sandbox's command has begun, without asking the daemon or aether."""
    wait_until(lambda: [*node.state.glob(f"containers/sandboxes/{sandbox.id}/upper/began")])


def open_gate(node, sandbox):
    """Let the sandbox's command pass `GATE`, without asking the daemon or aether."""
    Path(f"/proc/{aether_of(node, sandbox)}/root/dev/shm/go").touch()


@contextlib.contextmanager
def daemon_is_away(node):
    node.stop(signal.SIGKILL)
    yield
    node.start()


def first_processes(node):
    """Return the pid of every aether and every executor of the node."""
    directories = node_cgroups(node.id)
    pids = {pid for path in directories for pid in text_or_nothing(f"{path}/cgroup.procs").split()}
    names = {int(pid): text_or_nothing(f"/proc/{pid}/comm") for pid in pids}
    is_first = lambda pid: "\t1\nNSpgid" in text_or_nothing(f"/proc/{pid}/status")  # noqa: E731
    return [
        pid for pid, name in names.items() if name in ("aether\n", "executor\n") and is_first(pid)
    ]


@contextlib.contextmanager
def first_processes_are_killed(node):
    for pid in first_processes(node):
        # An executor's death also ends the first process of its call's jail.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    yield


FAULTS = {
    "daemon-killed": daemon_is_away,
    "daemon-stopped": lambda node: stopped(node.pid),
    "aether-killed": first_processes_are_killed,
    "aether-stopped": lambda node: stopped(*first_processes(node)),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_mode_gives_the_true_result_or_a_retryable_error(node, client, fault):
    script = f"touch /tmp/began; {CHATTY} >/dev/null; {CHATTY}"
    expected = "x" * 9_000_000
    with ExecutionModes(client, DEBIAN) as modes:
        modes.start(script, timeout=5)

        def have_all_begun():
            """A grader that has already ended counts too, since its files have gone with it."""
            files = node.state.glob("containers/sandboxes/*/upper/tmp/began")
            begun = {file.parents[2].name for file in files}
            ended = {x.id for x in node.client.list(include_ended=True) if x.state == "ended"}
            return len(begun | ended) == len(IN_A_SANDBOX)

        wait_until(have_all_begun)
        with FAULTS[fault](node):
            time.sleep(6)
        assert_true_or_retryable(modes.outcomes(), stdout=expected)


@pytest.mark.slow
def test_a_commands_clock_stops_while_it_waits_for_the_daemon(node, client, create):
    data, seen = os.urandom(9 * MIB), {"plain": [], "session": []}
    sandboxes = [create() for _ in range(5)]
    shells = [each.session() for each in sandboxes[2:4]]
    for each in (sandboxes[1], shells[0]):  # what else runs in the sandbox has no bearing
        each.run_shell("while sleep .1; do :; done >/dev/null 2>&1 &")
    reads = "touch /began; sleep 2; sha256sum"
    writes = f"touch /began; sleep 2; head -c {len(data)} /dev/zero"

    def stream(runner, name):
        return runner.run_shell(writes, timeout=5, on_output=lambda _, x: seen[name].append(x))

    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(sandboxes[0].run_shell, reads, stdin=data, timeout=5),
            pool.submit(shells[0].run_shell, reads, stdin=data, timeout=5),
            pool.submit(stream, sandboxes[1], "plain"),
            pool.submit(stream, shells[1], "session"),
        ]
        endless = pool.submit(sandboxes[4].run_shell, "touch /began; sleep 900", timeout=3)
        for each in sandboxes:
            await_command(node, each)
        with daemon_is_away(node):
            time.sleep(6)
    checksum = f"{hashlib.sha256(data).hexdigest()}  -\n"
    results = [(each.result().exit_code, each.result().stdout) for each in calls]
    assert results == [(0, checksum), (0, checksum), (0, ""), (0, "")]
    assert [sum(map(len, pieces)) for pieces in seen.values()] == [len(data)] * 2
    assert endless.result().outcome == "timed_out" and endless.result().duration_s < 6
    assert [each.info().platform_faults for each in sandboxes] == [[]] * 5


def test_a_scripts_own_timeout_that_passes_while_the_daemon_is_away_is_no_result(node, sandbox):
    script = f"touch /began; {GATE}; timeout 2 wc -c || echo gave up"
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sandbox.run_shell, script, stdin=bytes(9 * MIB), timeout=60)
        await_command(node, sandbox)
        with daemon_is_away(node):
            open_gate(node, sandbox)
            wait_until(lambda: not children(aether_of(node, sandbox)))
    with pytest.raises(Unavailable, match="while the daemon was restarting"):
        call.result()


def test_a_command_that_outlasts_a_stall_of_aether_is_unavailable(node, sandbox):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sandbox.run_shell, f"touch /began; {GATE}; {CHATTY}", timeout=3)
        await_command(node, sandbox)
        with stopped(aether_of(node, sandbox)):
            open_gate(node, sandbox)
            time.sleep(4)
    with pytest.raises(Unavailable, match="aether stalled"):
        call.result()
    assert sandbox.run_shell("kill -STOP 1; kill -CONT 1; sleep 9", timeout=1.5).exit_code == 137


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(3))
def test_a_stall_of_aether_at_the_very_start_of_a_command_is_noticed(node, sandbox, attempt):
    aether = aether_of(node, sandbox)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sandbox.run_shell, GATE)
        while not children(aether) and not call.done():
            pass  # sleeping would miss the moment
        with stopped(aether):
            open_gate(node, sandbox)
            time.sleep(2)
        with pytest.raises(Unavailable, match="aether stalled"):
            call.result()


@pytest.mark.slow
def test_a_stall_of_aether_in_the_middle_of_a_sample_is_noticed(node, create):
    sandboxes = [create() for _ in range(12)]
    with ThreadPoolExecutor(len(sandboxes)) as pool:
        calls = [pool.submit(each.run_shell, "touch /began; sleep 900") for each in sandboxes]
        with contextlib.ExitStack() as stack:
            for each in sandboxes:
                wait_until(lambda: [*node.state.glob(f"*/*/{each.id}/upper/began")])  # noqa: B023
                aether = aether_of(node, each)
                with open(f"/proc/{aether}/io", "rb") as counters:
                    before = os.pread(counters.fileno(), 200, 0)
                    while os.pread(counters.fileno(), 200, 0) == before:
                        pass  # A sample begins with a read, and sleeping would miss it.
                    os.kill(aether, signal.SIGSTOP)
                stack.callback(os.kill, aether, signal.SIGCONT)
            time.sleep(2)
            for each in sandboxes:
                for command in children(aether_of(node, each)):
                    os.kill(int(command), signal.SIGKILL)
        errors = [call.exception() for call in calls]
    assert all(isinstance(error, Unavailable) for error in errors), errors


@pytest.mark.slow
def test_a_call_does_not_wait_for_ever_for_an_aether_that_stays_stopped(node, sandbox):
    with stopped(aether_of(node, sandbox)), pytest.raises(Unavailable, match="has been stopped"):
        sandbox.run_shell("true", timeout=1)
    assert [fault.part for fault in sandbox.info().platform_faults] == ["aether"]
    assert sandbox.run_shell("true").exit_code == 0


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("who", ["executor", "fork server"])
def test_a_call_whose_executor_or_fork_server_is_stopped_runs_again(node, client, who, when):
    call = DSecFnCallArgs("debian", "import time; time.sleep(1); print('x' * 99999)", timeout=3)
    client.run_fncall(DSecFnCallArgs("debian", "pass"))
    [executor] = [pid for pid in first_processes(node) if pid in children(node.pid)]
    [fork_server] = [
        x for x in children(executor) if "python" in text_or_nothing(f"/proc/{x}/comm")
    ]
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        stop = stopped(executor if who == "executor" else fork_server)
        if when == "before":
            stack.enter_context(stop)
        calls = pool.submit(client.run_fncall, call)
        if when == "during":
            time.sleep(0.3)
            stack.enter_context(stop)
        result = calls.result()
    assert (result.exit_code, result.stdout) == (0, "x" * 99999 + "\n")


def test_a_call_cannot_stop_its_fork_server(client):
    code = "import os, signal; os.kill(0, signal.SIGSTOP)"
    assert client.run_fncall(DSecFnCallArgs("debian", code, timeout=0.5)).outcome == "timed_out"


def test_a_batch_keeps_its_other_results_when_one_input_cannot_be_run(node, client):
    """The input that names itself has its executor killed at every try."""
    code = """import ctypes, time
if (word := input()) == "doomed":
    ctypes.CDLL(None).prctl(15, b"doomed")
    time.sleep(60)
print(word)"""
    call = DSecFnCallArgs("debian", code, timeout=90)

    def run_batch(kills, **options):
        with ThreadPoolExecutor() as pool:
            batch = pool.submit(client.run_fncall_batch, call, ["a", "doomed", "b"], **options)
            for _ in range(kills):
                directory = wait_until(lambda: executor_with_process(node, "doomed"))
                (directory / "cgroup.kill").write_text("1")
                wait_until(lambda directory=directory: not directory.exists())
        return batch.result()

    first, error, last = run_batch(3, return_errors=True)
    assert (first.stdout, last.stdout) == ("a\n", "b\n")
    assert isinstance(error, Unavailable) and error.retryable
    with pytest.raises(Unavailable):
        run_batch(3)


def executor_with_process(node, name):
    for path in map(Path, node_cgroups(node.id)):
        pids = text_or_nothing(path / "cgroup.procs").split() if path.name == "calls" else ()
        if any(text_or_nothing(f"/proc/{pid}/comm") == f"{name}\n" for pid in pids):
            return next(each for each in path.parents if each.name.startswith("fn-"))
    return None


def test_a_sandbox_that_the_daemon_left_frozen_has_a_fault(node, client):
    """The test freezes it, as the daemon does for a snapshot or to measure its disk."""
    frozen, idle, other = (client.run_container(DEBIAN) for _ in range(3))
    for each in (frozen, other):
        each.run_shell("sleep 999 &>/dev/null &")
    with daemon_is_away(node):
        for each in (frozen, idle):
            (sandbox_cgroup(node, each) / "cgroup.freeze").write_text("1")
            wait_until(lambda each=each: Cgroup(sandbox_cgroup(node, each)).events["frozen"])
    with pytest.raises(Unavailable, match="left frozen"):
        frozen.run_shell("true")
    assert [each.run_shell("true").exit_code for each in (frozen, idle, other)] == [0, 0, 0]
