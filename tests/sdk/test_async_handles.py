"""Sessions, streams, trees and ports under asyncio and trio, with cancellation."""

import os

import anyio
import pytest

from libdsec import DSecClient

pytestmark = pytest.mark.anyio


@pytest.fixture
async def box(node, sandbox):
    async with DSecClient(node.address) as client:
        yield await client.attach(sandbox.id)


async def test_cancelling_a_sessions_command_keeps_the_session(box):
    async with await box.session() as session:
        with anyio.CancelScope() as scope:
            await session.run_shell(
                "x=1; echo; sleep 900; x=2", on_output=lambda *_: scope.cancel()
            )
        assert (await session.run_shell("echo $x; pgrep sleep")).stdout == "1\n"


async def test_cancelling_a_wait_or_a_read_loses_nothing(box):
    async with await box.spawn(["cat"]) as process:
        for call in (process.wait, process.stdout.read):
            with anyio.move_on_after(0.05):
                await call()
        await process.write("a\nb")
        await process.close_stdin()
        assert [line async for line in process.stdout.lines()] == ["a\n", "b"]


async def test_an_unread_stream_holds_up_nothing_on_its_connection(box):
    data = os.urandom(30 << 20)
    await box.spawn(["yes"], lossless=True)
    deaf, cat = await box.spawn(["sleep", "900"]), await box.spawn(["cat"], lossless=True)

    async def feed():
        await cat.write(data)
        await cat.close_stdin()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(deaf.write, data)
        tasks.start_soon(feed)
        assert b"".join([piece async for piece in cat.stdout]) == data
        tasks.cancel_scope.cancel()


async def test_cancelled_copies_leave_the_old_files(box, tmp_path):
    await box.run_shell("truncate -s 8G /sparse; echo old >/tmp/file")
    (tmp_path / "file").write_text("old")
    with (tmp_path / "sparse").open("wb") as sparse:
        sparse.truncate(8 << 30)
    with anyio.move_on_after(0.1):
        await box.download("/sparse", tmp_path / "file")
    with anyio.move_on_after(0.1):
        await box.upload(tmp_path / "sparse", "/tmp/file")
    assert (await box.run_shell("ls -A /tmp; cat /tmp/file")).stdout == "file\nold\n"
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "file").read_text()) == (
        ["file", "sparse"],
        "old",
    )


async def test_a_port(box):
    server = await box.spawn(["python3", "-um", "http.server", "80"])
    await server.stdout.readline()
    async with await box.connect(80) as connection:
        assert (await box.http("HEAD", 80, "/etc/passwd")).status == 200
        await connection.write("GET /etc/hostname HTTP/1.0\r\n\r\n")
        assert b"".join([data async for data in connection]).endswith(
            f"{(await box.info()).hostname}\n".encode()
        )


async def test_a_cancelled_start_leaves_nothing(box):
    for step in range(60):
        for start in (lambda: box.spawn(["sleep", "900"]), box.session):
            handle = None
            with anyio.move_on_after(step / 10_000):
                handle = await start()
            if handle:
                await handle.close()
    with anyio.fail_after(30):
        while (await box.stats(disk=False)).processes:
            await anyio.sleep(0.01)


async def test_cancelled_writes_do_not_pile_up(box):
    process = await box.spawn(["sh", "-c", "until [ -e /go ]; do sleep .05; done; wc -c"])
    for _ in range(20):
        with anyio.move_on_after(0.02):
            await process.write(bytes(200_000))
    await box.write_file("/go", "")
    await process.close_stdin()
    assert int((await process.wait()).stdout) < 400_000


async def test_two_tasks_share_a_stream(box):
    process = await box.spawn(["sh", "-c", "echo one; sleep .1; echo two"])
    pieces = []

    async def read():
        pieces.append(await process.stdout.read())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read)
        tasks.start_soon(read)
    assert b"".join(pieces) == b"one\ntwo\n"
