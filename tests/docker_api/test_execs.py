"""Execs, and the streams on which they run, through docker-py."""

import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from docker.utils.socket import consume_socket_output, frames_iter_no_tty

from support.nodes import wait_until


def test_output_exit_codes_and_options(running):
    script = "echo $A $(id -un) $PWD; echo err >&2; exit 3"
    options = {"environment": ["A=1"], "user": "nobody", "workdir": "/etc", "demux": True}
    assert running.exec_run(["sh", "-c", script], **options) == (3, (b"1 nobody /etc\n", b"err\n"))
    assert running.exec_run("cat") == (0, b"")
    assert running.exec_run("absent").exit_code == 127
    assert (
        running.exec_run("sh -c 'tty; echo $TERM'", tty=True).output == b"/dev/pts/0\r\nxterm\r\n"
    )
    assert running.exec_run("sh -c 'echo a; echo b >&2'", stdout=False).output == b"b\n"


@pytest.mark.alone  # The order is kept only if aether gets a CPU between two writes.
def test_both_streams_come_in_the_order_of_their_writing(running):
    """SWE-bench takes a test's output from between two lines that go to standard error."""
    script = "for n in $(seq 20); do echo start >&2; sleep .01; seq 3000; echo end >&2; done"
    expected = "start\n" + "".join(f"{n}\n" for n in range(1, 3001)) + "end\n"
    output = running.exec_run(["sh", "-c", script]).output.decode()
    # Two pipes have no order where both have unread bytes. Those are rare moments.
    assert len(output) == 20 * len(expected) and output.count(expected) >= 10


def test_large_input_and_output_arrive_whole(engine, running):
    data = os.urandom(12 << 20)
    made = engine.api.exec_create(running.id, "cat", stdin=True)
    stream = engine.api.exec_start(made, socket=True)

    def send():
        stream._sock.sendall(data)
        stream._sock.shutdown(socket.SHUT_WR)

    with ThreadPoolExecutor() as pool:
        sending = pool.submit(send)
        output = consume_socket_output(each for _, each in frames_iter_no_tty(stream))
        sending.result()
    assert hashlib.sha256(output).digest() == hashlib.sha256(data).digest()
    assert engine.api.exec_inspect(made)["ExitCode"] == 0


def test_a_head_is_read_alone_even_if_output_waits_behind_it(engine, node, running):
    made = engine.api.exec_create(running.id, "echo hello")["Id"]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(node.docker_socket))
        request = f"POST /exec/{made}/start HTTP/1.1\r\nHost: x\r\nUpgrade: tcp\r\n\r\n"
        connection.sendall(request.encode())
        wait_until(lambda: engine.api.exec_inspect(made)["ExitCode"] == 0)
        assert connection.recv(65536).endswith(b"-stream\r\n\r\n")
        assert connection.recv(65536) == b"\1\0\0\0\0\0\0\6hello\n"


def test_an_exec_outlives_its_client_and_is_killed_by_its_pid(engine, running):
    made = engine.api.exec_create(running.id, "yes")
    engine.api.exec_start(made, socket=True)._sock.shutdown(socket.SHUT_RDWR)
    described = engine.api.exec_inspect(made)
    assert (described["Running"], described["ExitCode"]) == (True, None)
    running.exec_run(f"kill -TERM {described['Pid']}", detach=True)
    assert wait_until(lambda: engine.api.exec_inspect(made)["ExitCode"]) == 143


@pytest.mark.parametrize("end", ["stop", "remove"])
def test_an_exec_ends_with_its_container(engine, running, end):
    made = engine.api.exec_create(running.id, "sh -c 'echo up; exec sleep 99'")
    stream = engine.api.exec_start(made, stream=True)
    assert next(stream) == b"up\n"
    running.stop() if end == "stop" else running.remove(force=True)
    assert list(stream) == []
    assert engine.api.exec_inspect(made)["ExitCode"] == 137


def test_the_keys_that_detach_leave_the_exec_running(engine, running):
    made = engine.api.exec_create(running.id, "sh -c 'cat >/typed'", stdin=True, tty=True)
    connection = engine.api.exec_start(made, tty=True, socket=True)._sock
    connection.sendall(b"a\x10b\n\x10")
    wait_until(lambda: running.exec_run("cat /typed").output == b"a\x10b\n")
    connection.sendall(b"\x11")
    while connection.recv(4096):
        pass
    assert engine.api.exec_inspect(made)["Running"]
