"""Timeouts on a node whose CPUs others want, and the share that graders get."""

import contextlib
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsec.isolation.vm.guest_clock import CreditMeter, HostCounters
from libdsec import DSecContainerRunArgs, DSecFnCallArgs, InvalidArgument, SandboxEnded, Unavailable
from support.execution_modes import ALL, ExecutionModes, Outcome
from support.nodes import aether_of, wait_until

DEBIAN = DSecContainerRunArgs("debian")
CPUS = range(min(2, len(os.sched_getaffinity(0))))
"""As a sandbox of the node numbers them."""
LOOP = "sh -c 'while :; do :; done'"
LOOP_ON_EACH_CPU = " ".join(f"taskset -c {cpu} {LOOP} &" for cpu in CPUS)


@pytest.fixture
def node(two_cpu_node):
    return two_cpu_node


def burn(seconds):
    """Shell text that uses that much CPU time, however long that takes."""
    code = f"import time\nwhile time.process_time() < {seconds}: pass\nprint('done')"
    return f'python3 -c "{code}"'


@contextlib.contextmanager
def busy(client, sandboxes=5, **settings):
    """Then one more sandbox gets a sixth of each CPU."""
    with contextlib.ExitStack() as stack:
        for each in client.create_many([DSecContainerRunArgs("debian", **settings)] * sandboxes):
            stack.enter_context(each).run_shell(LOOP_ON_EACH_CPU)
        yield


@pytest.mark.slow
@pytest.mark.alone
def test_an_honest_program_gets_its_time_on_a_busy_node(client):
    """timeout(1) is the program's own, and goes by the wall, so the background is left out."""
    with (
        ExecutionModes(client, DEBIAN, [x for x in ALL if x != "background"]) as modes,
        busy(client),
    ):
        modes.start(burn(0.7), timeout=1.5)
        outcomes = modes.outcomes()
    assert outcomes == dict.fromkeys(outcomes, Outcome(0, "done\n"))


@pytest.mark.slow
@pytest.mark.alone
def test_an_endless_loop_times_out_on_a_busy_node(client, create):
    plain, niced, in_session = create(), create(), create().session()
    hidden = f"{LOOP_ON_EACH_CPU} nice -n 19 chrt --idle 0 {LOOP}"
    pinned_call = (
        "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile 1: pass"
    )
    with busy(client), ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(plain.run_shell, f"{LOOP_ON_EACH_CPU} wait", timeout=1),
            pool.submit(in_session.run_shell, LOOP, timeout=1),
            pool.submit(niced.run_shell, hidden, timeout=1),
            pool.submit(client.run_fncall, DSecFnCallArgs("debian", pinned_call, timeout=1)),
        ]
        results = [each.result() for each in calls]
    assert [each.outcome for each in results] == ["timed_out"] * 4
    assert all(0.4 < each.cpu_time_s < 1.5 and each.stalled_s > 1 for each in results), results


@pytest.mark.slow
@pytest.mark.alone
def test_a_vm_gets_its_time_on_a_busy_node_too(node, guest_kernel):
    with node.microvm() as guest:
        work = "for i in $(seq 30000); do :; done"
        alone_s = min(guest.run_shell(work).duration_s for _ in range(2))
        with busy(node.client, 16):  # so that the work ends over 5 s after its timeout
            honest = guest.run_shell(work, timeout=2.5 * alone_s)
            endless = guest.run_shell(LOOP, timeout=0.5)
    assert (honest.outcome, endless.outcome) == ("exited", "timed_out"), (honest, endless)


def test_a_wait_that_the_kernel_counts_late_is_credited_in_full():
    second = 10**9
    meter = CreditMeter(HostCounters(0))
    assert [meter.take(HostCounters(n * second)) for n in (1, 2)] == [0, 0]
    assert meter.take(HostCounters(3 * second, second // 2, 5 * second // 2)) == 5 * second // 2
    # While it runs, it gains nothing from further threads that wait.
    assert meter.take(HostCounters(4 * second, 3 * second // 2, 9 * second)) == 0


@pytest.mark.slow
@pytest.mark.alone
def test_a_vm_that_is_kept_off_the_cpu_past_its_timeout_still_gets_its_time(node, guest_kernel):
    with node.microvm() as guest, ThreadPoolExecutor() as pool:
        work = "for i in $(seq 30000); do :; done"
        timeout_s = 2.5 * min(guest.run_shell(work).cpu_time_s for _ in range(2))
        has_begun = threading.Event()
        options = {"timeout": timeout_s, "on_output": lambda *_: has_begun.set()}
        honest = pool.submit(guest.run_shell, f"echo; {work}", **options)
        assert has_begun.wait(60)
        with busy(node.client, 1, qos="latency_sensitive"):
            time.sleep(timeout_s + 2)
    assert honest.result().outcome == "exited"


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("in_session", [False, True])
def test_a_command_that_is_starved_outright_is_unavailable(client, sandbox, in_session):
    runner = sandbox.session() if in_session else sandbox
    with (
        busy(client, 1, qos="latency_sensitive"),
        pytest.raises(Unavailable, match="on a busy node") as caught,
    ):
        runner.run_shell(LOOP, timeout=3)
    result = caught.value.result
    assert result.outcome == "timed_out" and result.stalled_s > 8 * result.cpu_time_s


@pytest.mark.slow
@pytest.mark.alone
def test_a_health_check_that_is_starved_outright_is_unavailable(client, create, monkeypatch):
    # The client would give up first, also with Unavailable. This waits for the node's own answer.
    monkeypatch.setattr("libdsec.client._TIMEOUT_SLACK_S", 60)
    never_healthy = DSecContainerRunArgs("debian", healthcheck=f"{LOOP_ON_EACH_CPU} {LOOP}")
    with pytest.raises(SandboxEnded, match="did not pass in time"):  # it competes only with itself
        client.run_container(never_healthy, timeout=3)
    create(qos="latency_sensitive").run_shell(f"{{ sleep 0.5; {LOOP_ON_EACH_CPU} }} &")
    with pytest.raises(Unavailable, match="on a busy node"):
        client.run_container(never_healthy, timeout=5)


@pytest.mark.slow
@pytest.mark.alone
def test_a_starved_command_is_seldom_sampled(node, client, sandbox):
    """Otherwise the samples of a thousand such commands would leave no CPU time for any."""
    status = Path(f"/proc/{aether_of(node, sandbox)}/status")

    def wake_ups():
        return int(re.search(r"\nvoluntary_ctxt_switches:\s(\d+)", status.read_text())[1])

    sandbox.spawn(["sh", "-c", LOOP], timeout=600)
    with busy(client, 1, qos="latency_sensitive"):
        time.sleep(2)
        before = wake_ups()
        time.sleep(4)
        assert wake_ups() - before < 50  # half of the full rate


@pytest.mark.slow
def test_graders_get_a_larger_share_and_never_all(client, create):
    agents, other = [create() for _ in CPUS], create()
    with ThreadPoolExecutor() as pool:
        spin = [f"taskset -c {cpu} {LOOP}" for cpu in CPUS]
        verdicts = [
            pool.submit(agent.verify, script, paths=["/srv"], timeout=600)
            for agent, script in zip(agents, spin, strict=True)
        ]

        def spinning_graders():
            graders = [client.attach(each.id) for each in client.list() if each.graded]
            spinning = [each for each in graders if each.stats().cpu_time_s > 0.1]
            return spinning if len(spinning) == len(agents) else None

        graders = wait_until(spinning_graders)
        before = sum(each.stats().cpu_time_s for each in graders)
        results = [other.run_shell(burn(0.2), timeout=2) for _ in range(3)]
        each_grader_s = (sum(each.stats().cpu_time_s for each in graders) - before) / len(graders)
        for each in graders:
            each.stop()
        assert all(each.exception() for each in verdicts)
    assert [(each.exit_code, each.stdout) for each in results] == [(0, "done\n")] * 3
    assert 2 < each_grader_s / sum(each.cpu_time_s for each in results) < 20


def test_a_graders_class_is_its_agents_unless_one_is_given(client, create):
    def class_of_grader(agent, **options):
        return client.inspect(agent.verify("true", paths=["/srv"], **options).grader_id).qos

    usual, favoured = create(), create(qos="latency_sensitive")
    assert [class_of_grader(x) for x in (usual, favoured)] == ["best_effort", "latency_sensitive"]
    assert class_of_grader(usual, qos="latency_sensitive") == "latency_sensitive"
    with pytest.raises(InvalidArgument, match="qos"):
        class_of_grader(usual, qos="fastest")
