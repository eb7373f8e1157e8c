"""Lets one of the daemon's processes call the methods of an object in another.

A caller holds either the object itself or a proxy of it, and does not need to know which. So a node
with one shard runs the same code as one with many, and pays nothing for the processes it lacks.

Through a proxy, an `async` method is a request with an answer, and is cancelled with its caller. A
plain method is a notice: it returns None at once, and is run in the order of sending. An argument
that is a function, such as a report of progress, is called back in the same way. All other
arguments and results are pickled, which is safe since both ends are the same program and both root.
"""

import contextlib
import inspect
import itertools
import logging
import pickle
import socket
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import trio

from dsec.dsecd.common.stream import Stream
from libdsec.errors import DSecError, Unavailable

log = logging.getLogger("dsec.shards")

T = TypeVar("T")

_LENGTH = struct.Struct("=I")
_REQUEST, _NOTICE, _CANCEL, _RESULT, _ERROR, _CALLBACK = range(6)


class PeerGone(Unavailable):
    """The other process has gone before it answered."""


class _Callback(NamedTuple):
    """Stands for the function that is a request's argument at this position."""

    position: int


@dataclass
class _Pending:
    arguments: tuple[Any, ...]
    answered: trio.Event = field(default_factory=trio.Event)
    kind: int = _ERROR
    outcome: Any = None


class Link:
    """One end of the socket between two processes. Each end can call the other's objects."""

    def __init__(self, connected: socket.socket, nursery: trio.Nursery) -> None:
        self._stream = Stream(connected, nursery)
        self._objects: dict[str, object] = {}
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._running: dict[int, trio.CancelScope] = {}
        self._has_ended = False

    def offer(self, objects: Mapping[type, object]) -> None:
        """Let the other end call these objects. It names each by the class that is its key."""
        self._objects |= {kind.__name__: each for kind, each in objects.items()}

    def _send(self, *message: object) -> None:
        data = pickle.dumps(message)
        self._stream.send(_LENGTH.pack(len(data)), data)

    def notify(self, target: str, method: str, arguments: tuple[Any, ...]) -> None:
        if not self._has_ended:
            self._send(_NOTICE, 0, (target, method, arguments))

    async def call(self, target: str, method: str, arguments: tuple[Any, ...]) -> Any:
        if self._has_ended:
            raise PeerGone("a process of the daemon has died")
        number = next(self._numbers)
        sent = [_Callback(at) if callable(each) else each for at, each in enumerate(arguments)]
        self._send(_REQUEST, number, (target, method, sent))
        self._pending[number] = pending = _Pending(arguments)
        try:
            await pending.answered.wait()
        finally:
            del self._pending[number]
            if not pending.answered.is_set():
                self._send(_CANCEL, number, None)
        if pending.kind == _ERROR:
            raise pending.outcome
        return pending.outcome

    async def serve(self) -> None:
        """Answer the other end, and deliver its answers, until it has gone."""
        received = bytearray()
        try:
            async with trio.open_nursery() as nursery:
                while data := await self._stream.receive():
                    received += data
                    while len(received) >= _LENGTH.size:
                        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
                        if len(received) < end:
                            break
                        self._handle(nursery, *pickle.loads(received[_LENGTH.size : end]))
                        del received[:end]
                nursery.cancel_scope.cancel()
        finally:
            self._has_ended = True
            self._stream.close()
            for pending in self._pending.values():
                if not pending.answered.is_set():
                    pending.outcome = PeerGone("a process of the daemon has died")
                    pending.answered.set()

    def _handle(self, nursery: trio.Nursery, kind: int, number: int, body: Any) -> None:
        if kind == _REQUEST:
            self._running[number] = trio.CancelScope()
            nursery.start_soon(self._answer, number, *body)
        elif kind == _NOTICE:
            target, method, arguments = body
            getattr(self._objects[target], method)(*arguments)
        elif kind == _CANCEL:
            if scope := self._running.get(number):
                scope.cancel()
        elif pending := self._pending.get(number):  # Otherwise it has been cancelled.
            if kind == _CALLBACK:
                position, arguments = body
                pending.arguments[position](*arguments)
            else:
                pending.kind, pending.outcome = kind, body
                pending.answered.set()

    async def _answer(self, number: int, target: str, method: str, sent: list[Any]) -> None:
        def calling_back(position: int) -> Callable[..., None]:
            return lambda *arguments: self._send(_CALLBACK, number, (position, arguments))

        arguments = [calling_back(x.position) if isinstance(x, _Callback) else x for x in sent]
        try:
            with self._running[number]:
                result = await getattr(self._objects[target], method)(*arguments)
                self._send(_RESULT, number, result)
        except (DSecError, OSError) as error:
            self._send(_ERROR, number, error)
        except Exception as error:
            log.exception("request crashed", extra={"operation": f"{target}.{method}"})
            self._send(_ERROR, number, Unavailable(f"the node failed in {method}: {error!r}"))
        finally:
            del self._running[number]


class RenewedLink:
    """A link to a process that is replaced when it dies.

    A request waits for the successor, and is sent again if it was not answered. So it must be safe
    to repeat. A notice that no process is there to take is dropped.
    """

    def __init__(self) -> None:
        self.current: Link | None = None
        self._failure: str | None = None
        self._changed = trio.Event()

    def renew(self, link: Link) -> None:
        self.current = link
        self._set_failure(None)

    def give_up(self, cause: str) -> None:
        """Have requests raise Unavailable with that cause, until the link is renewed."""
        self._set_failure(cause)

    def _set_failure(self, cause: str | None) -> None:
        self._failure = cause
        self._changed.set()
        self._changed = trio.Event()

    def notify(self, target: str, method: str, arguments: tuple[Any, ...]) -> None:
        if self.current:
            self.current.notify(target, method, arguments)

    async def call(self, target: str, method: str, arguments: tuple[Any, ...]) -> Any:
        while self._failure is None:
            changed = self._changed
            with contextlib.suppress(PeerGone):
                if self.current:
                    return await self.current.call(target, method, arguments)
            await changed.wait()
        raise Unavailable(self._failure)


class LinkWithStandIn:
    """A view of a `RenewedLink` whose requests wait for no successor. `stand_in` answers them."""

    def __init__(self, link: RenewedLink, stand_in: object) -> None:
        self._link = link
        self._stand_in = stand_in
        self.notify = link.notify

    async def call(self, target: str, method: str, arguments: tuple[Any, ...]) -> Any:
        with contextlib.suppress(PeerGone):
            if self._link.current:
                return await self._link.current.call(target, method, arguments)
        return await getattr(self._stand_in, method)(*arguments)


AnyLink = Link | RenewedLink | LinkWithStandIn


class _Proxy:
    def __init__(self, kind: type, link: AnyLink) -> None:
        self._kind = kind
        self._link = link

    def __getattr__(self, method: str) -> Callable[..., Any]:
        is_request = inspect.iscoroutinefunction(getattr(self._kind, method))
        send = self._link.call if is_request else self._link.notify
        return lambda *arguments: send(self._kind.__name__, method, arguments)


def proxy(kind: type[T], link: AnyLink) -> T:
    """Return a stand-in for the other end's object of that class. Pass it no keyword arguments."""
    return cast("T", _Proxy(kind, link))
