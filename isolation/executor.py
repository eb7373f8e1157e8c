"""An executor is a container that runs function calls in turn. `_native/executor/` is its PID 1."""

import contextlib
import os
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import trio

from dsec.dsecd.common.stream import Stream
from dsec.isolation.backend import Limits
from dsec.isolation.cgroup_host import UNIFIED, Cgroup
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.executor_machine import Machine, files_of
from dsec.isolation.process_tree import ProcessTree, is_stopped
from libdsec.wire import Buffer

_REQUEST, _FILE = struct.Struct("=9Q6I"), struct.Struct("=QII")
_REPLY, _SIZE = struct.Struct("=13Q4I"), struct.Struct("=q")
MAX_FETCHED_BYTES = 256 << 20
_WATCH_INTERVAL_S = 0.5


class ExecutorEnded(Exception):
    pass


class File(NamedTuple):
    content: bytes
    mode: int = 0o644


class Job(NamedTuple):
    argv: Sequence[bytes]
    """Empty for a warm parent, which runs `main.py`."""
    wall_s: float
    cpu_s: float
    max_output_bytes: int
    memory_bytes: int = 0
    stack_bytes: int = 0
    files: Mapping[bytes, File] = {}
    stdin: bytes = b""
    paths: Sequence[bytes] = ()
    awaits_empty: bool = False
    """So that no process of its still holds a GPU when the answer comes."""


class Report(NamedTuple):
    started_ns: int
    duration_ns: int
    cpu_ns: int
    stalled_ns: int
    memory_stalled_ns: int
    io_stalled_ns: int
    peak_kib: int
    oom_kills: int
    is_truncated: bool
    ending: int
    wait_status: int
    exec_error: int
    was_starved: int
    stdout: bytes
    stderr: bytes
    files: dict[bytes, bytes]


def _words(words: Sequence[bytes]) -> bytes:
    return b"\0".join([*words, b""])


def _encode(
    job: Job, variables: Sequence[bytes], machine: Machine, machine_files: Mapping[bytes, File]
) -> list[Buffer]:
    lists = (_words(job.argv), _words(job.paths), _words(variables))
    most = job.max_output_bytes
    numbers = (int(job.wall_s * 1e9), int(job.cpu_s * 1e9), most - most // 2, most // 2)
    sizes = (
        job.stack_bytes,
        len(job.stdin),
        MAX_FETCHED_BYTES,
        job.awaits_empty,
        machine.memory_bytes,
        *map(len, lists),
        machine.cpus,
        len(machine_files),
        len(job.files),
    )
    pieces: list[Buffer] = [_REQUEST.pack(*numbers, *sizes), *lists]
    for name, (content, mode) in (*machine_files.items(), *job.files.items()):
        pieces += (_FILE.pack(len(content), len(name) + 1, mode) + name + b"\0", content)
    return [*pieces, job.stdin]


def _decode(data: Buffer, paths: Sequence[bytes]) -> Report:
    numbers = _REPLY.unpack_from(data)
    _, *times, total_1, total_2, kept_1, kept_2 = numbers[:-4]
    at = _REPLY.size + kept_1 + kept_2
    outputs = (bytes(data[_REPLY.size : at - kept_2]), bytes(data[at - kept_2 : at]))
    files = {}
    for path in paths:
        (size,), at = _SIZE.unpack_from(data, at), at + _SIZE.size
        if size >= 0:
            files[path], at = bytes(data[at : at + size]), at + size
    is_truncated = kept_1 + kept_2 < total_1 + total_2
    return Report._make((*times, is_truncated, *numbers[-4:], *outputs, files))


class Executor(ProcessTree):
    __slots__ = ("_machine", "_memory_bytes", "_most_pids", "_stream")

    def __init__(
        self, stream: Stream, folder: str, cgroups: CgroupTree, cgroup: str, limits: Limits
    ) -> None:
        super().__init__(folder, cgroups, cgroup)
        self._stream, self._memory_bytes, self._most_pids = stream, limits.memory_bytes, limits.pids
        self._machine: Machine | None = None

    def _request(self, job: Job, variables: Sequence[bytes] = ()) -> list[Buffer]:
        """Encode the job. The files that describe its machine go along only if they change."""
        machine, files = Machine.for_limit(job.memory_bytes), {}
        if machine != self._machine:
            texts = files_of(machine, self._cgroups.version, self._most_pids)
            files = {name.encode(): File(text.encode()) for name, text in texts.items()}
            self._machine = machine
        return _encode(job, variables, machine, files)

    async def _receive(self) -> Buffer:
        """A stopped executor counts as ended, since it no longer watches its call."""
        while True:
            with trio.move_on_after(_WATCH_INTERVAL_S):
                return await self._stream.receive()
            if is_stopped(self.pid):
                raise ExecutorEnded

    async def _exchange(self, pieces: list[Buffer], paths: Sequence[bytes]) -> Report:
        self._stream.send(*pieces)
        data = bytearray()
        while len(data) < _REPLY.size or len(data) < _REPLY.size + _SIZE.unpack_from(data)[0]:
            if not (more := await self._receive()):
                raise ExecutorEnded
            data += more
        return _decode(memoryview(data), paths)

    async def start_fork_server(self, job: Job, user: str, variables: Mapping[str, str]) -> Report:
        """The job's `paths` are those to mask, and its `memory_bytes` are only shown."""
        texts = [user, *map("=".join, variables.items())]
        return await self._exchange(self._request(job, [*map(os.fsencode, texts)]), ())

    async def run(self, job: Job, parents_bytes: int) -> Report:
        """The parent shares the call's cgroup, since moving a process is slow on v2."""
        if (size := job.memory_bytes + parents_bytes) != self._memory_bytes:
            self._cgroups.set_memory_limit(self._cgroup, size, is_more=size > self._memory_bytes)
            self._memory_bytes = size
        return await self._exchange(self._request(job), job.paths)

    def processes(self) -> list[int]:
        """The host's ids of the parent and of the call's processes."""
        return self._cgroups.processes(self._cgroup)

    def set_held(self, held: bool) -> None:
        """Freeze or thaw the call and its parent. The call's clock goes on."""
        with contextlib.suppress(OSError):  # it may be gone by now
            Cgroup(self.cgroup(UNIFIED) / "calls").freeze = held

    def kill(self) -> None:
        self._stream.close()
        with contextlib.suppress(OSError):  # its cgroup may be going already
            super().kill()
