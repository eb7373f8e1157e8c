"""The client without `await`. It is safe to share among threads, and to use after a fork."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from typing import Any, AnyStr, Concatenate, ParamSpec, Self, TypeVar

import libdsec
from libdsec._blocking_transport import BlockingTransport, run
from libdsec._embedded import StrPath
from libdsec.args import RunArgs
from libdsec.errors import DSecError
from libdsec.model_calls import ModelCall, Reply
from libdsec.rollout import RolloutResult, serve_one_at_a_time
from libdsec.streams import Pieces

__all__ = [
    "DSecClient",
    "OutputStream",
    "PortConnection",
    "Process",
    "Rollout",
    "Sandbox",
    "Session",
]

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Return the blocking form of an async method."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(method(self._async, *args, **kwargs))

    return call


def _wrapping(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], wrapper: Callable[[T], W]
) -> Callable[Concatenate[Any, P], W]:
    """Return the blocking form of an async method whose result is a handle, for `wrapper`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrapper(run(method(self._async, *args, **kwargs)))

    return call


def _iterate(pieces: Pieces[AnyStr]) -> Iterator[AnyStr]:
    """Return a blocking iterator. Unlike a generator, it can go on after an error."""
    return itertools.takewhile(bool, iter(lambda: run(pieces.read()), None))


class _Handle:
    """A blocking handle. Leaving `with` does what leaving the async handle's block does."""

    def __init__(self, handle: Any) -> None:
        self._async = handle

    def __repr__(self) -> str:
        return repr(self._async)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        run(self._async.__aexit__(*exception))


class OutputStream:
    """The blocking form of `libdsec.OutputStream`."""

    def __init__(self, stream: libdsec.OutputStream) -> None:
        self._async = stream

    @property
    def offset(self) -> int:
        return self._async.offset

    @property
    def missed(self) -> int:
        return self._async.missed

    def __iter__(self) -> Iterator[bytes]:
        return _iterate(aiter(self._async))

    def text(self) -> Iterator[str]:
        return _iterate(self._async.text())

    def lines(self) -> Iterator[str]:
        return _iterate(self._async.lines())

    read = _blocking(libdsec.OutputStream.read)
    readline = _blocking(libdsec.OutputStream.readline)


class Process(_Handle):
    """The blocking form of `libdsec.Process`."""

    def __init__(self, process: libdsec.Process) -> None:
        super().__init__(process)
        self.id = process.id
        self.pid = process.pid
        self.stdout = OutputStream(process.stdout)
        self.stderr = OutputStream(process.stderr)

    write = _blocking(libdsec.Process.write)
    close_stdin = _blocking(libdsec.Process.close_stdin)
    wait = _blocking(libdsec.Process.wait)
    send_signal = _blocking(libdsec.Process.send_signal)
    kill = _blocking(libdsec.Process.kill)
    hang_up = _blocking(libdsec.Process.hang_up)
    resize = _blocking(libdsec.Process.resize)
    close = _blocking(libdsec.Process.close)


class Session(_Handle):
    """The blocking form of `libdsec.Session`."""

    def __init__(self, session: libdsec.Session) -> None:
        super().__init__(session)
        self.id = session.id

    run_shell = _blocking(libdsec.Session.run_shell)
    interrupt = _blocking(libdsec.Session.interrupt)
    close = _blocking(libdsec.Session.close)


class PortConnection(_Handle):
    """The blocking form of `libdsec.PortConnection`."""

    def __iter__(self) -> Iterator[bytes]:
        return _iterate(aiter(self._async))

    read = _blocking(libdsec.PortConnection.read)
    write = _blocking(libdsec.PortConnection.write)
    write_eof = _blocking(libdsec.PortConnection.write_eof)
    close = _blocking(libdsec.PortConnection.close)


class Sandbox(_Handle):
    """The blocking form of `libdsec.Sandbox`."""

    def __init__(self, sandbox: libdsec.Sandbox) -> None:
        super().__init__(sandbox)
        self.id = sandbox.id

    run_shell = _blocking(libdsec.Sandbox.run_shell)
    exec = _blocking(libdsec.Sandbox.exec)
    session = _wrapping(libdsec.Sandbox.session, Session)
    attach_session = _wrapping(libdsec.Sandbox.attach_session, Session)
    spawn = _wrapping(libdsec.Sandbox.spawn, Process)
    attach_process = _wrapping(libdsec.Sandbox.attach_process, Process)
    processes = _blocking(libdsec.Sandbox.processes)
    read_file = _blocking(libdsec.Sandbox.read_file)
    write_file = _blocking(libdsec.Sandbox.write_file)
    upload = _blocking(libdsec.Sandbox.upload)
    download = _blocking(libdsec.Sandbox.download)
    list_dir = _blocking(libdsec.Sandbox.list_dir)
    stat = _blocking(libdsec.Sandbox.stat)
    remove = _blocking(libdsec.Sandbox.remove)
    connect = _wrapping(libdsec.Sandbox.connect, PortConnection)
    http = _blocking(libdsec.Sandbox.http)
    info = _blocking(libdsec.Sandbox.info)
    stats = _blocking(libdsec.Sandbox.stats)
    pause = _blocking(libdsec.Sandbox.pause)
    resume = _blocking(libdsec.Sandbox.resume)
    pack_diff = _blocking(libdsec.Sandbox.pack_diff)
    set_network_rules = _blocking(libdsec.Sandbox.set_network_rules)
    verify = _blocking(libdsec.Sandbox.verify)
    record_reward = _blocking(libdsec.Sandbox.record_reward)
    diff = _blocking(libdsec.Sandbox.diff)
    events = _blocking(libdsec.Sandbox.events)
    save = _blocking(libdsec.Sandbox.save)
    screenshot = _blocking(libdsec.Sandbox.screenshot)
    type_text = _blocking(libdsec.Sandbox.type_text)
    press_keys = _blocking(libdsec.Sandbox.press_keys)
    point = _blocking(libdsec.Sandbox.point)
    read_console = _blocking(libdsec.Sandbox.read_console)
    write_console = _blocking(libdsec.Sandbox.write_console)
    detach = _blocking(libdsec.Sandbox.detach)
    stop = _blocking(libdsec.Sandbox.stop)

    def fork(
        self,
        count: int,
        processes: bool = False,
        *,
        timeout: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[Sandbox]:
        return [
            *map(Sandbox, run(self._async.fork(count, processes, timeout=timeout, labels=labels)))
        ]


class Rollout:
    """The blocking form of `libdsec.Rollout`."""

    def __init__(self, rollout: libdsec.Rollout) -> None:
        self._async = rollout
        self.id = rollout.id
        self.sandbox_id = rollout.sandbox_id

    def __repr__(self) -> str:
        return repr(self._async)

    def serve(self, policy: Callable[[ModelCall], Reply]) -> RolloutResult:
        """Answer the calls one at a time until the rollout ends."""
        return run(serve_one_at_a_time(self._async, policy))

    info = _blocking(libdsec.Rollout.info)
    next_call = _blocking(libdsec.Rollout.next_call)
    answer = _blocking(libdsec.Rollout.answer)
    model_calls = _blocking(libdsec.Rollout.model_calls)
    wait = _blocking(libdsec.Rollout.wait)
    stop = _blocking(libdsec.Rollout.stop)
    remove = _blocking(libdsec.Rollout.remove)
    collect = _blocking(libdsec.Rollout.collect)


class DSecClient:
    """The blocking form of `libdsec.DSecClient`."""

    def __init__(
        self,
        address: StrPath | None = None,
        *,
        reconnect_timeout: float = 60,
        token: str | None = None,
        ca_file: StrPath | None = None,
    ) -> None:
        self._async = libdsec.DSecClient(
            address,
            reconnect_timeout=reconnect_timeout,
            token=token,
            ca_file=ca_file,
            transport=BlockingTransport(),
        )

    @classmethod
    def embedded(
        cls,
        *,
        config: StrPath | None = None,
        state_dir: StrPath | None = None,
        store: StrPath | None = None,
    ) -> Self:
        client = cls()
        client._async = libdsec.DSecClient.embedded(
            config=config, state_dir=state_dir, store=store, transport=BlockingTransport()
        )
        return client

    @property
    def address(self) -> str:
        return self._async.address

    def open(self) -> Self:
        run(self._async.open())
        return self

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def create_many(
        self, list_of_args: Iterable[RunArgs], timeout: float | None = None
    ) -> builtins.list[Sandbox | DSecError]:
        created = run(self._async.create_many(list_of_args, timeout))
        return [each if isinstance(each, DSecError) else Sandbox(each) for each in created]

    run_container = _wrapping(libdsec.DSecClient.run_container, Sandbox)
    run_microvm = _wrapping(libdsec.DSecClient.run_microvm, Sandbox)
    run_vm = _wrapping(libdsec.DSecClient.run_vm, Sandbox)
    restore = _wrapping(libdsec.DSecClient.restore, Sandbox)
    attach = _wrapping(libdsec.DSecClient.attach, Sandbox)
    start_rollout = _wrapping(libdsec.DSecClient.start_rollout, Rollout)
    attach_rollout = _wrapping(libdsec.DSecClient.attach_rollout, Rollout)
    run_fncall = _blocking(libdsec.DSecClient.run_fncall)
    run_fncall_batch = _blocking(libdsec.DSecClient.run_fncall_batch)
    run_fncall_many = _blocking(libdsec.DSecClient.run_fncall_many)
    list_rollouts = _blocking(libdsec.DSecClient.list_rollouts)
    trajectory = _blocking(libdsec.DSecClient.trajectory)
    stats = _blocking(libdsec.DSecClient.stats)
    close = _blocking(libdsec.DSecClient.close)
    node_info = _blocking(libdsec.DSecClient.node_info)
    node_load = _blocking(libdsec.DSecClient.node_load)
    list_jobs = _blocking(libdsec.DSecClient.list_jobs)
    job_report = _blocking(libdsec.DSecClient.job_report)
    summaries = _blocking(libdsec.DSecClient.summaries)
    summary = _blocking(libdsec.DSecClient.summary)
    pause_job = _blocking(libdsec.DSecClient.pause_job)
    resume_job = _blocking(libdsec.DSecClient.resume_job)
    stop_job = _blocking(libdsec.DSecClient.stop_job)
    drain = _blocking(libdsec.DSecClient.drain)
    inspect = _blocking(libdsec.DSecClient.inspect)
    list = _blocking(libdsec.DSecClient.list)
    import_image = _blocking(libdsec.DSecClient.import_image)
    list_images = _blocking(libdsec.DSecClient.list_images)
    remove_image = _blocking(libdsec.DSecClient.remove_image)
    build_image = _blocking(libdsec.DSecClient.build_image)
    export_image = _blocking(libdsec.DSecClient.export_image)
    build_layer = _blocking(libdsec.DSecClient.build_layer)
    list_layers = _blocking(libdsec.DSecClient.list_layers)
    inspect_image = _blocking(libdsec.DSecClient.inspect_image)
    fetch_image = _blocking(libdsec.DSecClient.fetch_image)
    forget_prefetch = _blocking(libdsec.DSecClient.forget_prefetch)
    gc_images = _blocking(libdsec.DSecClient.gc_images)
    list_nodes = _blocking(libdsec.DSecClient.list_nodes)
    drain_node = _blocking(libdsec.DSecClient.drain_node)
    reserve_node = _blocking(libdsec.DSecClient.reserve_node)
    forget_node = _blocking(libdsec.DSecClient.forget_node)
    create_project = _blocking(libdsec.DSecClient.create_project)
    update_project = _blocking(libdsec.DSecClient.update_project)
    remove_project = _blocking(libdsec.DSecClient.remove_project)
    list_projects = _blocking(libdsec.DSecClient.list_projects)
    issue_token = _blocking(libdsec.DSecClient.issue_token)
    revoke_token = _blocking(libdsec.DSecClient.revoke_token)
    list_tokens = _blocking(libdsec.DSecClient.list_tokens)
