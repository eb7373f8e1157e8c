"""Coordinators, nodes, links and etcd fail, under load."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecContainerRunArgs, DSecError, Unavailable
from support.clusters import Cluster
from support.nodes import wait_until

pytestmark = pytest.mark.timeout(240)
ARGS = DSecContainerRunArgs("debian")


@contextlib.contextmanager
def load(cluster, client):
    """Run commands, transfers and creates during a block. Each must succeed, and happen once."""
    stop = threading.Event()
    data = os.urandom(6 << 20)

    def commands(sandbox):
        count = 0
        while not stop.is_set():
            count += 1
            script = "echo >>/n; sleep .02; wc -l </n"
            assert int(sandbox.run_shell(script).stdout) == count

    def transfers(sandbox):
        while not stop.is_set():
            got = bytearray()
            result = sandbox.exec(
                ["cat"], stdin=data, on_output=lambda _, x, got=got: got.extend(x)
            )
            assert (result.exit_code, got == data) == (0, True)

    def creates(_):
        ids = set()
        while not stop.is_set():
            with client.run_container(DSecContainerRunArgs("debian", job=job)) as sandbox:
                ids.add(sandbox.id)
        assert {each.id for each in client.list(job=job, include_ended=True)} == ids

    job = f"load-{time.time()}"
    work = [commands] * 3 + [transfers, creates]
    with ThreadPoolExecutor(len(work)) as pool:
        running = [*map(pool.submit, work, client.create_many([ARGS] * len(work)))]
        try:
            yield
        finally:
            stop.set()
    for each in running:
        each.result()


@pytest.mark.slow
def test_killing_coordinators_loses_no_call_and_repeats_none(cluster, client, create, request):
    slow = create()
    with load(cluster, client), ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            slow.run_shell, "echo >>/n; until [ -e /go ]; do sleep .1; done; cat /n"
        )
        for turn in range(20 if request.config.getoption("thorough") else 3):
            time.sleep(0.5)
            coordinator = cluster.coordinators[turn % 2]
            coordinator.kill()
            coordinator.start()
            cluster.await_nodes()
        slow.write_file("/go", "")
    assert waiting.result().stdout == "\n"


def test_a_daemons_restart_is_waited_out(cluster, client, create):
    sandbox = create()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(
            sandbox.run_shell, "echo >>/n; until [ -e /go ]; do sleep .1; done; cat /n"
        )
        wait_until(lambda: sandbox.exec(["test", "-e", "/n"]).exit_code == 0)
        cluster.node_of(sandbox).restart()
        sandbox.write_file("/go", "")
    assert waiting.result().stdout == "\n"
    cluster.await_nodes()


@pytest.mark.parametrize("fault", ["cut", pytest.param("killed", marks=pytest.mark.slow)])
def test_a_node_that_has_gone_gets_nothing_and_its_sandboxes_come_back(
    cluster, client, create, fault
):
    lost = cluster.nodes[0]
    sandbox = create(node_labels={"rack": "a"}, key=f"on-a-{fault}", replay=True)
    sandbox.write_file("/note", "kept")
    if fault == "cut":
        cluster.set_link(lost, is_up=False)
    else:
        lost.stop(signal.SIGKILL)
    try:
        wait_until(lambda: all(cluster.states(n).get(lost.id) == "down" for n in (0, 1)), 12)
        made = client.create_many([ARGS] * 12, timeout=30)
        assert lost.id not in {each.info().node for each in made}
        assert cluster.states()[lost.id] == "down"
        create(job="partial")
        wait_until(lambda: len(client.job_report("partial").missing_nodes) == 1)
        for call in (
            sandbox.info,
            lambda: create(node_labels={"rack": "a"}, key=f"on-a-{fault}", replay=True),
        ):
            with pytest.raises(Unavailable, match="cannot be reached") as caught:
                call()
            assert caught.value.retryable
    finally:
        if fault == "cut":
            cluster.set_link(lost, is_up=True)
        else:
            lost.start()
        cluster.await_nodes()
    assert sandbox.read_file("/note") == b"kept"


def test_sandboxes_go_on_without_etcd_even_through_a_new_coordinator(cluster, client, create):
    with load(cluster, client):
        cluster.etcd.kill()
        try:
            cluster.coordinators[0].kill()
            cluster.coordinators[0].start()
            cluster.await_nodes()
            with cluster.client(through=0) as own, own.run_container(ARGS) as sandbox:
                assert sandbox.run_shell("echo on").stdout == "on\n"
            with pytest.raises(Unavailable, match="etcd"):
                client.create_project("not-now")
        finally:
            cluster.etcd.start()

    def is_back():
        with contextlib.suppress(DSecError):
            return client.create_project(f"back-{time.time_ns() % 10**9}")

    wait_until(is_back)
    cluster.await_nodes()


def test_a_client_that_dies_takes_its_command_with_it(cluster, create):
    sandbox = create()
    with ThreadPoolExecutor() as pool, cluster.client() as other:
        pool.submit(other.attach(sandbox.id).exec, ["sleep", "900"])
        wait_until(lambda: sandbox.stats().processes)
    wait_until(lambda: not sandbox.stats().processes)


@pytest.mark.slow
def test_calls_wait_for_a_node_as_long_as_the_coordinator_is_told(scratch, storage, importer):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage], 1, serve_options=["--wait-for-node=60"])
        stack.enter_context(cluster.entered())
        sandbox = stack.enter_context(stack.enter_context(cluster.client()).run_container(ARGS))
        cluster.nodes[0].stop(signal.SIGKILL)
        call = stack.enter_context(ThreadPoolExecutor()).submit(sandbox.run_shell, "echo back")
        time.sleep(13)  # By default the call would have failed by now.
        cluster.nodes[0].start()
        assert call.result().stdout == "back\n"
