"""A real S3 server behind a link that is cut, slowed or made to lie; and deaths on the node."""

import contextlib
import dataclasses
import os
import random
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs, SandboxLost, Unavailable
from support.nodes import cgroups_of, pids_in, text_or_nothing, wait_until
from support.stores import MIB, checksums, noise_layer

pytestmark = pytest.mark.slow

IGNORES_FAILURE = "cat /data/005 >/dev/null; echo went on"
PATIENCE_S = 3
"""A read that must fail waits this long. The daemon's start and all sound calls have no longer."""


@pytest.fixture
def data(s3_publisher, tmp_path):
    return noise_layer(s3_publisher, tmp_path)


def readers_of(node, sandbox, path):
    """Count the sandbox's processes that run `cat PATH`, without making a call on the sandbox."""
    pids = pids_in(cgroups_of(node, sandbox))
    return sum(text_or_nothing(f"/proc/{pid}/cmdline") == f"cat\0{path}\0" for pid in pids)


@pytest.mark.parametrize("fault", ["cut", "stalled", "corrupt"])
def test_reads_wait_for_a_store_that_recovers(s3_node, link, data, fault):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    link.set(fault)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(checksums, sandbox)
        wait_until(lambda: node.metric("dsec_layer_misses_total") and link.spoiled)
        if counter := {"cut": "fetch_errors", "corrupt": "corrupt_chunks"}.get(fault):
            wait_until(lambda: node.metric(f"dsec_layer_{counter}_total") > 3)
        assert not reading.done()
        link.set(None)
        assert reading.result() == data.sums
    assert node.metric("dsec_layer_failed_reads_total") == 0


@pytest.mark.parametrize("fault", ["cut", "stalled", "corrupt"])
def test_past_the_deadline_every_command_on_the_layer_is_unavailable(s3_node, link, data, fault):
    node = s3_node(store_patience_s=PATIENCE_S)
    reader, bystander = node.client.create_many([data.args] * 2)
    elsewhere = node.client.run_container(DSecContainerRunArgs("debian"))
    finished = bystander.spawn(["true"])
    waiting, unharmed = (each.spawn(["cat"]) for each in (bystander, elsewhere))
    wait_until(lambda: len(bystander.processes()) == 1)
    link.set(fault)
    with pytest.raises(Unavailable, match="a read of the layer") as caught:
        reader.run_shell(IGNORES_FAILURE)
    assert caught.value.retryable
    assert (caught.value.result.exit_code, caught.value.result.stdout) == (0, "went on\n")
    for process in (waiting, unharmed):
        process.close_stdin()
    with pytest.raises(Unavailable):
        waiting.wait()
    assert unharmed.wait().exit_code == finished.wait().exit_code == 0
    link.set(None)
    assert checksums(reader) == data.sums
    assert "a layer cannot be read" in node.log.read_text()


def test_each_kind_of_call_reports_a_failed_read(s3_node, link, data, tmp_path):
    args = dataclasses.replace(data.args, shell_init="[ -e /armed ] && cat /data/011 >/dev/null")
    sandbox = s3_node(store_patience_s=PATIENCE_S).client.run_container(args)
    shell = sandbox.session()
    sandbox.write_file("/armed", "")
    server = "import socket; c = socket.create_server(('', 80)).accept()[0]; c.recv(1)"
    sandbox.spawn(["python3", "-c", f"{server}; open('/data/007', 'rb').read()"])
    wait_until(lambda: ":0050 " in sandbox.read_file("/proc/net/tcp").decode())
    connection = sandbox.connect(80)
    link.set("cut")
    for call in (
        lambda: shell.run_shell(IGNORES_FAILURE),
        sandbox.session,
        lambda: sandbox.read_file("/data/001"),
        lambda: sandbox.download("/data", tmp_path / "copy"),
        lambda: sandbox.exec(["sh", "-c", "echo more >>/data/009; true"]),
        lambda: connection.write("x") or connection.read(),
    ):
        with pytest.raises(Unavailable, match="a read of the layer"):
            call()
    assert shell.run_shell("ls /data | wc -l").stdout == "12\n"
    link.set(None)
    connection.close()
    assert checksums(shell) == data.sums


def test_a_timeout_is_the_platforms_only_if_the_store_took_the_time(s3_node, link, data):
    sandbox = s3_node().client.run_container(data.args)
    result = sandbox.run_shell("while :; do cat /data/00[0-1] >/dev/null; done", timeout=1)
    assert result.outcome == "timed_out"
    link.set("stalled")
    with pytest.raises(Unavailable, match="its layers waited for a store"):
        sandbox.run_shell("cat /data/010", timeout=1)


@pytest.mark.parametrize("has_a_job", [False, True])
def test_standing_still_excuses_a_stall_only_if_no_job_has_waited(s3_node, link, data, has_a_job):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    sandbox.run_shell("cat /dev/null; sleep 0")  # These programs are cached from here on.
    link.set("stalled")
    if has_a_job:
        sandbox.run_shell("(sleep 0.5; cat /data/010) >/dev/null 2>&1 &")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(sandbox.run_shell, "cat /data/010 >/dev/null; sleep 1")
        wait_until(lambda: readers_of(node, sandbox, "/data/010") > has_a_job or reading.done())
        time.sleep(3.5)
        link.set(None)
        assert isinstance(reading.exception(), Unavailable) == has_a_job


def test_a_job_that_gives_up_on_a_stalled_commands_lock_is_a_fault(s3_node, link, data):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    sandbox.run_shell("flock -w 1 /lock true; cat /dev/null; sleep 0")  # These are now cached.
    link.set("stalled")
    job = "while flock -n /lock true; do sleep 0.05; done; flock -w 2 /lock true || : >/gave-up"
    sandbox.run_shell(f"({job}) >/dev/null 2>&1 &")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(sandbox.run_shell, "flock /lock cat /data/010 >/dev/null; sleep 1")
        wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/gave-up")])
        time.sleep(2.5)
        link.set(None)
        assert isinstance(reading.exception(), Unavailable)
    assert sandbox.run_shell("test -e /gave-up").exit_code == 0


@pytest.mark.parametrize(
    ("in_a_session", "scripts"),
    [
        (False, ["{job}", "{read}"]),
        (False, ["{job} {read}"]),
        (True, ["{job}", "{read}"]),
        (True, ["{job} {read}"]),
        (True, ["{job} {read}; exit"]),
    ],
)
def test_a_job_that_still_waits_when_a_command_has_its_data_is_a_fault(
    s3_node, link, data, monkeypatch, in_a_session, scripts
):
    sandbox = s3_node().client.run_container(data.args)
    shell = sandbox.session() if in_a_session else sandbox
    shell.run_shell("cat /dev/null; sleep 0")  # These programs are cached from here on.
    gates = {"job": threading.Event(), "command": threading.Event()}
    have_asked = set()

    def pass_on(piece, *, is_answer):
        """Hold each read at its reader's gate. The job's file is in the layer's second half."""
        if not is_answer and (found := re.search(rb"(?is)/packs/.*\nrange: bytes=(\d+)", piece)):
            have_asked.add(reader := "job" if int(found[1]) > data.size / 2 else "command")
            gates[reader].wait(60)
        return piece

    monkeypatch.setattr(link, "pass_on", pass_on)
    job, read = "cat /data/010 >/dev/null 2>&1 &", "sleep 0.2; cat /data/001 >/dev/null"

    def work():
        for script in scripts:
            shell.run_shell(script.format(job=job, read=read))

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        wait_until(lambda: have_asked == gates.keys() or working.done())
        time.sleep(3)
        gates["command"].set()
        error = working.exception()
        gates["job"].set()
    assert isinstance(error, Unavailable) and "store that had stalled" in str(error)


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_failure_is_no_result_if_a_stalled_layer_server_took_the_time(s3_node, data, exit_code):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    sandbox.run_shell("cat /dev/null")  # These programs are cached from here on.
    os.kill(server := node.layer_server(), signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(sandbox.run_shell, f"cat /data/010 >/dev/null; exit {exit_code}")
        try:
            wait_until(lambda: readers_of(node, sandbox, "/data/010"))
            time.sleep(4)
        finally:
            os.kill(server, signal.SIGCONT)
    if exit_code == 0:
        assert reading.result().exit_code == 0
    else:
        with pytest.raises(Unavailable, match="the layer server stopped answering"):
            reading.result()


def test_a_create_while_the_store_is_away(s3_node, link, data):
    node = s3_node(store_patience_s=PATIENCE_S)
    link.set("cut")
    with pytest.raises(Unavailable, match="the store"):
        node.client.run_container(data.args)
    link.set(None)
    assert checksums(node.client.run_container(data.args)) == data.sums


@pytest.mark.timeout(300)
def test_no_wrong_byte_under_all_faults_at_once(request, s3_node, s3_publisher, link, tmp_path):
    """The cache is a third of the working set, and the page cache is dropped for each read."""
    sizes = random.Random(0).choices([1, 5000, 70_000, 300_000, 2 * MIB + 1], k=100)
    data = noise_layer(s3_publisher, tmp_path, sizes)
    node = s3_node(cache_dir=None, cache_mb=data.size // 3 // MIB, store_patience_s=1)
    sandboxes = node.client.create_many([data.args] * 3)
    script = """import hashlib, os, sys
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        print(hashlib.sha256(file.read()).hexdigest(), "", path, flush=True)"""
    end = time.monotonic() + (120 if request.config.getoption("thorough") else 12)

    def check(sandbox):
        """Return how many sums were right. Any that a failed command gave must be right too."""
        right = 0
        while time.monotonic() < end:
            wanted = random.sample(data.sums, 20)
            try:
                result = sandbox.exec(["python3", "-c", script, *(s[66:-1] for s in wanted)])
                assert (result.exit_code, result.stdout) == (0, "".join(wanted)), result
            except Unavailable as error:
                result = error.result
                assert "".join(wanted).startswith(result.stdout)
            right += result.stdout.count("\n")
        return right

    link.corrupt_one_in = 4
    most_cached = 0
    with ThreadPoolExecutor() as pool:
        checks = [pool.submit(check, each) for each in sandboxes]
        while time.monotonic() < end:
            for fault, seconds in (("corrupt", 2), ("cut", 1.5), (None, 2), ("stalled", 0.7)):
                link.set(fault)
                link.bytes_per_s = 1e9 if fault else 20e6
                time.sleep(seconds)
                most_cached = max(most_cached, node.metric("dsec_layer_cache_bytes"))
        link.set(None)
        assert all(each.result() for each in checks)
    for counter in ("corrupt_chunks", "fetch_errors"):
        assert node.metric(f"dsec_layer_{counter}_total")
    assert checksums(sandboxes[0]) == data.sums
    on_disk = sum(path.stat().st_blocks * 512 for path in node.state.glob("cache/*"))
    assert 0 < max(most_cached, on_disk) < data.size // 3 + MIB
    assert node.metric("dsec_layer_fetched_bytes_total") > data.size


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_mounts_work_with_no_daemon_and_under_the_next(s3_node, link, data, number):
    node = s3_node(stop_sandboxes_on_exit=False)
    sandbox = node.client.run_container(data.args)
    server = node.layer_server()
    link.set("stalled")
    process = sandbox.spawn(["sh", "-c", "sha256sum /data/00[0-5]; touch /done"])
    node.stop(number)
    link.set(None)
    wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/done")])
    node.start()
    sandbox = node.client.attach(sandbox.id)
    assert sandbox.attach_process(process.id).wait().stdout == "".join(data.sums[:6])
    assert checksums(sandbox) == checksums(node.client.run_container(data.args)) == data.sums
    assert node.layer_server() == server


def test_a_failure_while_no_daemon_ran_is_reported_by_the_next(s3_node, link, data):
    node = s3_node(store_patience_s=PATIENCE_S)
    sandbox = node.client.run_container(data.args)
    link.set("cut")
    process = sandbox.spawn(["sh", "-c", f"{IGNORES_FAILURE}; touch /done"])
    node.stop(signal.SIGKILL)
    wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/done")])
    node.start()
    with pytest.raises(Unavailable, match="a read of the layer"):
        node.client.attach(sandbox.id).attach_process(process.id).wait()
    link.set(None)


@pytest.mark.parametrize("has_daemon", [True, False])
def test_the_death_of_the_layer_server_loses_only_its_sandboxes(s3_node, link, data, has_daemon):
    node = s3_node()
    lost = node.client.run_container(data.args)
    whole = node.client.run_container(DSecContainerRunArgs("debian"))
    link.set("stalled")
    process = lost.spawn(["sh", "-c", IGNORES_FAILURE])
    wait_until(lambda: node.metric("dsec_layer_misses_total"))
    with contextlib.ExitStack() as stack:
        if not has_daemon:
            node.stop(signal.SIGKILL)
            stack.callback(node.start)
        os.kill(node.layer_server(), signal.SIGKILL)
        link.set(None)
    with pytest.raises(SandboxLost) as caught:
        node.client.attach(lost.id).attach_process(process.id).wait()
    assert caught.value.reason == "layers_lost"
    assert node.client.attach(whole.id).run_shell("echo on").stdout == "on\n"
    assert checksums(node.client.run_container(data.args)) == data.sums


def test_a_sandbox_that_waits_for_the_store_can_be_stopped(s3_node, link, data):
    node = s3_node()
    sandbox = node.client.run_container(data.args)
    link.set("stalled")
    sandbox.spawn(["cat", "/data/005"])
    wait_until(lambda: node.metric("dsec_layer_misses_total"))
    sandbox.stop()
    assert node.metric("dsec_layer_failed_reads_total") == 0
