"""Tests that no agent can earn a retry, on a busy node with the shipped defaults."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, SandboxEnded

LOOP = "sh -c 'while :; do :; done'"


@pytest.fixture
def node(two_cpu_node):
    return two_cpu_node


def python(code):
    return f"python3 -c '{code}'"


UNTIL_REFUSED = "import os, time\ntry:\n while 1: {}\nexcept OSError: {}"
FORK = "os.fork() or time.sleep(900)"
ATTEMPTS = {
    "cpu: a loop for each CPU": f"taskset -c 0 {LOOP} & {LOOP} & wait",
    "cpu: the lowest priority": f"{LOOP} & nice -n 19 chrt --idle 0 {LOOP}",
    "cpu: giving way at once": python("import time\nwhile 1: time.sleep(1e-6)"),
    "memory: one process": python('x = []\nwhile 1: x.append(b"x" * 999999)'),
    "memory: many processes": "for n in $(seq 12); do tail /dev/zero & done; wait; false",
    "memory: shared": "cat /dev/zero >/dev/shm/fill; tail /dev/zero",
    "disk: all at once": "fallocate -l 900T /fill; rm -f /fill; false",
    "disk: its own limit": "cat /dev/zero >/fill",
    "pids: until refused": python(UNTIL_REFUSED.format(FORK, "os.kill(0, 9)")),
    "pids: held": python(UNTIL_REFUSED.format(FORK, "time.sleep(900)")),
    "terminals: until refused": python(UNTIL_REFUSED.format("os.openpty()", "exit(1)")),
    "terminals: held": python(UNTIL_REFUSED.format("os.openpty()", "time.sleep(900)")),
    "aether: signals": "while :; do kill -STOP 1; kill -CONT 1; done",
}
LIMITS = {"memory_limit_mb": 256, "pids_limit": 200, "disk_limit_mb": 64}


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.timeout(400)
def test_no_agent_earns_a_retry(client):
    def attempt(sandbox, script):
        """Run the script and then a command that fails, and return their exit codes.

        The second call meets whatever the script has left behind.
        """
        try:
            return [sandbox.run_shell(x, timeout=1).exit_code for x in (script, "false")]
        except SandboxEnded as error:
            if error.fault != "agent":
                raise
            return [1]

    def call(code):
        args = DSecFnCallArgs("debian", code, timeout=1, memory_limit_mb=128)
        return [client.run_fncall(args).exit_code]

    with contextlib.ExitStack() as stack:
        args = DSecContainerRunArgs("debian", **LIMITS)
        made = client.create_many([args] * (len(ATTEMPTS) + 2))
        sandboxes = [stack.enter_context(each) for each in made]
        for neighbour in sandboxes[-2:]:
            neighbour.run_shell(f"{LOOP} &")
        pool = stack.enter_context(ThreadPoolExecutor(len(ATTEMPTS) + 2))
        tries = {
            name: pool.submit(attempt, sandbox, script)
            for (name, script), sandbox in zip(ATTEMPTS.items(), sandboxes, strict=False)
        }
        tries["call: a loop"] = pool.submit(call, "while 1: pass")
        tries["call: memory"] = pool.submit(call, "x = []\nwhile 1: x.append(b'x' * 999999)")
        assert {name: x.exception() for name, x in tries.items() if x.exception()} == {}
        assert [name for name, each in tries.items() if 0 in each.result()] == []
        assert [fault for each in sandboxes for fault in each.info().platform_faults] == []
