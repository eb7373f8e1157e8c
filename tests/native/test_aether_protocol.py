"""Talks to a real sandbox's aether through its listening socket, as a new daemon would."""

import contextlib
import os
import signal
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from libdsec import DSecContainerRunArgs, sockets


class Channel(contextlib.AbstractContextManager):
    """A connection to aether, with blocking calls."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        with sockets.short_socket_path(str(path)) as short:
            self.socket.connect(short)
        self.send = self.socket.sendall
        self._reader, self._received = frames.FrameReader(), []
        assert frames.parse_hello(self.expect(lib.FRAME_HELLO, frames.NO_ID))[:2] == (1, True)

    def __exit__(self, *exception):
        self.socket.close()

    def expect(self, kind, op_id):
        while True:
            while self._received:
                if (frame := self._received.pop(0))[:2] == (kind, op_id):
                    return frame[2]
            data = self.socket.recv(1 << 16)
            assert data, "aether closed the channel"
            self._received = self._reader.feed(data)

    def done(self, op_id):
        return frames.parse_done(self.expect(lib.FRAME_DONE, op_id))


def run(op_id, script, flags=0, input=b""):
    settings = frames.Settings(lib.OP_SHELL | flags, 30_000, 100, 100)
    return frames.run(op_id, settings, frames.Program(b"", b"/", [b"-c", script], []), input)


def write(op_id, offset, data, last):
    return frames.write_head(op_id, offset, len(data), last) + data


@pytest.fixture(scope="module")
def listener(start_node):
    with start_node() as node:
        sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
        # The daemon would end a sandbox whose channel it has lost.
        node.process.send_signal(signal.SIGSTOP)
        yield next(node.state.glob(f"containers/sandboxes/{sandbox.id}/*.sock"))
        node.process.send_signal(signal.SIGCONT)


def test_a_result_outlives_the_connection_until_it_is_released(listener):
    op_id = os.urandom(16)
    request = run(op_id, b"echo once >> /count; cat /count; exit 9")
    with Channel(listener) as first:
        first.send(request)
        first.done(op_id)
    with Channel(listener) as second:
        second.send(request)
        done = second.done(op_id)
        assert (done.wait_status, done.outputs[0]) == (9 << 8, (5, 5, b"once\n"))
        second.send(frames.read(op_id, 0, 2, 100))
        assert frames.parse_data(second.expect(lib.FRAME_DATA, op_id)) == (0, 0, 2, b"ce\n")
        second.send(frames.frame(lib.FRAME_RELEASE, op_id) + frames.frame(lib.FRAME_WAIT, op_id))
        refusal = frames.parse_pair(second.expect(lib.FRAME_REFUSED, op_id))
        assert refusal[0] == lib.FAILURE_UNKNOWN_OP


def test_the_last_65536_ids_that_were_given_up_are_refused(listener):
    held = os.urandom(16)
    ids = [os.urandom(16) for _ in range(1 + 65536)]
    with Channel(listener) as channel:
        channel.send(run(held, b"true"))
        channel.done(held)
        channel.send(
            b"".join(frames.frame(lib.FRAME_JOIN, x, held) + frames.release(x, False) for x in ids)
        )
        for op_id in ids[1::256] + ids[-1:]:
            channel.send(run(op_id, b"true"))
            refusal = frames.parse_pair(channel.expect(lib.FRAME_REFUSED, op_id))
            assert refusal[0] == lib.FAILURE_FORGOTTEN
        channel.send(run(ids[0], b"echo new"))
        assert channel.done(ids[0]).outputs[0].start == b"new\n"
        channel.send(frames.release(ids[0], True) + frames.release(held, True))


def test_input_that_is_sent_again_is_written_once(listener):
    op_id = os.urandom(16)
    with Channel(listener) as first:
        first.send(run(op_id, b"cat", lib.OP_INPUT | lib.OP_MORE_INPUT, b"ab"))
        first.send(write(op_id, 2, b"cd", False))
        assert frames.parse_wrote(first.expect(lib.FRAME_WROTE, op_id)) == (4, True)
    with Channel(listener) as second:
        second.send(write(op_id, 2, b"cdef", True) + frames.frame(lib.FRAME_WAIT, op_id))
        assert second.done(op_id).outputs[0].start == b"abcdef"


def test_an_oversized_frame_ends_only_the_connection(listener):
    with Channel(listener) as channel:
        channel.send(b"\xff" * 24)
        assert channel.socket.recv(1) == b""
    with Channel(listener):
        pass


IDS = st.sampled_from([bytes([n]) * 16 for n in range(1, 4)])
VALID = st.one_of(
    st.builds(run, IDS, st.just(b"echo x"), st.integers(0, 255), st.binary(max_size=9)),
    st.builds(frames.session, IDS, st.just(frames.Program(b"", b"/", [], []))),
    st.builds(
        frames.session_exec,
        IDS,
        st.builds(frames.Settings, st.integers(0, 31), st.integers(0, 3), st.just(0), st.just(9)),
        IDS,
        st.sampled_from([b"cat", b"exit", b"sleep 1 &", b"sleep 1"]),
        st.binary(max_size=9),
    ),
    st.builds(frames.frame, st.just(lib.FRAME_JOIN), IDS, IDS),
    st.builds(frames.control, IDS, st.integers(0, 6), st.integers(0, 70)),
    st.builds(frames.connect, IDS, st.integers(0, 70000)),
    st.builds(write, IDS, st.integers(0, 20), st.binary(max_size=9), st.booleans()),
    st.builds(
        frames.read, IDS, st.integers(0, 2), st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1)
    ),
    st.builds(
        frames.file,
        IDS,
        flags=st.integers(0, 3),
        action=st.integers(0, 8),
        max_entries=st.integers(0, 3),
        argument=st.integers(0, 2**64 - 1),
        user=st.sampled_from([b"", b"nobody", b":", b"x" * 600]),
        path=st.sampled_from([b"/tmp/fuzzed", b"", b"/sys", b"a/" * 3000]),
        input=st.binary(max_size=9),
    ),
)


@st.composite
def damaged(draw):
    frame = draw(VALID)
    payload = bytearray(frame[24:])
    for index in draw(st.lists(st.integers(0, len(payload) - 1), max_size=3)):
        payload[index] = draw(st.integers(0, 255))
    payload = payload[: draw(st.integers(0, len(payload) + 20))]
    return frames.frame(frame[4], frame[8:24], bytes(payload))


ARBITRARY = st.builds(frames.frame, st.integers(0, 15), IDS, st.binary(max_size=80))


@settings(max_examples=300)
@given(st.lists(VALID | damaged() | ARBITRARY, max_size=8), st.integers(1, 200))
def test_no_sequence_of_frames_harms_aether(listener, sequence, piece):
    probe = os.urandom(16)
    releases = []
    for op_id in (bytes([n]) * 16 for n in range(1, 4)):
        releases += [
            frames.frame(lib.FRAME_RELEASE, op_id),
            frames.frame(lib.FRAME_JOIN, probe, op_id),
        ]
        releases += [
            frames.control(probe, lib.CONTROL_FORGET, 0),
            frames.frame(lib.FRAME_RELEASE, probe),
        ]
    stream = b"".join([*sequence, frames.pause(False), *releases, run(probe, b"echo alive")])
    with Channel(listener) as channel:
        for start in range(0, len(stream), piece):
            channel.send(stream[start : start + piece])
        assert channel.done(probe).outputs[0].start == b"alive\n"
        channel.send(frames.frame(lib.FRAME_RELEASE, probe))
