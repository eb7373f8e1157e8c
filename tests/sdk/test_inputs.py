"""Arguments in the forms in which people give them either work, or are named in the error."""

import decimal
import gzip
import io
import json
import os
import tempfile
from pathlib import Path

import numpy
import pytest

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, InvalidArgument
from libdsec.sync import DSecClient

ECHO_SERVER = """import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200); self.end_headers()
        self.wfile.write(self.rfile.read(int(self.headers["Content-Length"])))
http.server.HTTPServer(("127.0.0.1", 80), Echo).serve_forever()"""


def compressed(directory):
    (directory / "a.gz").write_bytes(gzip.compress("é\n".encode()))
    return gzip.open(directory / "a.gz", "rt")


def on_disk(directory):
    (directory / "a").write_text("é\n")
    return (directory / "a").open()


def spooled(directory):
    file = tempfile.SpooledTemporaryFile(100)  # noqa: SIM115
    file.write("é\n".encode())
    file.seek(0)
    return file


FILES = {
    "text in memory": lambda directory: io.StringIO("é\n"),
    "buffered in memory": lambda directory: io.BufferedReader(io.BytesIO("é\n".encode())),
    "compressed": compressed,
    "on disk": on_disk,
    "spooled": spooled,
}


@pytest.mark.parametrize("kind", FILES)
def test_any_open_file_is_content(client, sandbox, tmp_path, kind):
    def written(file):
        sandbox.write_file("/a", file)
        return sandbox.read_file("/a").decode()

    def written_to_a_process(file):
        process = sandbox.spawn(["head", "-n1"])
        process.write(file)
        return process.wait().stdout

    for use in (
        lambda file: sandbox.exec(["cat"], stdin=file).stdout,
        lambda file: sandbox.verify("cat /a", paths=["/srv"], files={"/a": file}).stdout,
        lambda file: client.run_fncall(DSecFnCallArgs("debian", "cat", "bash", file)).stdout,
        written,
        written_to_a_process,
    ):
        with FILES[kind](tmp_path) as file:
            assert use(file) == "é\n"


def test_a_pipe_is_still_read_as_it_fills(sandbox):
    """The command ends although the pipe stays open."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"first\n")
        assert sandbox.exec(["head", "-n1"], stdin=stdin).stdout == "first\n"


def test_a_file_that_cannot_be_read_is_named(sandbox, tmp_path):
    with (tmp_path / "a").open("w") as file, pytest.raises(InvalidArgument, match=r"stdin.*read"):
        sandbox.exec(["cat"], stdin=file)
    with pytest.raises(InvalidArgument, match=r"stdin.*closed"):
        sandbox.exec(["cat"], stdin=file)
    with pytest.raises(InvalidArgument, match=r"data.*closed"):
        sandbox.write_file("/a", file)


def test_a_path_is_an_address(node, monkeypatch):
    socket = Path(node.address.removeprefix("unix://"))
    monkeypatch.chdir(socket.parent)
    monkeypatch.setenv("HOME", str(socket.parent))
    for address in (socket, str(socket), Path(socket.name), f"~/{socket.name}"):
        with DSecClient(address) as client:
            assert client.address == node.address


def test_a_tilde_in_a_local_path_is_the_callers_home(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("text")
    sandbox.upload("~/a", "/a")
    sandbox.download("/a", Path("~/b"))
    sandbox.download("/a", "./~")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        ("a", "b", "~"), "text"
    )


def test_numpys_values_stand_for_pythons(node):
    with DSecClient(node.address, reconnect_timeout=numpy.float32(5)) as client:
        args = DSecContainerRunArgs(
            numpy.str_("debian"),
            memory_limit_mb=numpy.float32(256),
            cpu_cores_limit=decimal.Decimal("1.5"),
            pids_limit=numpy.uint8(99),
            ksm=numpy.False_,
            command=numpy.array(["python3", "-c", ECHO_SERVER]),
            healthcheck=": </dev/tcp/127.0.0.1/80",
        )
        with client.run_container(args, timeout=numpy.float32(60)) as sandbox:
            info = sandbox.info()
            assert (info.memory_limit_mb, info.cpu_cores_limit, info.pids_limit) == (256, 1.5, 99)
            options = {"timeout": numpy.float16(60), "merge_stderr": numpy.True_}
            assert sandbox.run_shell("echo a >&2", **options).stdout == "a\n"
            sandbox.remove("/missing", missing_ok=numpy.True_)
            process = sandbox.spawn(numpy.array(["stty", "size"]), pty=numpy.True_)
            assert process.stdout.read(numpy.int64(2), timeout=numpy.float32(60)) == b"24"
            body = {"reward": numpy.float32(0.5), "ids": numpy.arange(2)}
            echoed = sandbox.http("POST", numpy.int32(80), json=body).text
            assert json.loads(echoed) == {"reward": 0.5, "ids": [0, 1]}
        call = DSecFnCallArgs("debian", "cat", "bash", timeout=numpy.float32(60))
        results = client.run_fncall_batch(call, numpy.array(["a", "b"]))
        assert [each.stdout for each in results] == ["a", "b"]


ARGS, CALL = DSecContainerRunArgs("debian"), DSecFnCallArgs("debian", "pass")
MISTAKES = {
    "address must be": lambda client, sandbox: DSecClient(7440),
    "token must be": lambda client, sandbox: DSecClient(token=Path("token")),
    "ca_file must be": lambda client, sandbox: DSecClient(ca_file=1),
    "list_of_args must be a list": lambda client, sandbox: client.create_many(ARGS),
    "inputs must be a list": lambda client, sandbox: client.run_fncall_batch(CALL, 3),
    "source must be a path": lambda client, sandbox: client.import_image(None, "a"),
    "context must be a path": lambda client, sandbox: client.build_image(None),
    "build_args must map": lambda client, sandbox: client.build_image(".", build_args=["A=1"]),
    "argv must be a list": lambda client, sandbox: sandbox.exec(Path("/bin/true")),
    "paths must be a list": lambda client, sandbox: sandbox.verify("true", paths=None),
    "files must map": lambda client, sandbox: sandbox.verify("true", paths=["/a"], files=["a"]),
    "paths starts with ~": lambda client, sandbox: sandbox.verify("true", paths=["~/a"]),
    "fetch_files starts with ~": lambda client, sandbox: sandbox.verify(
        "true", paths=["/a"], fetch_files=["~/a"]
    ),
    "headers must be": lambda client, sandbox: sandbox.http("GET", 80, headers=["A: b"]),
    "cannot send json": lambda client, sandbox: sandbox.http("GET", 80, json=object()),
    "cannot send timeout": lambda client, sandbox: sandbox.run_shell("true", timeout=1j),
    "cannot send layers": lambda client, sandbox: client.run_container(
        DSecContainerRunArgs("debian", layers={"a", "b"})
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(client, sandbox, message):
    with pytest.raises(InvalidArgument, match=message):
        MISTAKES[message](client, sandbox)
