"""What Docker's clients see when the daemon, the API's server or a sandbox fails."""

import contextlib
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from docker.errors import APIError, NotFound

from libdsec import Unavailable
from support.docker_api import DockerApi, docker_client
from support.nodes import aether_of, wait_until


@pytest.mark.parametrize(
    "count", [400, pytest.param(10_000, marks=[pytest.mark.thorough, pytest.mark.timeout(900)])]
)
def test_quick_execs_lose_no_byte_across_kills_of_the_daemon(new_node, scratch, count):
    node = new_node(docker_socket=(path := scratch() / "docker.sock"))
    finished = []
    with docker_client(path) as engine, ThreadPoolExecutor(4) as pool:
        container = engine.containers.run("debian", "sleep 9999", detach=True)

        def run(number):
            command = ["sh", "-c", f"echo {number}; echo e >&2; exit {number % 7}"]
            expected = (number % 7, (b"%d\n" % number, b"e\n"))
            assert container.exec_run(command, demux=True) == expected
            finished.append(number)

        calls = [pool.submit(run, number) for number in range(count)]
        for share in (0.25, 0.5):
            wait_until(lambda share=share: len(finished) > share * count, 400)
            node.restart()
        for each in calls:
            each.result()


def test_a_lost_sandbox_gives_errors_and_no_exit_code(engine, node, running):
    made = engine.api.exec_create(running.id, "sh -c 'echo up; exec sleep 99'")
    stream = engine.api.exec_start(made, stream=True)
    assert next(stream) == b"up\n"
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(running.wait), pool.submit(running.wait, condition="next-exit")]
        os.kill(aether_of(node, running), signal.SIGKILL)
        assert b"its aether died" in b"".join(stream)
        assert waits[0].exception().is_server_error() and waits[1].exception()
    calls = (running.wait, running.reload, running.logs, lambda: running.exec_run("true"))
    by_name = lambda: engine.containers.get(running.name)  # noqa: E731
    for call in (*calls, by_name, lambda: engine.api.exec_inspect(made)):
        with pytest.raises(APIError, match="its aether died") as raised:
            call()
        assert raised.value.is_server_error()
    running.remove(force=True)
    with pytest.raises(NotFound):
        by_name()


@pytest.mark.slow
def test_a_fault_in_a_living_container_spoils_all_that_follows(engine, node, running):
    aether = aether_of(node, running)
    os.kill(aether, signal.SIGSTOP)
    try:
        with pytest.raises(APIError, match="503.*has been stopped"):
            running.exec_run("true")
    finally:
        os.kill(aether, signal.SIGCONT)
    for _ in range(2):
        with pytest.raises(APIError, match="503"):
            running.exec_run("true")
    running.kill()
    for call in (running.wait, running.reload, running.logs):
        with pytest.raises(APIError, match="503"):
            call()
    [listed] = engine.api.containers(all=True)
    assert (listed["State"], listed["Status"]) == ("dead", "Dead")


@pytest.mark.slow
def test_a_fault_that_another_client_was_told_of_spoils_the_next_exec(node, client, running):
    aether = aether_of(node, running)
    os.kill(aether, signal.SIGSTOP)
    try:
        with pytest.raises(Unavailable, match="has been stopped"):
            client.attach(running.id).run_shell("true")
    finally:
        os.kill(aether, signal.SIGCONT)
    with pytest.raises(APIError, match="has been stopped"):
        running.exec_run("true")


def test_the_server_can_be_killed_and_started_again(node, client, scratch, tmp_path):
    with (
        contextlib.closing(DockerApi(scratch(), node.address)) as api,
        docker_client(api.socket) as engine,
        docker_client(node.docker_socket) as other,
    ):
        command = "python3 -m http.server 80"
        web = engine.containers.run("debian", command, detach=True, ports={80: None}, name="web")
        web.reload()
        script = "sleep 99 & until test -e /go; do sleep .02; done; echo out | tee /w/out; exit 3"
        options = {"detach": True, "volumes": [f"{tmp_path}:/w"], "auto_remove": True}
        job = engine.containers.run("debian", ["sh", "-c", script], **options)
        assert other.containers.get("web").exec_run("echo hi") == (0, b"hi\n")
        with pytest.raises(APIError, match="belong to the socket that made it"):
            other.api.exec_start(other.api.exec_create(job.id, "true"))

        api.close()
        client.attach(job.id).write_file("/go", "")
        wait_until(lambda: client.stats(job.id).processes == 0)
        api.start()
        assert job.wait()["StatusCode"] == 3 and (tmp_path / "out").read_text() == "out\n"
        wait_until(lambda: [each.id for each in client.list()] == [web.id])
        assert engine.containers.get("web").ports == web.ports
        wait_until(lambda: web.exec_run("bash -c ': </dev/tcp/localhost/80'").exit_code == 0)
        with urllib.request.urlopen(
            f"http://127.0.0.1:{web.ports['80/tcp'][0]['HostPort']}"
        ) as page:
            assert page.status == 200
    assert api.socket.stat().st_mode & 0o777 == 0o600
    assert os.listdir(f"{api.socket}.state") == []


def test_a_node_replaces_its_server_and_removes_the_socket_at_its_end(new_node, scratch):
    node = new_node(docker_socket=(path := scratch() / "docker.sock"))
    with docker_client(path) as engine:
        container = engine.containers.run("debian", "echo hello", detach=True)
        os.kill(node.docker_server(), signal.SIGKILL)

        def has_logs():
            with contextlib.suppress(OSError):
                return container.logs() == b"hello\n"

        wait_until(lambda: any("started again" in each["event"] for each in node.events()))
        wait_until(has_logs)
    assert node.stop() == 0 and not path.exists()
