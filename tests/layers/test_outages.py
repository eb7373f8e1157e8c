"""Each way in which the store or the layer server can fail, tried in each execution mode."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libdsec import DSecContainerRunArgs, Unavailable
from support.execution_modes import ExecutionModes, assert_true_or_retryable
from support.nodes import aether_of, wait_until
from support.stores import checksums, noise_layer

pytestmark = pytest.mark.slow

OUTAGE_S = 5
WAITS_FOR_READ = "sha256sum /data/003"
# This command abandons its read, and hides that, after a single wait of some 2 s. A plain timeout,
# or a sum of several waits, would also expire on a machine that is merely busy.
ABANDONS_READ = """sha256sum /data/009 & waits=0
while kill -0 $! 2>/dev/null; do
    earlier=$now now=$(grep -sE '^(State|voluntary_ctxt_switches):' /proc/$!/status)
    case $now in *'disk sleep'*) ;; *) now= ;; esac
    if [ -n "$now" ] && [ "$now" = "$earlier" ]; then waits=$((waits + 1)); else waits=0; fi
    [ $waits -lt 18 ] || { kill -9 $!; echo gave up; exit 0; }
    sleep .1
done"""


@pytest.fixture
def data(s3_publisher, tmp_path):
    return noise_layer(s3_publisher, tmp_path)


@contextlib.contextmanager
def link_is(state, node, link):
    link.set(state)
    yield
    link.set(None)


@contextlib.contextmanager
def link_is_slow(node, link):
    link.bytes_per_s = 60e3
    yield
    link.bytes_per_s = 1e9


@contextlib.contextmanager
def server_is_killed(node, link):
    link.set("stalled")  # so that reads are under way when it dies
    yield
    os.kill(node.layer_server(), signal.SIGKILL)
    link.set(None)


@contextlib.contextmanager
def server_is_stopped(node, link):
    os.kill(pid := node.layer_server(), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def server_is_slow(node, link):
    """Let the layer server run for only a millisecond at a time."""
    pid, is_over = node.layer_server(), threading.Event()

    def hold_back():
        while not is_over.is_set():
            os.kill(pid, signal.SIGSTOP)
            is_over.wait(1.2)
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.001)

    with ThreadPoolExecutor() as pool:
        pool.submit(hold_back)
        try:
            yield
        finally:
            is_over.set()


FAULTS = {
    "store-killed": lambda *fixtures: link_is("cut", *fixtures),
    "store-stopped": lambda *fixtures: link_is("stalled", *fixtures),
    "store-slow": link_is_slow,
    "store-wrong": lambda *fixtures: link_is("corrupt", *fixtures),
    "server-killed": server_is_killed,
    "server-stopped": server_is_stopped,
    "server-slow": server_is_slow,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_execution_mode_gives_the_true_result_or_a_retryable_error(s3_node, link, data, fault):
    node = s3_node()
    with (
        ExecutionModes(node.client, data.args) as reader,
        ExecutionModes(node.client, data.args) as abandoning,
    ):
        with FAULTS[fault](node, link):
            reader.start(WAITS_FOR_READ, timeout=60)
            abandoning.start(ABANDONS_READ, timeout=60)
            time.sleep(OUTAGE_S)
        assert_true_or_retryable(reader.outcomes(), stdout=data.sums[3])
        assert_true_or_retryable(outcomes := abandoning.outcomes(), stdout=data.sums[9])
    assert any(isinstance(each, Exception) for each in outcomes.values()), "the fault had no effect"


def test_a_scripts_own_timeout_is_no_result_but_waiting_a_stall_out_is(s3_node, link, data):
    timed_out, reader, idle, sleeper = s3_node().client.create_many([data.args] * 4)
    sleeper.run_shell("sleep 900 &")
    with ThreadPoolExecutor() as pool:
        link.set("stalled")
        waiting = pool.submit(checksums, reader, [1])
        with pytest.raises(Unavailable, match="waited for a store that had stalled") as caught:
            timed_out.run_shell("timeout 3 md5sum /data/005")
        link.set(None)
    assert caught.value.result.exit_code == 124
    assert waiting.result() == data.sums[1:2]
    assert [fault.part for fault in timed_out.info().platform_faults] == ["store"]
    assert [each.info().platform_faults for each in (reader, idle, sleeper)] == [[]] * 3


def start_after_the_call(node, sandbox, script):
    """Start a background job, which is held back until the call that starts it has returned."""
    sandbox.run_shell(f"(until [ -e /dev/shm/go ]; do sleep 0.05; done; {script}) >/log 2>&1 &")
    Path(f"/proc/{aether_of(node, sandbox)}/root/dev/shm/go").touch()


def test_a_fault_between_calls_is_raised_once_and_kept(s3_node, link, data):
    node = s3_node(stop_sandboxes_on_exit=False)
    busy, finished, unused = node.client.create_many([data.args] * 3)
    finished.run_shell("sleep 0.1 & true")
    wait_until(lambda: finished.stats().processes == 0)
    link.set("stalled")
    began = time.time()
    start_after_the_call(node, busy, "timeout 3 md5sum /data/005; touch /done")
    wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/done")])
    link.set(None)
    checksums(node.client.run_container(data.args), [5])  # the stalled read has then ended
    [fault] = busy.info().platform_faults
    assert began < fault.first_at < fault.last_at < time.time() and "store" in fault.cause

    node.restart()
    busy = node.client.attach(busy.id)
    with pytest.raises(Unavailable, match="since the last call"):
        busy.run_shell("touch /ran")
    busy.info()  # the daemon saves that it has raised the fault only after its reply has gone
    node.restart()
    busy = node.client.attach(busy.id)
    assert busy.run_shell("test -e /ran").exit_code == 1
    [fork] = busy.fork(1)
    busy.stop()
    node.restart()
    assert node.client.inspect(busy.id).platform_faults == [fault]
    listed = {each.id: each.platform_faults for each in node.client.list(include_ended=True)}
    assert [listed[each.id] for each in (busy, finished, unused, fork)] == [[fault], [], [], []]


def test_a_quick_succession_of_calls_hides_no_stall_in_the_background(s3_node, link, data):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    link.set("stalled")
    start_after_the_call(node, sandbox, "sleep 1; timeout 3 md5sum /data/005; : >/done")

    def poll_without_a_pause():
        while sandbox.run_shell("[ -e /done ]").exit_code:
            pass

    with pytest.raises(Unavailable, match="store that had stalled"):
        poll_without_a_pause()


def test_a_fault_after_the_last_call_is_kept_when_the_job_is_stopped(s3_node, link, data):
    node = s3_node()
    sandbox = node.client.run_container(dataclasses.replace(data.args, job="late"))
    link.set("stalled")
    start_after_the_call(node, sandbox, "timeout 3 md5sum /data/005; touch /done")
    wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/done")])
    node.client.stop_job("late")
    assert [fault.part for fault in sandbox.info().platform_faults] == ["store"]


def test_a_failed_read_spares_a_sandbox_whose_processes_had_ended(s3_node, link, data):
    node = s3_node(store_patience_s=3)  # the default would take a minute to fail
    reader, finished, running = node.client.create_many([data.args] * 3)
    elsewhere = node.client.run_container(DSecContainerRunArgs("debian"))
    finished.run_shell("sleep 0.1 & true")
    wait_until(lambda: finished.stats().processes == 0)
    for each in (running, elsewhere):
        each.run_shell("sleep 900 &")
    link.set("cut")
    with pytest.raises(Unavailable):
        reader.run_shell("cat /data/005")
    assert [each.run_shell("true").exit_code for each in (finished, elsewhere)] == [0, 0]
    with pytest.raises(Unavailable, match="since the last call, a read of the layer"):
        running.verify("true", paths=["/srv"])
