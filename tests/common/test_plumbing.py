"""The small mechanisms of `dsecd.common`: threads, task groups and files."""

import socket
import threading

import pytest
import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.tasks import in_background, task_group
from dsec.tools.harness.ports import reserve_ports
from libdsec import Unavailable
from libdsec.atomic_files import replace_file


@pytest.fixture
def no_threads(monkeypatch):
    """Make the interpreter itself fail to start threads, by asking for stacks that cannot fit."""
    monkeypatch.setattr(trio._core._thread_cache.THREAD_CACHE, "_idle_workers", {})
    usual = threading.stack_size(1 << 60)
    yield
    threading.stack_size(usual)


def test_without_threads_work_is_unavailable_and_cleanup_still_runs(no_threads):
    with pytest.raises(Unavailable, match="thread"):
        trio.run(run_blocking, int)
    assert trio.run(run_cleanup, threading.get_ident) == threading.get_ident()


@pytest.mark.parametrize("run", [run_blocking, run_cleanup])
def test_a_runtime_error_of_the_work_itself_passes(run):
    calls = []

    def work():
        calls.append(1)
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        trio.run(run, work)
    assert len(calls) == 1


def test_a_task_group_raises_its_first_error_and_logs_the_others(caplog):
    async def fail_when_cancelled():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError("second")

    async def main():
        async with task_group() as nursery:
            nursery.start_soon(fail_when_cancelled)
            async with trio.open_nursery():
                raise ValueError("first")

    with pytest.raises(ValueError, match="first"):
        trio.run(main)
    assert [record.cause for record in caplog.records] == ["KeyError"]


def test_background_work_ends_with_its_block_and_lets_a_cancellation_pass():
    async def main():
        async with in_background(trio.sleep_forever):
            pass
        with trio.move_on_after(0) as scope:
            async with in_background(trio.sleep_forever):
                await trio.sleep_forever()
        return scope.cancelled_caught

    assert trio.run(main)


def test_a_replacement_that_fails_leaves_no_draft(tmp_path):
    replace_file(tmp_path / "file", "old")
    replace_file(tmp_path / "file", b"new", durable=False, is_shared=True)
    assert (tmp_path / "file").read_text() == "new"
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError):
        replace_file(tmp_path / "taken", "text")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "taken"]


def test_reserved_ports_are_free_for_a_server_and_for_nothing_else():
    first = reserve_ports(2)
    for address in (("127.0.0.1", first), ("127.0.0.1", first + 1)):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address):
            socket.create_connection(address).close()
