"""A worker's one connection to a node, which carries the calls of all the worker's clients."""

from collections.abc import Callable
from typing import Any, Protocol

import msgpack
import trio

from dsec.cluster.peer import Peer, WriteBatcher
from libdsec import wire
from libdsec.errors import Unavailable, error_from_wire

NO_REQUEST_ID = bytes(16)
"""The id of a request of the coordinator's own that is safe to do twice."""
_MAX_CALL_NUMBER = (1 << 32) - 1
_LOST = "the connection to its node was lost"


class NodeLost(Unavailable):
    """A failure that may soon pass, so that the SDK is told to send the request again."""


def make_preface(
    project: str,
    headroom: list[float] | None = None,
    may_refuse: bool = False,
    claim: object = None,
) -> object:
    """Return the body of the PREFACE frame, which goes before each request of a client's.

    It tells the node whose request follows, what is left of that project's quotas, whether a full
    node is to refuse the request or to queue it, and which claim to keep a copy of.
    """
    return (project, headroom, may_refuse, claim)


class Listener(Protocol):
    """Whatever receives the frames of one call to a node. A `Route` is one."""

    def from_node(self, kind: int, body: memoryview) -> None: ...
    def on_node_lost(self) -> None: ...


class _CallbackListener:
    """Calls a function with the reply, or with None if the call fails or the node is lost."""

    __slots__ = ("_on_reply",)

    def __init__(self, on_reply: Callable[[Any], None]) -> None:
        self._on_reply = on_reply

    def from_node(self, kind: int, body: memoryview) -> None:
        self._on_reply(msgpack.unpackb(body) if kind == wire.REPLY else None)

    def on_node_lost(self) -> None:
        self._on_reply(None)


class _CollectingListener:
    """Collects a call's output and its answer, for a task that waits on `done`."""

    def __init__(self, peer: Peer) -> None:
        self.done = trio.Event()
        self.number = 0
        self.output = bytearray()
        self.reply: Any = None
        self.error: Exception | None = None
        self._peer = peer

    def from_node(self, kind: int, body: memoryview) -> None:
        value = msgpack.unpackb(body)
        if kind == wire.DATA:
            stream, data = value
            self.output += data
            self._peer.send(wire.CREDIT, self.number, (stream, len(data)))
        elif kind == wire.REPLY:
            self.reply = value
            self.done.set()
        elif kind == wire.ERROR:
            self.error = error_from_wire(value)
            self.done.set()

    def on_node_lost(self) -> None:
        self.error = NodeLost(_LOST)
        self.done.set()


class Upstream:
    """Numbers the calls on a connection to a node, and hands each frame to its call's listener.

    The node keeps the answer to a client's call until it is acknowledged, so that the client can
    get it through another coordinator if this one dies. `Watcher` opens and reads the connection.
    """

    def __init__(self, peer: Peer, writes: WriteBatcher) -> None:
        self.peer = peer
        self.node_id: str | None = None
        """The id in the node's HELLO, once that has come."""
        self._writes = writes
        self._listeners: dict[int, Listener] = {}
        self._client_calls: set[int] = set()
        self._unacknowledged: list[int] = []
        self._last_number = 0
        peer.send(wire.HELLO, 0, {"versions": [wire.VERSION]})

    @property
    def in_flight(self) -> int:
        """How many calls of clients the node has yet to answer."""
        return len(self._client_calls)

    def begin(self, listener: Listener, request: wire.Buffer, preface: object = None) -> int:
        """Send a packed request, and return its call number. Only a client's has a preface."""
        self._acknowledge()
        self._last_number = number = self._last_number % _MAX_CALL_NUMBER + 1
        self._listeners[number] = listener
        if preface:
            self._client_calls.add(number)
            self.peer.send(wire.PREFACE, number, preface)
        self.peer.pass_on(wire.REQUEST, number, request)
        return number

    def _acknowledge(self) -> None:
        while self._unacknowledged:
            self.peer.send(wire.ACK, 0, self._unacknowledged[: wire.MAX_ITEMS])
            del self._unacknowledged[: wire.MAX_ITEMS]

    def on_frame(self, kind: int, number: int, body: memoryview) -> None:
        """Hand a frame from the node to its call's listener."""
        if kind == wire.REPLY or kind == wire.ERROR:
            listener = self._listeners.pop(number, None)
            if number in self._client_calls:
                self._client_calls.remove(number)
                if not self._unacknowledged:
                    self._writes.defer(self._acknowledge)
                self._unacknowledged.append(number)
        else:
            listener = self._listeners.get(number)
        if listener:
            listener.from_node(kind, body)
        elif kind == wire.HELLO:
            self.node_id = msgpack.unpackb(body)["node"]

    def close(self) -> None:
        """Reset the connection, and tell every call in flight that its node is lost."""
        self.peer.close(reset=True)
        while self._listeners:
            _, listener = self._listeners.popitem()
            listener.on_node_lost()
        self._writes.flush()

    def ask(self, service: str, arguments: object, on_reply: Callable[[Any], None]) -> None:
        """Call one of the node's services with no task. `on_reply` gets None if the call fails."""
        self.begin(_CallbackListener(on_reply), msgpack.packb((service, NO_REQUEST_ID, arguments)))

    async def call(self, request: object, preface: object = None) -> tuple[Any, bytearray]:
        """Send a request, and return its reply and output. Raise the node's error, or NodeLost."""
        if not self.peer.is_open:
            raise NodeLost(_LOST)
        listener = _CollectingListener(self.peer)
        listener.number = self.begin(listener, msgpack.packb(request), preface)
        self._writes.flush()
        try:
            await listener.done.wait()
        finally:
            if not listener.done.is_set():
                self.peer.send(wire.DROP, listener.number, None)
                self._writes.flush()
        if listener.error:
            raise listener.error
        return listener.reply, listener.output
