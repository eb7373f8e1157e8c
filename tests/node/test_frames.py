"""The frame parsers, and the daemon's answer to clients that misbehave."""

import contextlib
import os
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.isolation import aether_frames
from libdsec import DSecContainerRunArgs, wire
from libdsec.protocol.operations import OPERATIONS

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=8,
)
HELLO = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]})


def feed_in_pieces(reader, stream, size):
    return [f for at in range(0, len(stream), size) for f in reader.feed(stream[at : at + size])]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2**40), VALUES)), st.integers(1, 50))
def test_client_frames_survive_any_cut(frames, size):
    stream = b"".join(wire.encode(*frame) for frame in frames)
    assert feed_in_pieces(wire.FrameReader(), stream, size) == frames


@settings(max_examples=2000)
@given(st.binary(max_size=40), st.sampled_from([b"", b"\x93", b"\x93\x01\x01"]))
def test_any_payload_is_a_frame_or_a_protocol_error(payload, start):
    with contextlib.suppress(wire.ProtocolError):
        [(kind, call, _)] = wire.FrameReader().feed(
            struct.pack(">I", len(start + payload)) + start + payload
        )
        assert type(kind) is int and call >= 0


@pytest.mark.parametrize(
    "payload", [b"\x93\x01\x01" + b"\x91" * 100_000, b"\x93\x01\x01\xdd\xff\xff\xff\xff"]
)
def test_deep_and_vast_values_are_refused(payload):
    with pytest.raises(wire.ProtocolError):
        wire.FrameReader().feed(struct.pack(">I", len(payload)) + payload)


@given(
    st.lists(
        st.tuples(st.integers(0, 2**32 - 1), st.binary(min_size=16, max_size=16), st.binary())
    ),
    st.integers(1, 50),
)
def test_aether_frames_survive_any_cut(frames, size):
    stream = b"".join(aether_frames.frame(*frame) for frame in frames)
    assert feed_in_pieces(aether_frames.FrameReader(), stream, size) == frames


SMALL_NUMBERS = st.lists(st.integers(0, 9), max_size=30).map(
    lambda n: struct.pack(f"<{len(n)}I", *n)
)


@settings(max_examples=2000)
@given(st.binary(max_size=120) | SMALL_NUMBERS)
def test_whatever_aether_sends_parses_or_is_a_bad_frame(data):
    with contextlib.suppress(aether_frames.BadFrame):
        done = aether_frames.parse_done(data)
        assert all(len(output.start) <= output.total for output in done.outputs)
    with contextlib.suppress(aether_frames.BadFrame):
        stream, _, _, content = aether_frames.parse_data(data)
        assert stream in (0, 1) and content in data
    for parse in (
        aether_frames.parse_hello,
        aether_frames.parse_listing,
        aether_frames.parse_pair,
        aether_frames.parse_wrote,
        aether_frames.FrameReader().feed,
    ):
        with contextlib.suppress(aether_frames.BadFrame):
            parse(data)


def exchange(node, stream):
    """The first frame that ends a call or the connection."""
    reader = wire.FrameReader()
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(30)
        raw.connect(str(node.socket))
        raw.sendall(stream)
        while data := raw.recv(1 << 16):
            for frame in reader.feed(data):
                if frame[0] in (wire.REPLY, wire.ERROR):
                    return frame
    raise AssertionError("the daemon hung up without a word")


def request(operation, arguments, request_id=bytes(16)):
    return HELLO + wire.encode(wire.REQUEST, 1, [operation, request_id, arguments])


@pytest.mark.parametrize(
    ("stream", "error", "cause"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "InvalidArgument", "limit"),
        (wire.encode(wire.REQUEST, 1, None), "InvalidArgument", "HELLO"),
        (wire.encode(wire.HELLO, 0, {"versions": [99]}), "Unsupported", "protocol 1"),
        (HELLO + wire.encode(wire.REQUEST, 1, ["list"]), "InvalidArgument", "a request is not"),
        (HELLO + wire.encode(99, 1, None), "InvalidArgument", "kind 99"),
        (request("teleport", {}), "Unsupported", "teleport"),
        (request("list", {"newer": 1}), "Unsupported", "newer"),
    ],
)
def test_a_bad_client_is_told_why(node, stream, error, cause):
    kind, _, body = exchange(node, stream)
    assert (kind, body["type"]) == (wire.ERROR, error) and cause in body["message"]


@pytest.fixture(scope="module")
def target(start_node):
    with start_node(registries=[]) as node:
        yield node, node.client.run_container(DSecContainerRunArgs("debian")).id


@settings(max_examples=400)
@given(st.data())
def test_no_arguments_look_like_a_fault_of_the_node(target, data):
    node, sandbox_id = target
    operation = data.draw(
        st.sampled_from(["create", "run", "read_file", "write_file", "list", "attach"])
    )
    fields = st.sampled_from(sorted(OPERATIONS[operation].arguments - {"more_input"}))
    arguments = {
        "create": {"backend": "container", "args": {"container_image": "debian"}},
        "run": {"id": sandbox_id, "argv": [b"true"]},
        "read_file": {"id": sandbox_id, "path": b"/etc/hosts"},
        "write_file": {"id": sandbox_id, "path": b"/tmp/x"},
    }.get(operation, {})
    if operation == "create":
        names = st.sampled_from(sorted(vars(DSecContainerRunArgs("")).keys()))
        arguments["args"] |= data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
        if arguments["args"].get("healthcheck"):
            # A random check never passes. A main process that fails ends the wait for it at once.
            arguments["args"]["command"] = "false"
    else:
        arguments |= data.draw(st.dictionaries(fields, VALUES, min_size=1, max_size=2))
    # Each has an id of its own, since the node refuses to run a command twice under one id.
    kind, _, body = exchange(node, request(operation, arguments, os.urandom(16)))
    if kind == wire.ERROR and body.get("retryable"):
        # A valid disk limit may be more than this node has free, and another node may have it.
        assert body["type"] == "NoCapacity" and "disk_limit_mb" in body["message"], body
        assert arguments["args"].get("disk_limit_mb"), body


@given(
    st.lists(st.integers(0, 200_000), max_size=4), st.integers(0, 2**40), st.integers(1000, 300_000)
)
def test_large_data_frames_arrive_whole_however_they_are_cut(sizes, call, size):
    contents = [(bytes(range(251)) * 800)[:count] for count in sizes]
    stream = b"".join(wire.data_head(call, 1, len(data)) + data for data in contents)
    frames = feed_in_pieces(wire.FrameReader(), stream + wire.encode(wire.REPLY, call, None), size)
    assert frames.pop() == (wire.REPLY, call, None)
    assert {(kind, number, body[0]) for kind, number, body in frames} <= {(wire.DATA, call, 1)}
    assert b"".join(body[1] for _, _, body in frames) == b"".join(contents)
