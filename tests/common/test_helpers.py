"""The mechanisms that helper processes share: the dispatcher, the job pool and the HTTP server."""

import os
import socket

import pytest
import trio

from dsec.dsecd.common.job_pool import JobPool
from dsec.dsecd.common.service import Service
from dsec.dsecd.common.service_main import Dispatcher, accept_forever
from dsec.dsecd.common.tasks import in_background, task_group
from libdsec import NotFound, Unavailable, Unsupported, wire
from libdsec.http_server import HttpConnection, HttpResponse

WORKER = """
import os, time
from dsec.dsecd.common.job_main import serve_jobs
from libdsec import NotFound

def run(job):
    if job == "fail":
        raise NotFound("no such thing")
    if job == "die":
        os._exit(3)
    if job == "hang":
        time.sleep(60)
    return [os.getpid(), os.environ.get("AWS_SECRET_ACCESS_KEY")]

serve_jobs(run, is_spent=lambda: False)
"""


def test_a_worker_is_reused_until_a_job_is_left_unfinished(tmp_path, monkeypatch):
    (tmp_path / "a_worker.py").write_text(WORKER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")

    async def main():
        async def run(job):
            async with pool.borrow() as worker:
                await worker.submit(job)
                return await worker.result()

        async with task_group() as nursery:
            pool = JobPool("the worker", "a_worker", nursery)
            pid, credential = await run("work")
            assert credential is None
            with pytest.raises(NotFound, match="no such thing"):
                await run("fail")
            assert await run("work") == [pid, None]
            with trio.move_on_after(0.1):
                await run("hang")
            assert not os.path.exists(f"/proc/{pid}")
            with pytest.raises(Unavailable, match="the worker exited with 3"):
                await run("die")
            nursery.cancel_scope.cancel()

    trio.run(main)


def test_a_service_survives_its_handlers_and_holds_a_stream_until_it_is_closed(tmp_path):
    service = Service(
        name="it", module="", version=1, socket_path=tmp_path / "socket", mounts=tmp_path
    )
    released = trio.Event()

    async def divide(by):
        return 6 // by

    async def hold(channel):
        try:
            await channel.send(wire.REPLY, {"version": 2})
            await trio.sleep_forever()
        finally:
            released.set()

    async def call(operation, **arguments):
        async with service.request(operation, arguments) as reply:
            return reply

    async def main(listener):
        dispatcher = Dispatcher(calls={"divide": divide}, streams={"attach": hold})
        async with in_background(accept_forever, listener, dispatcher.serve_connection):
            with pytest.raises(Unavailable, match="ZeroDivisionError"):
                await call("divide", by=0)
            with pytest.raises(Unsupported, match="multiply"):
                await call("multiply")
            assert await call("divide", by=2) == 3
            with pytest.raises(Unsupported, match="newer release"):
                await service.attach(lambda about, channel: None, timeout_s=30)
            await released.wait()

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(service.socket_path))
        listener.listen()
        trio.run(main, listener)


def test_requests_that_arrive_byte_by_byte_are_answered_on_one_connection():
    first = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"
    unread = bytearray(first + b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\n")
    sent = bytearray()

    async def receive():
        return bytes([unread.pop(0)]) if unread else b""

    async def send(data):
        sent.extend(data)

    async def main():
        connection = HttpConnection(receive)
        while await connection.read_head():
            body = await connection.read_body()
            await HttpResponse(connection, send).send_whole(200, [], body or b"no")
            assert connection.keep_alive()

    trio.run(main)
    head = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n"
    assert sent == head + b"hi" + head
