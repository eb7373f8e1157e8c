"""Tests the queue of function calls, the size of the executor pools, and the node's own faults."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import libdsec
from libdsec import DSecFnCallArgs, NoCapacity, Unavailable
from support.nodes import (
    SLOWNESS,
    children,
    free_address,
    named,
    text_or_nothing,
    wait_until,
)


def python(code, **args):
    return DSecFnCallArgs("debian", code, **args)


def executors(node):
    return [
        pid for pid in children(node.pid) if text_or_nothing(f"/proc/{pid}/comm") == "executor\n"
    ]


@pytest.mark.timeout(600)
def test_many_at_once_all_come_back_right(node, request):
    count = 10_000 if request.config.getoption("thorough") else 500

    async def main():
        async with libdsec.DSecClient(node.address) as client:
            calls = (
                client.run_fncall(python("print(input())", stdin=str(n))) for n in range(count)
            )
            return await asyncio.gather(*calls)

    assert [each.stdout for each in asyncio.run(main())] == [f"{n}\n" for n in range(count)]


def test_waiting_is_no_part_of_the_time_limit(client):
    args = python("import time; time.sleep(0.3)", timeout=1.5)
    assert {each.exit_code for each in client.run_fncall_batch(args, [None] * 14)} == {0}


async def call_briefly(client):
    """Make a call that gives up soon, but not while the node is still looking up its image."""
    for timeout in (0.1, 1, 5):
        try:
            return await client.run_fncall(python("", queue_timeout=timeout * SLOWNESS))
        except Unavailable as error:
            if "the timeout passed while" not in str(error):
                raise
    raise AssertionError("the call never reached the queue")


def test_a_call_can_give_up_waiting_and_a_cancelled_one_ends(node):
    async def main():
        async with libdsec.DSecClient(node.address) as client:
            args = DSecFnCallArgs("debian", "sleep 99", "bash", timeout=99)
            hogs = [asyncio.ensure_future(client.run_fncall(args)) for _ in range(4)]
            await asyncio.to_thread(wait_until, lambda: len(named(node, "sleep")) == 2)
            await asyncio.to_thread(wait_until, lambda: node.metric("dsec_fncalls_waiting") == 2)
            with pytest.raises(NoCapacity, match="queue_timeout"):
                await call_briefly(client)
            assert node.metric("dsec_fncalls_waiting") == 2
            for each in hogs:
                each.cancel()
            await asyncio.wait(hogs)
            assert (await client.run_fncall(python("exit(3)", queue_timeout=20))).exit_code == 3

    asyncio.run(main())
    wait_until(lambda: not named(node, "sleep"))


def test_pools_follow_the_demand(new_node):
    node = new_node(fncall_slots=3)
    for _ in range(5):
        node.client.run_fncall(python(""))
    assert len(executors(node)) == 1
    node.client.run_fncall_batch(python("import time; time.sleep(0.1)"), [None] * 9)
    assert len(executors(node)) == 3


def test_idle_executors_end_and_leave_nothing(new_node):
    node = new_node(fncall_slots=3, fncall_idle_s=1, metrics_address=free_address())
    node.client.run_fncall(python(""))
    wait_until(lambda: not node.metric("dsec_fncall_lanes"))
    before = node.footprint()
    node.client.run_fncall_batch(python("import time; time.sleep(0.1)"), [None] * 9)
    wait_until(lambda: node.footprint() == before)


def test_an_executors_death_does_not_reach_the_caller(new_node):
    node = new_node()
    args = DSecFnCallArgs("debian", "sleep $(cat); echo whole", "bash", stdin="0")
    node.client.run_fncall(args)
    os.kill(*executors(node), signal.SIGKILL)
    args.stdin = "900"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(node.client.run_fncall, args)
        first_try = wait_until(lambda: {*named(node, "sleep")})
        os.kill(*executors(node), signal.SIGKILL)
        [sleep] = wait_until(lambda: {*named(node, "sleep")} - first_try)
        os.kill(int(sleep), signal.SIGKILL)  # This lets the next try finish.
    assert running.result().stdout == "whole\n"


HOLD_THE_LOCK = """import os, select, socket, threading, time
stream = int(input())
reading_end = os.open(f"/proc/self/fd/{stream}", os.O_RDONLY)
source, sender = socket.socketpair()
def forward():
    while True:
        os.splice(source.fileno(), stream, 1)
for _ in range(4):
    threading.Thread(target=forward).start()
times_unread = 0
while times_unread < 5:
    if not times_unread:
        sender.send(b"x")
    time.sleep(0.01)
    times_unread = times_unread + 1 if select.select([reading_end], [], [], 0)[0] else 0
os.sched_getaffinity(0)
os.write(3 - stream, b"held")
open("/proc/self/comm", "w").write("holding")"""


def test_a_splice_that_waits_with_an_output_locked_times_out(client):
    """Its threads pass bytes on until one lies unread, behind a splice that waits for the next."""
    args = python(HOLD_THE_LOCK, timeout=2 * SLOWNESS**0.5)
    first, second = client.run_fncall_batch(args, ["1", "2"])
    assert (first.outcome, {*first.stdout}, first.stderr) == ("timed_out", {"x"}, "held")
    assert (second.outcome, second.stdout, {*second.stderr}) == ("timed_out", "held", {"x"})


def test_an_executor_can_die_while_its_call_has_an_output_locked(new_node):
    node = new_node()
    with ThreadPoolExecutor() as pool:
        args = python(HOLD_THE_LOCK, stdin="1", timeout=60 * SLOWNESS)
        running = pool.submit(node.client.run_fncall, args)
        first_try = wait_until(lambda: {*named(node, "holding")})
        os.kill(*executors(node), signal.SIGKILL)
        [holder] = wait_until(lambda: {*named(node, "holding")} - first_try)
        os.kill(int(holder), signal.SIGKILL)  # This ends the next try.
    assert (running.result().outcome, running.result().stderr) == ("signaled", "held")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_batch_spans_a_restart(new_node, number):
    node = new_node(fncall_slots=1)
    code = "read text; [ $text != c ] || sleep 900; printf $text"
    files = {"large": bytes(6 << 20)}
    args = DSecFnCallArgs("debian", code, "bash", files=files, timeout=60 * SLOWNESS)
    with libdsec.sync.DSecClient(node.address) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.run_fncall_batch, args, [*"abcde"])
        first_try = wait_until(lambda: {*named(node, "sleep")})
        node.restart(number)
        [sleep] = wait_until(lambda: {*named(node, "sleep")} - first_try)
        os.kill(int(sleep), signal.SIGKILL)  # This lets the batch go on.
        assert [each.stdout for each in running.result()] == [*"abcde"]


def test_a_draining_node_refuses_calls(new_node):
    (client := new_node().client).drain()
    with pytest.raises(NoCapacity, match="draining"):
        client.run_fncall(python(""))


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_only_itself(new_node):
    node = new_node()

    def held_mib():
        return int(text_or_nothing(f"/proc/{node.pid}/status").split("VmHWM:")[1].split()[0]) >> 10

    async def main():
        async with libdsec.DSecClient(node.address) as client:
            args = python("print('x' * (15 << 20))")
            calls = asyncio.gather(*(client.run_fncall(args) for _ in range(60)))
            await asyncio.sleep(0.05)
            assert node.client.run_fncall(python("exit(3)")).exit_code == 3  # it blocks this loop
            assert held_mib() < 700
            assert {len(each.stdout_bytes) for each in await calls} == {(15 << 20) + 1}

    asyncio.run(main())
