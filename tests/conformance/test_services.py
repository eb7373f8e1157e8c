"""Tests ports, the main process, health checks, `shell_init` and stats."""

import errno
import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import InvalidArgument, SandboxEnded, SessionEnded, Unavailable
from support import images
from support.nodes import wait_until

WEB = r"""
import http.server, json, time
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/slow": time.sleep(900)
        if self.path == "/junk": return self.wfile.write(b"junk\r\n\r\n")
        if self.path == "/heads":
            return self.wfile.write(b"HTTP/1.1 200\n" + b"a:\n" * 70000 + b"\n")
        if self.path == "/nothing": return
        self.send_response(418)
        for name in ("Host", "Content-Type", "X-Mine"): self.send_header("Seen", self.headers[name])
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        body = body or json.dumps(self.path).encode()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))
        time.sleep(900)
    do_GET = do_POST
time.sleep(0.3)
http.server.ThreadingHTTPServer(("127.0.0.1", 80), Handler).serve_forever()
"""
ECHO = """
import socket, socketserver, struct
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            if data == b"reset":
                at_once = struct.pack("ii", 1, 0)
                self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
                return self.request.close()
            self.request.sendall(data)
        print("closed", flush=True)
        self.request.sendall(b"bye")
socketserver.ThreadingTCPServer.address_family = socket.AF_INET6
server = socketserver.ThreadingTCPServer(("::1", 7), Echo)
print("up", flush=True)
server.serve_forever()
"""


@pytest.fixture
def web(create):
    return create(command=["python3", "-c", WEB], healthcheck=": </dev/tcp/127.0.0.1/80")


@pytest.fixture
def echo(sandbox):
    server = sandbox.spawn(["python3", "-c", ECHO])
    assert server.stdout.readline() == b"up\n"
    return server


def test_http(web):
    response = web.http("GET", 80, "/é a?b=%20", headers={"X-Mine": "1"})
    assert (response.status, response.json()) == (418, "/%C3%A9%20a?b=%20")
    assert response.headers["seen"] == "localhost:80, None, 1"
    posted = web.http("post", 80, json={"a": None})
    assert (posted.json(), posted.raw_headers[3]) == ({"a": None}, ("Seen", "application/json"))
    large = os.urandom(5 << 20)
    assert web.http("POST", 80, body=large).body == large


def test_http_failures_are_the_services_own(web):
    for arguments, options, number in [
        ((81,), {}, errno.ECONNREFUSED),
        ((80, "/slow"), {"timeout": 0.2}, errno.ETIMEDOUT),
        ((80, "/junk"), {}, errno.EPROTO),
        ((80, "/heads"), {}, errno.EPROTO),
        ((80, "/nothing"), {}, errno.ECONNRESET),
        ((80, "/large"), {"max_bytes": 3}, errno.EFBIG),
    ]:
        with pytest.raises(OSError) as raised:
            web.http("GET", *arguments, **options)
        assert raised.value.errno == number
    with pytest.raises(InvalidArgument, match="not a valid HTTP request"):
        web.http("GET", 80, headers={"A": "b\r\nInjected: c"})
    with pytest.raises(InvalidArgument, match="port"):
        web.http("GET", 65536)


def test_a_connection_carries_bytes_both_ways(sandbox, echo):
    data = os.urandom(20 << 20)
    with sandbox.connect(7) as connection, ThreadPoolExecutor() as pool:
        with pytest.raises(TimeoutError):
            connection.read(timeout=0.05)
        pool.submit(lambda: (connection.write(data), connection.write_eof()))
        assert b"".join(connection) == data + b"bye"
    with sandbox.connect(7) as connection:
        connection.write("reset")
        with pytest.raises(ConnectionResetError):
            connection.read()
        with pytest.raises(BrokenPipeError):
            connection.write("more")


def test_a_port_is_the_sandboxs_own(create, echo):
    with pytest.raises(ConnectionRefusedError, match="localhost:7"):
        create().connect(7)


def test_a_connection_ends_when_it_is_closed_or_its_client_is(connect, sandbox, echo):
    sandbox.connect(7).close()
    assert echo.stdout.readline(timeout=30) == b"closed\n"
    with connect() as other:
        connection = other.attach(sandbox.id).connect(7)
    assert echo.stdout.readline(timeout=30) == b"closed\n"
    connection.close()


def test_the_main_process_can_be_attached_and_may_end(web):
    web.http("GET", 80, "/logged")
    main = web.attach_process("main")
    assert b"GET /logged" in main.stderr.readline()
    main.kill()
    assert web.run_shell("echo alive").stdout == "alive\n"


@pytest.mark.capability("image")
def test_the_images_entry_point_runs_only_if_asked(importer, create, tmp_path):
    config = {
        "Entrypoint": ["sh", "-c", 'echo "$0" "$@"; sleep .2; >/up', "entry"],
        "Cmd": ["default"],
        "Healthcheck": {"Test": ["CMD-SHELL", "test -e /up"]},
    }
    source = images.oci_layout(tmp_path, [images.tar(images.file("marker"))], config)
    importer.import_image(source, "service")
    service = functools.partial(create, "service", layers=["debian"])

    def said(**args):
        return service(**args).attach_process("main").wait().stdout

    assert service().processes(include_ended=True) == []
    assert service(entrypoint=True, healthcheck=True).stat("/up").size == 0
    assert said(entrypoint=True) == "entry default\n"
    assert said(entrypoint=True, command=["given"]) == "entry given\n"
    assert said(entrypoint=["echo", "mine"], command="text") == "mine /bin/sh -c text\n"
    assert said(command="echo $((1 + 1))") == "2\n"
    with pytest.raises(InvalidArgument, match="has no health check"):
        create(healthcheck=True)
    importer.remove_image("service")


def start_briefly(start, args, slowness):
    """Make a create that gives up soon, but not before a try of its health check has ended.

    Its timeout goes by the wall clock, so on a busy host a short one can pass at an earlier step.
    """
    earlier_steps = ("the timeout passed while", "its first try had not ended")
    try:
        return start(args, timeout=2 * slowness)
    except (SandboxEnded, Unavailable) as error:
        if not any(step in str(error) for step in earlier_steps):
            raise
    return start(args, timeout=15 * slowness)


def test_a_create_that_never_gets_healthy_says_why_and_leaves_nothing(
    client, start, backend_args, slowness
):
    args = backend_args(command="echo broken >&2; exit 3", healthcheck="sleep 900", job="unhealthy")
    with pytest.raises(SandboxEnded, match="main process ended .* exit code 3: broken"):
        start(args)
    args = backend_args(command=["nosuch"], job="unhealthy")
    with pytest.raises(SandboxEnded, match="did not start: exit code 127: .* nosuch"):
        start(args)
    args = backend_args(
        command="echo hi; sleep 900", healthcheck="echo not yet; false", job="unhealthy"
    )
    with pytest.raises(
        SandboxEnded, match="in time; .* exit code 1: not yet; .* said: hi"
    ) as raised:
        start_briefly(start, args, slowness)
    assert (raised.value.reason, raised.value.retryable) == ("unhealthy", False)
    assert client.list(job="unhealthy") == []


def test_shell_init_runs_before_each_shell(create, slowness):
    sandbox = create(shell_init="cd /tmp; export A='1 2'; f() { echo f; } # no newline")
    assert sandbox.run_shell("echo $A $PWD; f").stdout == "1 2 /tmp\nf\n"
    session = sandbox.session()
    session.run_shell("A=3")
    assert session.run_shell("echo $A $PWD; f").stdout == "3 /tmp\nf\n"
    assert sandbox.exec(["printenv", "A"]).exit_code == 1
    assert create(shell_init="cat <<E").run_shell("echo a").stdout == "a\n"
    with pytest.raises(SessionEnded, match="did not start in .* s: slow"):
        create(shell_init="echo slow; sleep 900").session(timeout=0.5 * slowness)
    failing = create(shell_init="echo no conda >&2; exit 9")
    assert failing.run_shell("echo a").exit_code == 9
    with pytest.raises(SessionEnded, match="exited with 9 .* no conda"):
        failing.session()


def test_stats(sandbox, backend):
    before = sandbox.stats()
    assert (before.processes, before.threads) == (0, 0)
    hold = (
        "import threading, time; x = b'x' * (50 << 20); threading.Timer(900, id).start(); print()"
    )
    holder = sandbox.spawn(["python3", "-uc", hold])
    holder.stdout.read()
    sandbox.session().run_shell("head -c 5M /dev/zero >/tmp/a; ln /tmp/a /b; sleep 900 &")
    used = sandbox.run_shell("python3 -c 'sum(range(10**7))'").cpu_time_s
    during = sandbox.stats()
    assert (during.processes, during.threads) == (3, 4)
    assert during.memory_bytes > 50 << 20 and during.cpu_time_s > before.cpu_time_s
    if backend == "container":  # An emulated guest counts the time that the host kept it waiting.
        assert during.cpu_time_s >= before.cpu_time_s + used
    if backend != "vm":  # whose figure is the host's, with all that its system has written
        assert before.disk_bytes < 1 << 20 and 5 << 20 <= during.disk_bytes < 6 << 20
    holder.kill()
    freed = 40 << 20 if backend == "container" else 10 << 20  # a guest keeps some pages at hand
    wait_until(lambda: sandbox.stats(disk=False).memory_bytes < during.memory_bytes - freed)
    assert sandbox.stats().memory_peak_bytes > 50 << 20
    sandbox.stop()
    with pytest.raises(SandboxEnded):
        sandbox.stats()
