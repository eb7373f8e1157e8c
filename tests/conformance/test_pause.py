"""Tests pausing and resuming, of one sandbox and of a whole job."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import SandboxEnded
from support.nodes import SLOWNESS, wait_until

SPIN = "while :; do :; done"


def is_frozen(sandbox):
    before = sandbox.stats(disk=False).cpu_time_s
    time.sleep(0.2)
    return sandbox.stats(disk=False).cpu_time_s == before


@pytest.mark.representative
def test_a_pause_stops_every_process_and_a_resume_continues_them(client, sandbox, session):
    sandbox.run_shell(f"setsid sh -c '{SPIN}' &")
    session.run_shell(f"kept=yes; {SPIN} &")
    sandbox.spawn(["sh", "-c", SPIN])
    assert sandbox.pause().sandboxes == 1
    wait_until(lambda: is_frozen(sandbox))
    listed = {each.id: each.state for each in client.list()}
    assert listed[sandbox.id] == client.attach(sandbox.id).info().state == "paused"
    sandbox.pause()
    for _ in range(2):
        sandbox.resume()
    assert sandbox.info().state == "running"
    wait_until(lambda: not is_frozen(sandbox))
    assert session.run_shell("echo $kept").stdout == "yes\n"


def test_any_call_that_needs_a_paused_sandbox_resumes_it(sandbox, session):
    process = sandbox.spawn(["cat"])
    for call in (
        lambda: sandbox.exec(["true"]),
        lambda: session.run_shell("true"),
        lambda: sandbox.write_file("/note", "x"),
        lambda: process.write("x"),
        process.stdout.read,
        sandbox.session,
    ):
        sandbox.pause()
        call()
        assert sandbox.info().state == "running"


def test_time_spent_paused_is_not_the_commands(sandbox, session):
    """A command's own clock stops during a pause, in a session too. The wall clock goes on."""
    script = "touch /srv/$$; until [ -e /go ]; do sleep .02; done; date +%s.%N"
    timeout = 3 + 2 * SLOWNESS
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(x.run_shell, script, timeout=timeout) for x in (sandbox, session)]
        wait_until(lambda: len(sandbox.list_dir("/srv")) == 2)
        sandbox.pause()
        time.sleep(timeout + 0.2)
        resumed = time.time()
        sandbox.write_file("/go", "")
    for result in (each.result() for each in running):
        assert result.outcome == "exited" and result.duration_s < timeout
        assert resumed <= float(result.stdout) <= time.time()


def test_a_timeout_still_comes_after_a_pause(sandbox):
    process = sandbox.spawn(["sleep", "900"], timeout=0.5)
    sandbox.pause()
    assert process.wait().outcome == "timed_out"


def test_pauses_amid_calls_change_no_result(sandbox, session, slowness):
    def count(runner):
        return [runner.run_shell(f"echo {n} | cat; exit_code=$?", timeout=60) for n in range(30)]

    with ThreadPoolExecutor() as pool:
        counts = [pool.submit(count, each) for each in (sandbox, session)]
        while not all(each.done() for each in counts):
            sandbox.pause()
            sandbox.resume()
            time.sleep(0.01 * slowness**2 / SLOWNESS)
    for each in counts:
        assert [(r.exit_code, r.stdout) for r in each.result()] == [
            (0, f"{n}\n") for n in range(30)
        ]


def test_an_idle_sandbox_can_pause_and_then_has_its_other_limit(create):
    sandbox = create(ttl_running_stop=0.3, on_idle="pause", ttl_paused_stop=5)
    for _ in range(2):
        wait_until(lambda: sandbox.info().state != "running")
        assert sandbox.run_shell("echo on").stdout == "on\n"
    wait_until(lambda: sandbox.info().state == "ended")
    for call in (sandbox.resume, sandbox.pause):
        with pytest.raises(SandboxEnded) as caught:
            call()
        assert (caught.value.reason, caught.value.fault) == ("paused_ttl", "caller")


def create_paused(create):
    """Return a paused sandbox whose running limit is short, but did not pass before the pause."""
    for limit in (SLOWNESS, 5 * SLOWNESS):
        with contextlib.suppress(SandboxEnded):
            sandbox = create(ttl_running_stop=limit)
            sandbox.pause()
            return sandbox
    raise AssertionError("each sandbox ended before it was paused")


def test_a_pause_holds_off_the_running_limit(create):
    sandbox = create_paused(create)
    time.sleep(1.2 * sandbox.info().ttl_running_stop)
    sandbox.resume()
    assert wait_until(lambda: sandbox.info().reason) == "ttl"


def test_a_create_that_is_under_way_is_not_paused(client, create, backend):
    job = f"starting-{backend}"
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(create, job=job, healthcheck="test -e /ready")
        [info] = wait_until(lambda: client.list(job=job))
        assert client.pause_job(job).sandboxes == 0
        client.attach(info.id).write_file("/ready", "")
    assert creating.result().info().state == "running"


def test_whole_jobs(client, create, backend):
    job = f"pause-{backend}"
    members, other = [create(job=job, command="sleep 900") for _ in range(6)], create(job="other")
    assert client.pause_job(job).sandboxes == 6 <= client.node_load().paused
    assert members[0].exec(["true"]).exit_code == 0
    assert (client.resume_job(job), client.resume_job(job)) == (5, 0)
    client.pause_job(job)
    assert client.stop_job(job) == 6 and client.list(job=job) == []
    assert {each.info().reason for each in members} == {"stopped"}
    assert (client.stop_job(job), client.pause_job("none").sandboxes) == (0, 0)
    assert other.info().state == "running"
