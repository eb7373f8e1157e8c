"""Kills launchers at random moments, while they start containers and executors."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import DSecFnCallArgs, Unavailable
from support.nodes import wait_until

MOST_LAUNCHERS_OF_A_SHARD = 8


def start_a_container(node):
    node.run().stop()


def start_an_executor(node):
    assert node.client.run_fncall(DSecFnCallArgs("debian", "exit 3", "bash")).exit_code == 3
    time.sleep(0.02)  # The executor ends meanwhile, so the next call needs a new one.


def keep_killing_launchers(node, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(random.uniform(0, 0.02))
        node.kill_launchers()


@pytest.mark.parametrize("start", [start_a_container, start_an_executor])
def test_killed_launchers_cause_only_retryable_errors_and_leave_nothing(new_node, start):
    node = new_node(fncall_idle_s=0.01)

    def count_children_at_rest():
        footprint = wait_until(lambda: not (found := node.footprint())["files"] and found)
        return len(footprint["children"])

    def start_on_each_launcher():
        for _ in range(MOST_LAUNCHERS_OF_A_SHARD):
            start(node)

    start_on_each_launcher()
    before = count_children_at_rest()
    with ThreadPoolExecutor() as pool:
        killing = pool.submit(keep_killing_launchers, node, seconds=6)
        while not killing.done():
            with contextlib.suppress(Unavailable):
                start(node)
        killing.result()
    start_on_each_launcher()
    wait_until(lambda: count_children_at_rest() <= before)
