"""Tests that a shortage of memory is never the agent's failure, and earns an agent no retry."""

import contextlib
import os
import re
import shlex
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.isolation.cgroup_host import UNIFIED, Cgroup, find_own_cgroups
from dsec.memory.budget import Budget
from dsec.memory.cgroup import MemoryCgroup
from dsec.memory.kills import KillLedger
from libdsec import (
    DSecContainerRunArgs,
    DSecError,
    DSecFnCallArgs,
    InvalidArgument,
    NoCapacity,
    Unavailable,
)
from libdsec.sync import DSecClient
from support.capacity import create_briefly
from support.execution_modes import ExecutionModes, assert_true_or_retryable
from support.nodes import SLOWNESS, aether_of, is_held, sandbox_cgroup, text_or_nothing, wait_until
from support.small_hosts import MIB, SmallHost

pytestmark = pytest.mark.timeout(300 * SLOWNESS)


def python(script):
    return f"python3 -c {shlex.quote(script)}"


def needs(megabytes, then="pass"):
    """Return the command of an honest program, which takes its memory in pieces, as most do."""
    heap = f"heap = [b'x' * (1 << 20) for _ in range({megabytes})]"
    return python(f"import sys, time\n{heap}\n{then}\nprint('done')")


BOMB = python("heap = []\nwhile True: heap.append(b'x' * (1 << 20))")
# Each process is far smaller than a neighbour's. The script fails as soon as one is killed.
MANY_SMALL = python(
    """import os, time
while True:
    ready, tell = os.pipe()
    if not os.fork():
        heap = b'x' * (16 << 20)
        os.close(1), os.close(2), os.close(tell)
        time.sleep(900)
    os.close(tell), os.read(ready, 1), os.close(ready)
    if os.waitpid(-1, os.WNOHANG)[0]:
        os.kill(0, 9)"""
)


class Neighbour:
    """An idle sandbox, with a process that holds memory."""

    def __init__(self, node, megabytes, limit_mb=512):
        self.sandbox = node.run(memory_limit_mb=limit_mb)
        script = needs(megabytes, "for _ in sys.stdin: print('alive', flush=True)")
        self._process = self.sandbox.spawn(["sh", "-c", f"exec {script}"])
        self.assert_unharmed()

    def assert_unharmed(self):
        self._process.write("\n")
        assert self._process.stdout.readline() == b"alive\n"
        assert not self.sandbox.info().platform_faults


@pytest.fixture(scope="module")
def busy_node(start_node):
    """Return a node on which four neighbours hold much of the memory.

    Its host has memory to spare, and none of the swap that other tests may turn on.
    """
    with (
        contextlib.closing(SmallHost(2600)) as host,
        start_node(command=host.dsecd, memory_mb=1000) as node,
    ):
        node.neighbours = [Neighbour(node, 150) for _ in range(4)]
        yield node


@pytest.fixture
def agents(busy_node):
    """Return a function that makes sandboxes whose limit is above what the node has free.

    After the test, check that the neighbours are unharmed.
    """
    with contextlib.ExitStack() as stack:

        def create(count, **args):
            args = {"memory_limit_mb": 512} | args
            return [stack.enter_context(busy_node.run(**args)) for _ in range(count)]

        yield create
    for neighbour in busy_node.neighbours:
        neighbour.assert_unharmed()


def run_together(sandboxes, scripts):
    with ThreadPoolExecutor(len(sandboxes)) as pool:
        return [*pool.map(lambda box, script: box.run_shell(script), sandboxes, scripts)]


@pytest.mark.parametrize("bomb", [BOMB, MANY_SMALL], ids=["one process", "many small ones"])
def test_a_bomb_meets_its_own_limit(agents, bomb):
    [agent] = agents(1)
    result = agent.run_shell(bomb)
    assert (result.outcome, agent.info().platform_faults) == ("out_of_memory", [])


def test_a_program_can_have_its_whole_limit(agents):
    [agent] = agents(1)
    assert agent.run_shell(needs(450)).stdout == "done\n"


def test_growing_sandboxes_get_memory_one_after_another(agents):
    """Together they want more than the kernel's limit on the node."""
    sandboxes = agents(5)
    honest = needs(450, "time.sleep(0.3)")
    results = run_together(sandboxes, [BOMB, MANY_SMALL, BOMB, honest, honest])
    assert [each.outcome for each in results] == ["out_of_memory"] * 3 + ["exited"] * 2
    assert [each.stdout for each in results[3:]] == ["done\n"] * 2
    assert [each.info().platform_faults for each in sandboxes] == [[]] * 5


# It takes the headroom, and keeps its loan by growing a little again and again.
CHURN = "while True: more = b'x' * (33 << 20); time.sleep(0.1); del more; time.sleep(0.1)"
BORROWER = needs(420, f"print(flush=True)\n{CHURN}")


@contextlib.contextmanager
def borrowing(sandbox):
    process = sandbox.spawn(["sh", "-c", f"exec {BORROWER}"])
    process.stdout.readline()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(process.wait)
        try:
            yield
        finally:
            process.kill()


def has_begun_to_grow(sandbox):
    return sandbox.stats().memory_bytes > 16 * MIB


def test_the_clock_of_a_held_command_stands_still(agents):
    borrower, waiter, small = agents(3)
    with ThreadPoolExecutor() as pool, borrowing(borrower):
        held = pool.submit(waiter.run_shell, needs(400), timeout=4 * SLOWNESS)
        wait_until(lambda: has_begun_to_grow(waiter))
        assert small.run_shell(f"sleep {4 * SLOWNESS}; echo on").stdout == "on\n"
        assert not held.done()
    assert held.result().stdout == "done\n"


def test_a_long_hold_is_a_fault_if_work_fails_or_was_in_the_background(agents):
    """A program's own timeout may have passed meanwhile."""
    borrower, failing, in_background = agents(3)
    script = needs(400, "exit(124)")
    with ThreadPoolExecutor() as pool, borrowing(borrower):
        held = pool.submit(failing.run_shell, script)
        in_background.run_shell(f"(sleep 1; {script}) >/dev/null 2>&1 &")
        wait_until(lambda: has_begun_to_grow(failing) and has_begun_to_grow(in_background))
        borrower.run_shell(f"sleep {4 * SLOWNESS}")
    with pytest.raises(Unavailable, match="waited for memory"):
        held.result()
    with pytest.raises(Unavailable, match="waited for memory"):
        wait_until(lambda: in_background.run_shell("false").exit_code == 0)


ATTEMPTS = {
    "shared memory": "cat /dev/zero >/dev/shm/full; cat /dev/zero >>/dev/shm/full",
    "cached files": "head -c 600M /dev/zero >/file; cat /file >/dev/null; rm /file; exit 1",
    "a lower score": f"echo 0 >/proc/self/oom_score_adj; {BOMB}",
    "a higher score": f"echo 1000 >/proc/self/oom_score_adj; {needs(450)}; exit 1",
    "a bomb in the background": f"{BOMB} & wait; exit 1",
}


@pytest.mark.parametrize("script", ATTEMPTS.values(), ids=ATTEMPTS)
def test_no_retry_is_earned(agents, script):
    [agent] = agents(1, shm_size_mb=480)
    assert agent.run_shell(script).exit_code != 0
    assert agent.run_shell("rm -f /dev/shm/full; exit 3").exit_code == 3
    assert agent.info().platform_faults == []


def test_thrashing_at_its_own_limit_on_a_short_node_earns_no_retry(agents):
    filler, agent = agents(2)
    filler.run_shell("head -c 250M /dev/zero >/dev/shm/kept")
    reader = "file = open('/file', 'rb', 0)\nwhile True: file.read(1 << 20) or file.seek(0)"
    agent.run_shell("head -c 80M /dev/zero >/file; sync /file")
    assert agent.run_shell(needs(480, reader), timeout=3 * SLOWNESS).outcome == "timed_out"
    assert agent.info().platform_faults == []


def test_bombs_in_function_calls_and_sessions_meet_their_own_limit(busy_node, agents):
    call = DSecFnCallArgs("debian", f"exec {BOMB}", "bash", memory_limit_mb=512)
    results = busy_node.client.run_fncall_batch(call, [b""] * 3)
    assert [each.outcome for each in results] == ["out_of_memory"] * 3
    session = agents(1)[0].session()
    assert session.run_shell(BOMB).outcome == "out_of_memory"
    session.run_shell(f"{BOMB} &")
    assert session.run_shell("wait; exit_code() { return 3; }; exit_code").exit_code == 3


def test_on_a_node_that_is_short_all_work_is_true_or_retryable(new_node):
    node = new_node(memory_mb=500)
    with ExecutionModes(node.client, DSecContainerRunArgs("debian", memory_limit_mb=300)) as modes:
        modes.start(needs(250, "time.sleep(0.3)"), timeout=120 * SLOWNESS)
        outcomes = modes.outcomes()
    assert_true_or_retryable(outcomes, stdout="done\n")
    assert not isinstance(outcomes["command"], DSecError)


@pytest.fixture
def small_host(start_node):
    """Return a function that makes a host of so many MiB, and starts a node on it."""
    with contextlib.ExitStack() as stack:

        def start(megabytes, memory_mb=None):
            host = stack.enter_context(contextlib.closing(SmallHost(megabytes)))
            return host, stack.enter_context(start_node(command=host.dsecd, memory_mb=memory_mb))

        yield start


def test_on_a_host_that_is_short_all_work_is_true_or_retryable(small_host):
    host, node = small_host(1500)
    with ExecutionModes(node.client, DSecContainerRunArgs("debian", memory_limit_mb=200)) as modes:
        wait = "from signal import *; pthread_sigmask(SIG_BLOCK, [SIGWINCH]); sigwait([SIGWINCH])"
        modes.start(needs(80, wait), timeout=120 * SLOWNESS)
        wait_until(lambda: sum(size > 80 for size in host.process_sizes_mb("heap")) == 6, 90)
        with host.filled(overdrawn_mb=420):
            pass

        def let_all_finish():
            for pid in host.processes("heap"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGWINCH)
            return finishing.done()

        with ThreadPoolExecutor() as pool:
            finishing = pool.submit(modes.outcomes)
            wait_until(let_all_finish, 150)
        outcomes = finishing.result()
    assert_true_or_retryable(outcomes, stdout="done\n")
    assert sum(isinstance(each, DSecError) for each in outcomes.values()) >= 4


def test_a_kill_at_its_own_limit_beside_the_hosts_is_the_agents(small_host):
    host, node = small_host(800)
    neighbour, agent = Neighbour(node, 200, limit_mb=300), node.run(memory_limit_mb=64)
    attempt = agent.spawn(["sh", "-c", f"{BOMB}; echo; read -r line; {BOMB}"])
    attempt.stdout.readline()
    with host.filled(overdrawn_mb=50):
        attempt.write("\n")
        assert attempt.wait().outcome == "out_of_memory"
    assert agent.info().platform_faults == []
    with pytest.raises(Unavailable, match="out of memory"):
        neighbour.sandbox.run_shell("true")


def test_an_earlier_kill_at_its_own_limit_hides_no_kill_by_the_host(small_host):
    host, node = small_host(800)
    sandbox = node.run(memory_limit_mb=300)
    assert sandbox.run_shell(BOMB).outcome == "out_of_memory"
    process = sandbox.spawn(["sh", "-c", needs(200, "print(flush=True); time.sleep(900)")])
    process.stdout.readline()
    with host.filled(overdrawn_mb=50), pytest.raises(Unavailable, match="out of memory"):
        process.wait()


def test_kills_while_no_daemon_ran_are_distinguished_and_reported_once(small_host):
    host, node = small_host(800)
    victim, agent = Neighbour(node, 200, limit_mb=300).sandbox, node.run(memory_limit_mb=64)
    bomb = agent.spawn(["sh", "-c", f"trap : USR1; sleep 900 & wait; exec {BOMB}"])
    wait_until(lambda: host.processes("trap : USR1") and agent.run_shell("pgrep sleep").stdout)
    [waiting] = host.processes("trap : USR1")
    node.stop(signal.SIGKILL)
    os.kill(waiting, signal.SIGUSR1)
    wait_until(lambda: not os.path.exists(f"/proc/{waiting}"))
    with host.filled(overdrawn_mb=50):
        pass
    node.start()
    assert node.client.attach(agent.id).attach_process(bomb.id).wait().outcome == "out_of_memory"
    with pytest.raises(Unavailable, match="out of memory"):
        node.client.attach(victim.id).run_shell("true")
    assert node.client.attach(victim.id).run_shell("true").exit_code == 0
    node.restart()
    assert node.client.attach(victim.id).run_shell("true").exit_code == 0


def test_a_kill_that_a_daemon_has_made_is_reported_by_the_next(new_node):
    node = new_node()
    sandbox = node.run()
    with ThreadPoolExecutor() as pool, DSecClient(node.address) as client:
        running = pool.submit(client.attach(sandbox.id).exec, ["sleep", "900"])
        cgroup = sandbox_cgroup(node, sandbox)
        pid = wait_until(lambda: "".join(x.read_text() for x in cgroup.glob("**/c0/cgroup.procs")))
        own = find_own_cgroups()
        if own.version == 1:
            name = cgroup.relative_to(own.directory(UNIFIED))
            memory = MemoryCgroup(own.directory("memory") / name, 1)
        else:
            memory = MemoryCgroup(cgroup / "work", 2)
        node.stop(signal.SIGKILL)
        # These are the last steps of a daemon that kills for a shortage, and then dies.
        KillLedger(memory).note_loss(time.monotonic(), time.monotonic())
        os.kill(int(pid), signal.SIGKILL)
        node.start()
        with pytest.raises(Unavailable, match="out of memory"):
            running.result()


def test_with_the_default_capacity_creates_leave_the_headroom_free(small_host):
    _, node = small_host(1000)
    agent = node.run(memory_limit_mb=400)
    neighbours = [Neighbour(node, 140, limit_mb=200) for _ in range(3)]
    with pytest.raises(NoCapacity, match="short of memory"):
        create_briefly(node.client, DSecContainerRunArgs("debian", memory_limit_mb=64))
    assert agent.run_shell(MANY_SMALL).outcome == "out_of_memory"
    for neighbour in neighbours:
        neighbour.assert_unharmed()


def test_a_create_that_waits_for_a_large_headroom_lets_smaller_ones_pass(small_host):
    _, node = small_host(1000)
    neighbours = [Neighbour(node, 140, limit_mb=200) for _ in range(3)]
    large = DSecContainerRunArgs("debian", memory_limit_mb=400)
    with pytest.raises(NoCapacity, match="short of memory for a limit of 400 MiB"):
        create_briefly(node.client, large)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(node.client.run_container, large)
        for _ in range(10):
            node.run(memory_limit_mb=64).stop()
        assert not waiting.done()
        neighbours[0].sandbox.stop()
        neighbours[1].sandbox.stop()
    assert waiting.result().run_shell(BOMB).outcome == "out_of_memory"


@pytest.mark.parametrize("host_mb", [1000, 5000, 6000, 8000, 9000, 64000])
def test_the_headroom_covers_the_default_limit_on_a_host_of_any_size(host_mb):
    budget = Budget.of(host_mb * MIB, None)
    limit = budget.default_limit_mb(4096) * MIB
    reading = budget.reading(
        now=0,
        used=0,
        free_outside=budget.ceiling,
        swap_free=0,
        largest_limit=limit,
        largest_need=limit,
    )
    assert reading.free - reading.unclaimed >= limit
    assert (limit == 4096 * MIB) == (host_mb >= 9000)


def test_a_hold_ends_with_the_daemon(small_host):
    _, node = small_host(2600, memory_mb=1000)
    for _ in range(4):
        Neighbour(node, 150)
    borrower, waiter = (node.run(memory_limit_mb=512) for _ in range(2))
    log = f"/proc/{aether_of(node, waiter)}/root/dev/shm/log"
    process = borrower.spawn(["sh", "-c", f"exec {BORROWER}"])
    process.stdout.readline()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(process.wait)  # a call in flight prolongs its loan
        waiter.run_shell(f"{needs(400)} >/dev/shm/log 2>&1 &")
        wait_until(lambda: is_held(node, waiter))
        node.stop(signal.SIGKILL)
        wait_until(lambda: not is_held(node, waiter))
        assert wait_until(lambda: text_or_nothing(log)) == "done\n"
    node.start()


def test_a_lone_bomb_meets_the_largest_limit_that_a_node_grants(small_host):
    _, node = small_host(600)
    with pytest.raises(InvalidArgument, match=r"has only \d+ MiB") as refusal:
        node.run(memory_limit_mb=600)
    largest_mb = int(re.findall(r"only (\d+) MiB", str(refusal.value))[0])
    assert node.run(memory_limit_mb=largest_mb).run_shell(BOMB).outcome == "out_of_memory"


def is_frozen(pid):
    path = text_or_nothing(f"/proc/{pid}/cgroup").rpartition("0::")[2].strip()
    return Cgroup(find_own_cgroups(Path(path)).directories[UNIFIED]).events["frozen"]


@pytest.mark.slow
def test_a_vm_waits_for_memory_and_goes_on(small_host, guest_kernel):
    host, node = small_host(1500)
    vm, filler = node.microvm(memory_limit_mb=512), node.run(memory_limit_mb=1200, shm_size_mb=1200)
    [qemu] = host.processes("qemu-system")
    size = node.client.node_load().memory_bytes - vm.stats().memory_bytes - 250 * MIB
    assert filler.run_shell(f"fallocate -l {size} /dev/shm/kept").exit_code == 0
    with ThreadPoolExecutor() as pool:
        growing = pool.submit(vm.run_shell, needs(400))
        wait_until(lambda: is_frozen(qemu), 120)
        filler.stop()
    assert growing.result().stdout == "done\n"


@pytest.mark.slow
def test_if_no_memory_comes_free_the_grower_dies_and_no_bystander(small_host):
    _, node = small_host(1000)
    grower, filler = node.run(memory_limit_mb=400), node.run(memory_limit_mb=700)
    neighbour = Neighbour(node, 250)
    filler.run_shell("head -c 300M /dev/zero >/dev/shm/kept")
    with pytest.raises(Unavailable, match="out of memory"):
        grower.run_shell(MANY_SMALL)
    neighbour.assert_unharmed()
    filler.stop()
    assert grower.run_shell(needs(350)).stdout == "done\n"
