"""Clients that speak the protocol by hand: over its limits, wrongly, twice, or not at all."""

import contextlib
import itertools
import os
import signal
import socket
import struct
import sys

import pytest

from dsec.dsecd.core.undos import Undo, Undos
from libdsec import DSecContainerRunArgs, NoCapacity, wire
from libdsec.sync import DSecClient
from support.nodes import wait_until

HELLO = wire.encode(wire.HELLO, 0, {"versions": [1]})


class Raw(contextlib.AbstractContextManager):
    """A connection to a node, on which the test writes the frames itself."""

    def __init__(self, node, first=HELLO):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        self.socket.connect(str(node.socket))
        self.socket.sendall(first)
        self._reader = wire.FrameReader()
        self._frames = []

    def __exit__(self, *exception):
        self.socket.close()

    def ask(self, number, operation, request_id=None, **arguments):
        body = [operation, request_id or os.urandom(16), arguments]
        self.socket.sendall(wire.encode(wire.REQUEST, number, body))

    def answer(self):
        """Return the call number and the body of the next REPLY or ERROR."""
        while True:
            while self._frames:
                kind, number, body = self._frames.pop(0)
                if kind in (wire.REPLY, wire.ERROR):
                    return number, body
            data = self.socket.recv(1 << 20)
            assert data, "the node closed the connection"
            self._frames = self._reader.feed(data)


def framed(payload):
    return struct.pack(">I", len(payload)) + payload


def patched(module, **constants):
    """Return the command for a daemon with other constants in a module of `dsecd.server`."""
    script = f"from dsec.dsecd.server import {module}; vars({module}).update({constants})\n"
    return [sys.executable, "-Pc", script + "import dsec.dsecd.__main__"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack(">I", (4 << 20) + 1), "passes the limit, 4194304"),
        (framed(b"\x93\x01\x01" + b"\x91" * 1100 + b"\x00"), "nested over 1024"),
        (framed(b"\x93\x01\x01\xdd\x00\x01\x00\x01" + bytes(65537)), "over a limit"),
        (framed(b"\xc1"), "malformed"),
        (wire.encode(wire.REQUEST, 1, ["info", bytes(16), {}, [0, -1, 0]]), "offsets"),
    ],
    ids=["size", "nesting", "items", "garbage", "offsets"],
)
def test_a_bad_frame_ends_only_its_connection(node, sandbox, data, message):
    with Raw(node, HELLO + data) as raw:
        number, error = raw.answer()
        assert (number, error["type"]) == (0, "InvalidArgument") and message in error["message"]
    assert sandbox.run_shell("echo fine").stdout == "fine\n"


def test_a_deep_argument_is_an_ordinary_error(node):
    request = (
        b"\x93\x01\x01\x93\xa4list\xc4\x10" + bytes(16) + b"\x81\xa3job" + b"\x91" * 1000 + b"\x00"
    )
    with Raw(node, HELLO + framed(request)) as raw:
        assert raw.answer()[1]["type"] == "InvalidArgument"


def test_too_many_connections(new_node):
    node = new_node(max_connections=3)
    with Raw(node), Raw(node), pytest.raises(NoCapacity, match="3 connections"):
        DSecClient(node.address).open()
    wait_until(lambda: node.footprint() and DSecClient(node.address).open().close() is None)


@pytest.mark.parametrize(("limit", "value"), [("MAX_CALLS", 2), ("MAX_REQUEST_BYTES", 2500)])
def test_too_much_in_flight(new_node, limit, value):
    node = new_node(command=patched("limits", **{limit: value}))
    box = node.client.run_container(DSecContainerRunArgs("debian")).id
    with Raw(node) as raw:
        for number in (1, 2, 3):
            raw.ask(number, "run", id=box, script=b"sleep 900 #".ljust(1000))
        number, error = raw.answer()
        assert (number, error["type"]) == (3, "NoCapacity") and "in flight" in error["message"]


def test_a_client_that_says_nothing_is_dropped(new_node):
    """A signal shortens the timeout, since the node's own client might miss so short a one."""
    script = """import signal
from dsec.dsecd.server import connection
signal.signal(signal.SIGUSR1, lambda *_: setattr(connection, "HELLO_TIMEOUT_S", 0.2))
import dsec.dsecd.__main__"""
    node = new_node(command=[sys.executable, "-Pc", script])
    node.process.send_signal(signal.SIGUSR1)
    with Raw(node, b"") as raw:
        assert "no HELLO came" in raw.answer()[1]["message"]


def test_stalled_clients_hold_up_no_other(node, sandbox):
    def resident_mib():
        with open(f"/proc/{node.pid}/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

    before = resident_mib()
    with Raw(node, HELLO + struct.pack(">I", 1000) + b"\x93"), Raw(node) as deaf:
        for number in range(1, 6):
            deaf.ask(number, "run", id=sandbox.id, argv=[b"yes"], live=True)
        deaf.ask(6, "write_file", id=sandbox.id, path=b"/file", input=b"", more_input=True)
        for _ in range(20):
            assert sandbox.run_shell("head -c 3M /dev/zero").stdout_bytes == bytes(3 << 20)
        assert resident_mib() - before < 64
    wait_until(lambda: not sandbox.stats().processes)


def test_a_client_that_asks_and_never_reads_is_dropped(new_node):
    def ask_without_reading(raw):
        for number in range(1, 1_000_000):
            raw.ask(number, "node_info")

    node = new_node(command=patched("limits", MAX_CALLS=1, MAX_BACKLOG_BYTES=10_000))
    with Raw(node) as raw, pytest.raises(ConnectionError):
        ask_without_reading(raw)


def test_a_call_that_ended_with_its_connection_is_not_run_again(node, sandbox):
    request = {"request_id": os.urandom(16), "id": sandbox.id, "script": b"echo >>/log; sleep 900"}
    with Raw(node) as first:
        first.ask(1, "run", **request)
        wait_until(lambda: sandbox.stats().processes and sandbox.run_shell("cat /log").stdout)
    wait_until(lambda: not sandbox.stats().processes and sandbox.exec(["true"]))
    with Raw(node) as second:
        second.ask(1, "run", **request)
        assert "not run again" in second.answer()[1]["message"]
    assert sandbox.read_file("/log") == b"\n"


def test_a_create_that_is_sent_again_gives_the_same_sandbox(node):
    request = {"request_id": os.urandom(16), "backend": "container"}
    with Raw(node) as raw:

        def create(number):
            raw.ask(number, "create", args={"container_image": "debian"}, **request)
            return raw.answer()[1]

        sandbox_id = create(1)
        assert create(2) == sandbox_id
        node.client.attach(sandbox_id).stop()
        assert create(3)["reason"] == "stopped"


def test_a_cancel_long_after_the_reply_ends_what_was_made(new_node):
    def call(operation, **arguments):
        raw.ask(next(numbers), operation, **arguments)
        return raw.answer()[1]

    node = new_node()
    numbers = itertools.count(1)
    create = {"backend": "container", "args": {"container_image": "debian"}}
    with Raw(node) as raw:
        kept = node.client.attach(call("create", **create))
        call("spawn", id=kept.id, argv=[b"sleep", b"900"])
        for _ in range(70):
            call("stop", id=call("create", **create))
        for number, what_is_left in ((2, lambda: kept.stats().processes), (1, node.client.list)):
            assert what_is_left()
            raw.socket.sendall(wire.encode(wire.CANCEL, number, None))
            wait_until(lambda left=what_is_left: not left())


def test_a_connection_forgets_how_to_undo_what_has_gone():
    undos = Undos()
    undone = []
    for number in range(10_000):
        undos.keep(number, Undo(lambda n=number: undone.append(n), lambda n=number: n % 1000 == 0))
    for number in range(9_900):
        undos.run(number)
    assert undone == [*range(0, 10_000, 1000)]
