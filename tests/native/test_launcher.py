"""Sends plans to a real launcher, and makes a create fail at each of its actions."""

import errno
import itertools
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from dsec.dsecd._native import LAUNCHER, lib
from dsec.isolation import aether_frames as frames
from dsec.isolation import plan
from libdsec import DSecContainerRunArgs, NotFound, Unavailable
from support.nodes import children, wait_until


@pytest.fixture(scope="module")
def submit(request):
    site = request.config.getoption("sanitized")
    program = Path(site, "dsec/dsecd/_native", LAUNCHER.name) if site else LAUNCHER
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, subprocess.Popen([program], stdin=theirs) as launcher, ours:

        def submit(message, second_part=None):
            report, their_report = socket.socketpair()
            with report:
                with their_report:
                    socket.send_fds(ours, [message], [their_report.fileno()])
                [(kind, _, payload)] = frames.FrameReader().feed(report.recv(100))
                if second_part is not None:
                    assert kind == lib.FRAME_READY
                    report.sendall(struct.pack("I", len(second_part)) + second_part)
                    [(kind, _, payload)] = frames.FrameReader().feed(report.recv(100))
            return kind, *frames.parse_pair(payload)

        yield submit
    assert launcher.returncode == 0


def test_a_plan_stops_at_the_action_that_fails(submit, tmp_path):
    actions = [("mkdir", plan.CWD, str(tmp_path / name), 0o700) for name in ("a", "no/b", "c")]
    assert submit(plan.encode(actions)) == (lib.FRAME_ACTION_FAILED, 1, errno.ENOENT)
    assert os.listdir(tmp_path) == ["a"]


WORDS = st.sampled_from([b"open", b"chdir", b"loopback", b"-", b"16", b"255", b"256", b"-1", b""])


@given(st.lists(WORDS | st.binary(max_size=30), max_size=12), st.booleans())
def test_a_malformed_plan_runs_no_action(submit, words, is_ended):
    # Whatever the words mean, the last action is malformed, so none of them is ever run.
    message = b"\0".join([*words, *[b"no-such-action"] * 7]) + b"\0" * is_ended
    kind, _, number = submit(message)
    assert (kind, number) == (lib.FRAME_ACTION_FAILED, errno.EBADMSG)


def test_plans_have_limits(submit):
    assert submit(b"no-such-action\0" * 12000)[2] == errno.EMSGSIZE
    assert submit(b"chdir\0-\0.\0" * 1025)[1:] == (1024, errno.E2BIG)


@pytest.mark.slow
def test_a_create_that_fails_at_any_action_leaves_nothing(new_node):
    node = new_node(
        command=[sys.executable, "-P", Path(support.__file__).with_name("faulty_daemon.py")]
    )
    node.client.run_container(DSecContainerRunArgs("debian")).stop()
    before = node.footprint()
    for index in itertools.count():
        args = DSecContainerRunArgs("debian", pids_limit=index + 1, cpu_cores_limit=1)
        with pytest.raises((Unavailable, NotFound)) as raised:
            node.client.run_container(args)
        assert node.footprint() == before, index
        if raised.type is NotFound:
            break
        assert f"/planted/fault/{index}` failed: No such file" in str(raised.value)
    assert index > 60
    assert len(node.client.list(include_ended=True)) == 1


def test_a_stopped_sandbox_leaves_nothing_however_deep_it_dug(new_node):
    node = new_node()
    node.client.run_container(DSecContainerRunArgs("debian")).stop()
    before = node.footprint()
    with node.client.run_container(DSecContainerRunArgs("debian")) as sandbox:
        dig = "import os\nfor _ in range(3000): os.symlink('/', 'up'); os.mkdir('d'); os.chdir('d')"
        assert sandbox.exec(["python3", "-c", dig]).exit_code == 0
        for _ in range(3):
            sandbox.run_shell("sleep 900 &")
        assert node.footprint() != before
    assert node.footprint() == before


def test_a_launcher_that_dies_is_replaced(new_node):
    node = new_node()
    launchers = children(node.pid)
    for pid in launchers:
        os.kill(pid, 9)
        wait_until(lambda pid=pid: ") Z " in Path(f"/proc/{pid}/stat").read_text())
    for _ in launchers:
        with node.client.run_container(DSecContainerRunArgs("debian")) as sandbox:
            assert sandbox.run_shell("echo fine").stdout == "fine\n"


@pytest.mark.parametrize(
    ("rest", "outcome"),
    [
        (plan.encode([("mkdir", 30, "b", 0o700)]), (lib.FRAME_LAUNCHED, 0, 0)),
        (plan.encode([("mkdir", 30, "no/b", 0o700)]), (lib.FRAME_ACTION_FAILED, 0, errno.ENOENT)),
        (b"no-such-action\0", (lib.FRAME_ACTION_FAILED, 0, errno.EBADMSG)),
    ],
)
def test_a_plan_can_wait_for_its_second_part(submit, tmp_path, rest, outcome):
    first = [("open", 30, plan.CWD, str(tmp_path), os.O_PATH), ("resume",)]
    assert submit(plan.encode(first), rest) == outcome
    assert os.listdir(tmp_path) == (["b"] if outcome[0] == lib.FRAME_LAUNCHED else [])
