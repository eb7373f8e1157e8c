"""A change of rules, or a sandbox's end, may cut a connection between any two of its steps.

The gateway's own code serves real connections here, on loopback and in the test's event loop, so
that a test can choose the step.
"""

import contextlib
import os
import socket

import pytest
import trio

from dsec.dsecd.core.tally import Tally
from dsec.dsecd.gateway import connections, liveness, pumps
from dsec.dsecd.gateway.host import Host
from dsec.dsecd.gateway.lookups import Lookups
from dsec.dsecd.gateway.outage_log import OutageLog
from dsec.dsecd.gateway.sandboxes import Facilities, SandboxState, SandboxTable
from dsec.dsecd.gateway.services.serving import Services
from dsec.dsecd.gateway.upstream_proxy import Proxies
from dsec.isolation.network import addresses
from dsec.isolation.network.rules import parse_rules

SLOT = 1
STEPS = 30
REPEATS = 8
"""Trio runs the tasks that are ready in a random order, so each step is tried several times."""


@pytest.fixture
def sandboxes(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    shared_memory = liveness.create()
    facilities = Facilities(
        host=Host(),
        lookups=Lookups(),
        proxies=Proxies(resolves_names=False, takes_all_ports=False),
        outages=OutageLog(tmp_path, "gateway"),
        liveness=liveness.attach(shared_memory),
        start_task=None,
    )
    os.close(shared_memory)
    table = SandboxTable(max_flows=100, take_offer=None)
    table.by_slot[SLOT] = SandboxState("sandbox", SLOT, Tally(print), facilities)
    yield table
    facilities.host._routes.close()


async def take_steps(count):
    for _ in range(count):
        await trio.lowlevel.checkpoint()


async def cut_after(steps, sandboxes, other_rules, first_bytes):
    """Serve one connection, cut it after some steps, and return whether it had reached the server.

    The gateway dials the address that the client has dialled, so one listener plays both parts.
    """
    sandbox = sandboxes.by_slot[SLOT]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        sandbox.rules = parse_rules({f"{host}:{port}": True, **other_rules})
        with socket.create_connection((host, port), timeout=30) as client:
            client.sendall(first_bytes)
            inner = trio.socket.from_stdlib_socket(listener.accept()[0])
            source = addresses.of_slot(SLOT)[0]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(connections.serve, sandboxes, Services(0), inner, source)
                with trio.fail_after(30):
                    while not sandbox.flows:
                        await take_steps(1)
                await take_steps(steps)
                [flow] = sandbox.flows
                flow.cut()
                with pytest.raises(ConnectionResetError):
                    client.recv(1)
        assert not sandbox.flows
        listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            listener.accept()[0].close()
            return True
        return False


@pytest.mark.parametrize(
    ("other_rules", "first_bytes"),
    [
        pytest.param({}, b"hello", id="unread"),
        pytest.param({"closed.test": False}, b"", id="silent"),
        pytest.param({"closed.test": False}, b"hello", id="other-protocol"),
        pytest.param({"closed.test": False}, b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n", id="http"),
    ],
)
def test_a_connection_ends_cleanly_at_whichever_step_it_is_cut(sandboxes, other_rules, first_bytes):
    async def main():
        has_reached_server = False
        for steps in range(STEPS):
            for _ in range(REPEATS):
                has_reached_server |= await cut_after(steps, sandboxes, other_rules, first_bytes)
        assert has_reached_server

    trio.run(main)


def test_a_large_answer_ends_cleanly_if_it_is_cut_while_a_thread_sends_it():
    async def send(target):
        with pytest.raises((trio.ClosedResourceError, trio.BrokenResourceError)):
            await pumps.send_all(target, memoryview(bytes(16 << 20)))

    async def main():
        for steps in range(STEPS):
            target, reader = trio.socket.socketpair()
            with target, reader:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(send, target)
                    await take_steps(steps)
                    pumps.stop(target)
                    target.close()

    trio.run(main)
