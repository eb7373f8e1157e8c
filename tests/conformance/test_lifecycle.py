"""Tests how sandboxes are created, listed, attached to and stopped."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, NotFound, SandboxEnded, SandboxLost
from support.nodes import wait_until


def test_stop_ends_calls_in_flight_and_the_cause_is_kept(sandbox, client):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sandbox.run_shell, "touch /tmp/up; sleep 900")
        wait_until(lambda: sandbox.run_shell("ls /tmp").stdout)
        sandbox.stop()
    for call in (running.result, lambda: sandbox.read_file("/etc/hosts")):
        with pytest.raises(SandboxEnded) as raised:
            call()
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.reason, error.fault, error.retryable) == ("stopped", "caller", False)
        assert not isinstance(error, SandboxLost)
    sandbox.stop()
    info = client.attach(sandbox.id).info()
    assert (info.state, info.reason, info.fault) == ("ended", "stopped", "caller")


def test_an_idle_sandbox_stops_though_info_is_polled(create):
    sandbox = create(ttl_running_stop=1, command="sleep 900 &")
    wait_until(lambda: sandbox.info().state == "ended")
    with pytest.raises(SandboxEnded) as raised:
        sandbox.run_shell("true")
    assert (raised.value.reason, raised.value.fault) == ("ttl", "caller")


def test_an_awaited_command_holds_off_the_idle_limit(client, create):
    """The create lasts until the command has begun, so the limit cannot pass between the two."""
    job = f"awaited-{time.time()}"
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(create, job=job, ttl_running_stop=1.5, healthcheck="test -e /begun")
        [info] = wait_until(lambda: client.list(job=job))
        began = time.time()
        result = client.attach(info.id).run_shell("touch /begun; sleep 3.5; echo done")
    sandbox = creating.result()
    assert result.stdout == "done\n"
    last_use = began + result.duration_s
    assert wait_until(lambda: sandbox.info().ended_at) > last_use + 1


def test_list_and_attach(create, client):
    job = f"job {time.time()} '\""
    first = create(job=job, labels={"a": "1", "b": "2"})
    second = create(job=job, labels={"a": "1"})
    create()

    def ids(**filters):
        return [info.id for info in client.list(job=job, **filters)]

    assert ids() == ids(labels={"a": "1"}) == [first.id, second.id]
    assert (ids(labels={"b": "2"}), ids(labels={"b": "3"})) == ([first.id], [])
    first.write_file("/note", "kept")
    assert client.attach(first.id[:10]).read_file("/note") == b"kept"
    first.stop()
    assert (ids(), ids(include_ended=True)) == ([second.id], [first.id, second.id])
    for unknown in ("0" * 32, "", "%", "../x"):
        with pytest.raises(NotFound):
            client.attach(unknown)


@pytest.mark.parametrize(
    "args",
    [
        {"memory_limit_mb": 0},
        {"memory_limit_mb": "4g"},
        {"memory_limit_mb": True},
        {"cpu_cores_limit": -1},
        {"pids_limit": 0},
        {"shm_size_mb": 0},
        {"ttl_running_stop": -5},
        {"hostname": "two words"},
        {"labels": {"a": 1}},
        {"env": {"": "x"}},
        {"workdir": "a\0"},
        {"qos": "fastest"},
        {"on_idle": "sleep"},
    ],
)
def test_a_bad_argument_is_named(create, args):
    with pytest.raises(InvalidArgument, match=next(iter(args))):
        create(**args)


@pytest.mark.representative
@pytest.mark.capability("shared_kernel")
def test_a_pickled_handle_works(sandbox):
    assert pickle.loads(pickle.dumps(sandbox)).run_shell("exit 7").exit_code == 7
