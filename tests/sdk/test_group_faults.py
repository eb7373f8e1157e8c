"""Faults of the platform in a compose file's services, while they start and afterwards."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from libdsec import Unavailable
from libdsec.adapters._compose import services_of
from libdsec.adapters._group import Group
from support import broken_upstream
from support.broken_upstream import RULES, USE_IT
from support.nodes import aether_of, wait_until

pytestmark = pytest.mark.anyio

IDLE = {"image": "debian", "command": "sleep infinity"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def node(start_node):
    with broken_upstream.services() as services, start_node(services=services) as node:
        yield node


@pytest.fixture
def started(node, tmp_path, monkeypatch):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)

    @contextlib.asynccontextmanager
    async def started(**services):
        group = Group(services_of({"services": services}, tmp_path, {}))
        await group.start(RULES, {})
        try:
            yield group
        finally:
            await group.stop()

    yield started
    assert node.client.list() == []


def on_the_first_try(command):
    return {"test": f"test -e /tried || {{ touch /tried; {command}; }}"}


async def test_a_stalled_try_of_a_health_check_is_one_failed_try(node, started):
    def stall_the_first_try():
        wait_until(lambda: [*node.state.glob("containers/sandboxes/*/upper/tried")])
        [info] = node.client.list()
        os.kill(aether := aether_of(node, info), signal.SIGSTOP)
        time.sleep(2)
        Path(f"/proc/{aether}/root/dev/shm/go").touch()
        os.kill(aether, signal.SIGCONT)

    check = on_the_first_try("until [ -e /dev/shm/go ]; do sleep 0.05; done")
    server = {"image": "debian", "command": "python3 -m http.server", "healthcheck": check}
    with ThreadPoolExecutor() as pool:
        stalling = pool.submit(stall_the_first_try)
        async with started(web=server) as group:
            stalling.result()
            assert (await group.sandboxes["web"].info()).platform_faults
            await group.check()


@pytest.mark.slow
async def test_a_fault_that_cost_a_try_is_excused_and_its_next_occurrence_is_not(node, started):
    async with started(a=IDLE | {"healthcheck": on_the_first_try(USE_IT)}) as group:
        assert (await group.sandboxes["a"].info()).platform_faults
        await group.check()
        with pytest.raises(Unavailable):
            await group.sandboxes["a"].run_shell(USE_IT)
        with pytest.raises(Unavailable, match="touched the service 'a'"):
            await group.check()


@pytest.mark.parametrize(
    "service",
    [
        # Its health check cannot know that its setup has been spoilt.
        {
            "command": ["sh", "-c", f"{USE_IT}; touch /up; exec sleep infinity"],
            "healthcheck": {"test": "test -e /up"},
        },
        {"command": ["sh", "-c", f"{USE_IT}; exit 1"], "healthcheck": {"test": "false"}},
        {"healthcheck": {"test": f"{USE_IT}; false", "interval": "10ms", "retries": 1}},
    ],
    ids=["its setup is spoilt", "it ends", "no try passes"],
)
async def test_a_start_that_a_fault_has_spoilt_is_retryable(started, service):
    with pytest.raises(Unavailable, match="upstream"):
        async with started(a=IDLE | service):
            pass


async def test_a_fault_in_a_service_that_has_been_stopped_still_counts(started):
    async with started(a=IDLE, b=IDLE) as group:
        with pytest.raises(Unavailable):
            await group.sandboxes["b"].run_shell(USE_IT)
        await group.stop_service("b")
        with pytest.raises(Unavailable, match="touched the service 'b'"):
            await group.stop(check=True)
