"""The daemon's side of an executor: a container that runs function calls, one at a time.

`_native/executor/` is its PID 1, and `messages.h` there defines what the two send each other.
"""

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

_REQUEST = struct.Struct("=9Q6I")
_FILE = struct.Struct("=QII")
_REPLY = struct.Struct("=13Q4I")
_SIZE = struct.Struct("=q")
MAX_FETCHED_BYTES = 256 << 20
_WATCH_INTERVAL_S = 0.5


class ExecutorEnded(Exception):
    """The executor has died or has been stopped, so its answer will not come."""


class File(NamedTuple):
    """A file that is put in a call's working directory."""

    content: bytes
    mode: int = 0o644


class Job(NamedTuple):
    """What one call runs, with its limits, its input and the `paths` of the files to fetch."""

    argv: Sequence[bytes]
    """This is empty if the fork server is a Python, whose calls run `main.py`."""
    wall_s: float
    cpu_s: float
    max_output_bytes: int
    memory_bytes: int = 0
    stack_bytes: int = 0
    files: Mapping[bytes, File] = {}
    stdin: bytes = b""
    paths: Sequence[bytes] = ()
    awaits_empty: bool = False
    """Whether the answer waits for all the call's processes to go, so that none holds a GPU."""


class Report(NamedTuple):
    """How one call ended, what it used, and its outputs and fetched files."""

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
    """Encode a `struct executor_request` and all that follows it."""
    argv = _words(job.argv)
    paths = _words(job.paths)
    environment = _words(variables)
    tail = job.max_output_bytes // 2
    head = job.max_output_bytes - tail
    request = _REQUEST.pack(
        int(job.wall_s * 1e9),
        int(job.cpu_s * 1e9),
        head,
        tail,
        job.stack_bytes,
        len(job.stdin),
        MAX_FETCHED_BYTES,
        job.awaits_empty,
        machine.memory_bytes,
        len(argv),
        len(paths),
        len(environment),
        machine.cpus,
        len(machine_files),
        len(job.files),
    )
    pieces: list[Buffer] = [request, argv, paths, environment]
    for name, (content, mode) in (*machine_files.items(), *job.files.items()):
        pieces += (_FILE.pack(len(content), len(name) + 1, mode) + name + b"\0", content)
    return [*pieces, job.stdin]


def _decode(data: Buffer, paths: Sequence[bytes]) -> Report:
    """Decode a `struct executor_reply` and all that follows it."""
    (
        _rest_size,
        started_ns,
        duration_ns,
        cpu_ns,
        stalled_ns,
        memory_stalled_ns,
        io_stalled_ns,
        peak_kib,
        oom_kills,
        stdout_total,
        stderr_total,
        stdout_size,
        stderr_size,
        ending,
        wait_status,
        exec_error,
        was_starved,
    ) = _REPLY.unpack_from(data)
    stderr_at = _REPLY.size + stdout_size
    files_at = stderr_at + stderr_size
    return Report(
        started_ns=started_ns,
        duration_ns=duration_ns,
        cpu_ns=cpu_ns,
        stalled_ns=stalled_ns,
        memory_stalled_ns=memory_stalled_ns,
        io_stalled_ns=io_stalled_ns,
        peak_kib=peak_kib,
        oom_kills=oom_kills,
        is_truncated=stdout_size + stderr_size < stdout_total + stderr_total,
        ending=ending,
        wait_status=wait_status,
        exec_error=exec_error,
        was_starved=was_starved,
        stdout=bytes(data[_REPLY.size : stderr_at]),
        stderr=bytes(data[stderr_at:files_at]),
        files=_decode_files(data, files_at, paths),
    )


def _decode_files(data: Buffer, at: int, paths: Sequence[bytes]) -> dict[bytes, bytes]:
    """Decode the fetched files. A size of -1 stands for one that could not be fetched."""
    files = {}
    for path in paths:
        (size,) = _SIZE.unpack_from(data, at)
        at += _SIZE.size
        if size >= 0:
            files[path] = bytes(data[at : at + size])
            at += size
    return files


class Executor(ProcessTree):
    """One running executor. Call `start_fork_server` once, and then `run` for each call."""

    __slots__ = ("_machine", "_max_pids", "_memory_bytes", "_stream")

    is_aether_trusted = True
    hold_stops_timeouts = False

    def __init__(
        self, stream: Stream, directory: str, cgroups: CgroupTree, cgroup: str, limits: Limits
    ) -> None:
        super().__init__(directory, cgroups, cgroup)
        self._stream = stream
        self._memory_bytes = limits.memory_bytes
        self._max_pids = limits.pids
        self._machine: Machine | None = None

    def _request(self, job: Job, variables: Sequence[bytes] = ()) -> list[Buffer]:
        """Encode the job. The files that describe its machine go along only if they change."""
        machine = Machine.for_limit(job.memory_bytes)
        files = {}
        if machine != self._machine:
            texts = files_of(machine, self._cgroups.version, self._max_pids)
            files = {name.encode(): File(text.encode()) for name, text in texts.items()}
            self._machine = machine
        return _encode(job, variables, machine, files)

    async def _receive(self) -> Buffer:
        """Return the next bytes. A stopped executor counts as ended, since it watches no call."""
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
        """Start the process from which each call is forked.

        The job's `paths` are those to mask in /proc, and its `memory_bytes` are only shown.
        """
        texts = [user, *map("=".join, variables.items())]
        return await self._exchange(self._request(job, [*map(os.fsencode, texts)]), ())

    async def run(self, job: Job, server_bytes: int) -> Report:
        """Run one call, with the memory of the fork server, `server_bytes`, added to its limit.

        The two share a cgroup, since moving a process is slow on v2.
        """
        size = job.memory_bytes + server_bytes
        if size != self._memory_bytes:
            self._cgroups.set_memory_limit(self._cgroup, size, is_more=size > self._memory_bytes)
            self._memory_bytes = size
        return await self._exchange(self._request(job), job.paths)

    def processes(self) -> list[int]:
        """Return the host's pids of the fork server and of the call's processes."""
        return self._cgroups.processes(self._cgroup)

    def set_held(self, held: bool) -> None:
        """Freeze or thaw the call and the fork server. The call's clock goes on."""
        with contextlib.suppress(OSError):  # it may be gone by now
            Cgroup(self.cgroup(UNIFIED) / "calls").freeze = held

    def kill(self) -> None:
        self._stream.close()
        with contextlib.suppress(OSError):  # its cgroup may be going already
            super().kill()
