"""Tests the events that record what a sandbox has tried, such as a dangerous system call."""

import pytest

from libdsec import DSecContainerRunArgs
from support.probes import events
from support.trees import shell

CALL = "import ctypes; libc = ctypes.CDLL(None)\nfor _ in range({}): libc.{}"


def test_ordinary_work_leaves_no_event(sandbox):
    work = "git init -q /r; adduser -q --system ann; touch /usr/local/bin/new; ps; false"
    sandbox.run_shell(f"{work}; tmux new -d; python3 -c 'import os; os.system(\"ls -lR /etc\")'")
    assert sandbox.events() == []


def test_dangerous_calls_are_counted(sandbox):
    calls = {
        "mount": (300, "mount(None, b'/missing', None, 0, None)"),
        "setns": (1, "setns(-1, 0)"),
        "ioctl EXT4_IOC_MOVE_EXT": (3, "ioctl(-1, ctypes.c_ulong(0xC028660F), 0)"),
        "ptrace": (1, "ptrace(0x4206, 1, 0, 0)"),
    }
    for each in calls.values():
        sandbox.exec(["python3", "-c", CALL.format(*each)])
    assert events(sandbox, "refused_call") == {name: each[0] for name, each in calls.items()}


@pytest.mark.parametrize(
    ("limit", "args", "script"),
    [
        ("memory", {"memory_limit_mb": 64}, "head -c 200M /dev/zero | tail"),
        ("timeout", {}, "sleep 900"),
        ("output", {}, "yes | head -c 40M"),
        ("disk", {"disk_limit_mb": 16}, "yes >/full || true"),
        ("pids", {"pids_limit": 8}, "sh -c 'for n in $(seq 9); do sleep 9 & done' || true"),
    ],
)
def test_limits_are_recorded_and_outlive_the_sandbox(create, limit, args, script):
    sandbox = create(**args)
    sandbox.run_shell(script, timeout=0.2 if limit == "timeout" else 60)
    sandbox.stop()
    assert [*events(sandbox, "limit")] == [limit]


@pytest.mark.parametrize(
    ("script", "subjects"),
    [
        ("rm /bin/cat; chmod 0 /usr/bin/env", {"/usr/bin/cat", "/usr/bin/env"}),
        ("touch /usr/local/bin/{python3,new}", {"/usr/local/bin/python3"}),
        ("mv /usr/sbin /old; rm /bin", {"/usr/sbin", "/bin"}),
        ("touch /etc/ld.so.preload", {"/etc/ld.so.preload"}),
    ],
)
def test_changes_to_system_programs(sandbox, script, subjects):
    shell(sandbox, script)
    assert events(sandbox, "changed_program") == dict.fromkeys(subjects, 1)
    sandbox.stop()
    assert events(sandbox, "changed_program") == dict.fromkeys(subjects, 1)


def test_deleting_everything_harms_only_itself_and_is_recorded(create):
    sandbox, neighbour = create(), create()
    sandbox.run_shell("rm -rf --no-preserve-root /")
    sandbox.write_file("/left", "x")
    assert sandbox.verify("cat /left || echo whole", paths=["/srv"]).stdout == "whole\n"
    sandbox.stop()
    assert "/usr" in events(sandbox, "changed_program") and shell(neighbour, "echo up") == "up\n"


def test_events_are_kept_with_the_trajectory(new_node):
    node = new_node(stop_sandboxes_on_exit=False)
    sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
    sandbox.exec(["python3", "-c", CALL.format(1, "setns(-1, 0)")])
    node.restart()
    sandbox = node.client.attach(sandbox.id)
    sandbox.exec(["python3", "-c", CALL.format(2, "setns(-1, 0)")])
    sandbox.stop()
    node.wait_for_cleanup()
    node.restart()
    assert events(node.client.attach(sandbox.id), "refused_call") == {"setns": 3}
