"""The async client, under asyncio and trio."""

import asyncio
import multiprocessing
import os
import socket

import anyio
import pytest

import libdsec
from libdsec import DSecClient, DSecContainerRunArgs, DSecError, InvalidArgument, NotFound, sockets
from libdsec._async_transport import AsyncConnection
from libdsec._endpoints import Line

DEBIAN = DSecContainerRunArgs("debian")


@pytest.fixture
async def client(node, monkeypatch):
    monkeypatch.setenv("DSEC_ADDRESS", node.address)
    async with DSecClient() as client:
        yield client


async def until_output(sandbox, script):
    while not (await sandbox.run_shell(script)).stdout:
        await anyio.sleep(0.02)


@pytest.mark.anyio
async def test_many_tasks_share_one_client(client):
    results = {}

    async def use(sandbox, number):
        data = os.urandom(number * 30_000)
        result = await sandbox.run_shell(f"cat; exit {number}", stdin=data)
        results[number] = (result.exit_code, result.stdout_bytes == data)

    async with (
        await client.run_container(DEBIAN, timeout=60) as sandbox,
        anyio.create_task_group() as tasks,
    ):
        for number in range(60):
            tasks.start_soon(use, sandbox, number)
    assert results == {number: (number, True) for number in range(60)}
    assert (await sandbox.info()).state == "ended"


@pytest.mark.anyio
async def test_create_many_gives_a_sandbox_or_an_error_for_each(client):
    unsendable = DSecContainerRunArgs("debian", labels={7: "x"})
    all_args = [DEBIAN, DSecContainerRunArgs("absent"), unsendable, "debian", DEBIAN]
    created = await client.create_many(all_args)
    kinds = [libdsec.Sandbox, NotFound, InvalidArgument, InvalidArgument, libdsec.Sandbox]
    assert [*map(type, created)] == kinds
    for sandbox in (created[0], created[-1]):
        await sandbox.stop()
    assert await client.create_many([]) == []


@pytest.mark.anyio
async def test_cancelling_a_call_ends_its_command_and_no_other(client):
    async with await client.run_container(DEBIAN) as sandbox, anyio.create_task_group() as others:
        others.start_soon(sandbox.run_shell, "until [ -e /go ]; do sleep .02; done")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sandbox.run_shell, "setsid sleep 901 & sleep 902")
            await until_output(sandbox, "pgrep -fx 'sleep 902'")
            tasks.cancel_scope.cancel()
        assert (await sandbox.run_shell("pgrep -f '^sleep 90'; touch /go")).stdout == ""


@pytest.mark.anyio
async def test_a_cancelled_write_leaves_the_old_file(client):
    async with await client.run_container(DEBIAN) as sandbox:
        await sandbox.write_file("/tmp/file", "old")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sandbox.write_file, "/tmp/file", bytes(1 << 30))
            await until_output(sandbox, "ls -A /tmp | grep dsec")
            tasks.cancel_scope.cancel()
        assert (await sandbox.run_shell("head -c 9 /tmp/file; ls -A /tmp")).stdout == "oldfile\n"


@pytest.mark.anyio
@pytest.mark.parametrize("delay", [0.001, 0.005, 0.05])
async def test_cancelled_creates_leave_no_sandbox(client, delay):
    with anyio.move_on_after(delay) as scope:
        await client.create_many([DSecContainerRunArgs("debian", job="cancelled")] * 300)
    assert scope.cancelled_caught
    assert await client.list(job="cancelled") == []


@pytest.mark.anyio
async def test_leaving_a_sandbox_by_cancellation_stops_it(client):
    with anyio.CancelScope() as scope:
        async with await client.run_container(DEBIAN) as sandbox:
            scope.cancel()
            await anyio.sleep_forever()
    assert (await sandbox.info()).state == "ended"


@pytest.mark.anyio
async def test_closing_the_client_wakes_its_calls(client, node):
    sandbox = await client.run_container(DEBIAN)

    async def interrupted():
        with pytest.raises(DSecError, match="closed"):
            await sandbox.run_shell("sleep 900")

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(interrupted)
        await until_output(sandbox, "pgrep -c sleep | grep 3")
        await client.close()
    with pytest.raises(InvalidArgument, match="not open"):
        await sandbox.info()
    await client.open()
    await until_output(sandbox, "pgrep sleep || echo all ended")
    await sandbox.stop()


@pytest.mark.anyio
async def test_a_client_can_be_opened_again_before_its_calls_have_woken(client):
    """A new socket gets the lowest free descriptor, and a waking call must leave that alone."""
    sandbox = await client.run_container(DEBIAN)

    async def interrupted():
        with pytest.raises(DSecError, match="closed"):
            await sandbox.run_shell("sleep 900")

    for _ in range(3):
        descriptors = len(os.listdir("/proc/self/fd"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(interrupted)
            await anyio.wait_all_tasks_blocked()
            await client.close()
            with anyio.fail_after(20):
                await client.open()
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    await sandbox.stop()


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@pytest.mark.anyio
@pytest.mark.parametrize("make_pair", [socket.socketpair, tcp_pair])
async def test_closing_wakes_a_call_whose_node_has_stopped_reading(make_pair):
    ours, theirs = make_pair()
    connection = AsyncConnection(Line(ours, sockets.Outbox(), sockets.Receiver()), None)
    call = connection.begin("write_file")
    for _ in range(64):
        connection.post_input(call, bytes(1 << 20))

    async def receive():
        with pytest.raises(DSecError, match="closed"):
            await connection.receive(call)

    with theirs, anyio.fail_after(20):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connection.flush)
            tasks.start_soon(receive)
            await anyio.wait_all_tasks_blocked()
            connection.close()
    assert ours.fileno() == -1


def test_creates_that_are_cancelled_twice_leave_no_sandbox(node):
    async def main():
        async with DSecClient(node.address) as client:
            all_args = [DSecContainerRunArgs("debian", job="twice")] * 300
            task = asyncio.create_task(client.create_many(all_args))
            while not await client.list(job="twice"):
                pass
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled() and await client.list(job="twice") == []

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_connection_of_its_own(node):
    client = asyncio.run(DSecClient(node.address).open())
    handle = asyncio.run(client.run_container(DEBIAN))

    def work(name):
        for _ in range(30):
            assert asyncio.run(handle.exec(["echo", name])).stdout == f"{name}\n"

    child = multiprocessing.get_context("fork").Process(target=work, args=["child"])
    child.start()
    work("parent")
    child.join()
    asyncio.run(handle.stop())
    asyncio.run(client.close())
    assert child.exitcode == 0


@pytest.mark.anyio
async def test_input_can_come_from_a_pipe_as_it_is_written(client):
    reader, writer = os.pipe()
    async with await client.run_container(DEBIAN) as sandbox:
        with open(reader, "rb") as stdin, open(writer, "wb", buffering=0) as answers:
            result = await sandbox.run_shell(
                "echo question; read answer; exit $answer",
                stdin=stdin,
                on_output=lambda stream, data: answers.write(b"42\n"),
            )
    assert result.exit_code == 42


def test_asyncios_own_cancellation_and_a_second_event_loop(node):
    client = DSecClient(node.address)
    asyncio.run(client.open())
    sandbox = asyncio.run(client.run_container(DEBIAN))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(sandbox.run_shell("sleep 900"), 0.5))
    assert asyncio.run(sandbox.exec(["pgrep", "sleep"])).exit_code == 1
    asyncio.run(sandbox.stop())
    asyncio.run(client.close())


@pytest.mark.anyio
async def test_embedded(embedded_config):
    async with DSecClient.embedded(config=embedded_config) as client:
        pid = (await client.node_info()).pid
        sandbox = await client.run_container(DEBIAN)
        assert (await sandbox.run_shell("echo hello")).stdout == "hello\n"
    assert not os.path.exists(f"/proc/{pid}")
