"""A worker's one connection to a node. It carries the calls of all its clients."""

from collections.abc import Callable
from typing import Any, Protocol

import msgpack
import trio

from dsec.cluster.peer import Peer, Writes
from libdsec import wire
from libdsec.errors import Unavailable, error_from_wire

_NO_ID = bytes(16)
_MOST_NUMBER = (1 << 32) - 1
_LOST = "the connection to its node was lost"


class NodeLost(Unavailable):
    pass


class Listener(Protocol):
    def from_node(self, kind: int, body: memoryview) -> None: ...
    def lose_node(self) -> None: ...


class _Question:
    """The reply, or None if there is none to be had."""

    __slots__ = ("_then",)

    def __init__(self, then: Callable[[Any], None]) -> None:
        self._then = then

    def from_node(self, kind: int, body: memoryview) -> None:
        self._then(msgpack.unpackb(body) if kind == wire.REPLY else None)

    def lose_node(self) -> None:
        self._then(None)


class _Awaited:
    def __init__(self, upstream: "Upstream") -> None:
        self.done, self.number = trio.Event(), 0
        self.output = bytearray()
        self.reply: Any = None
        self.error: Exception | None = None
        self._upstream = upstream

    def from_node(self, kind: int, body: memoryview) -> None:
        value = msgpack.unpackb(body)
        if kind == wire.DATA:
            self.output += value[1]
            self._upstream.peer.send(wire.CREDIT, self.number, (value[0], len(value[1])))
        elif kind == wire.REPLY:
            self.reply = value
            self.done.set()
        elif kind == wire.ERROR:
            self.error = error_from_wire(value)
            self.done.set()

    def lose_node(self) -> None:
        self.error = NodeLost(_LOST)
        self.done.set()


class Upstream:
    def __init__(self, peer: Peer, writes: Writes) -> None:
        self.peer, self._writes = peer, writes
        self.node_id: str | None = None
        """As its HELLO says."""
        self._listeners: dict[int, Listener] = {}
        self._relayed: set[int] = set()
        self._answered: list[int] = []
        self._number = 0
        peer.send(wire.HELLO, 0, {"versions": [wire.VERSION]})

    @property
    def in_flight(self) -> int:
        return len(self._relayed)

    def begin(self, listener: Listener, request: wire.Buffer, preface: object = None) -> int:
        """A client's request has a preface, which says whose it is."""
        self._acknowledge()
        self._number = number = self._number % _MOST_NUMBER + 1
        self._listeners[number] = listener
        if preface:
            self._relayed.add(number)
            self.peer.send(wire.PREFACE, number, preface)
        self.peer.pass_on(wire.REQUEST, number, request)
        return number

    def _acknowledge(self) -> None:
        while self._answered:
            self.peer.send(wire.ACK, 0, self._answered[: wire.MAX_ITEMS])
            del self._answered[: wire.MAX_ITEMS]

    def take(self, kind: int, number: int, body: memoryview) -> None:
        if kind == wire.REPLY or kind == wire.ERROR:
            listener = self._listeners.pop(number, None)
            if number in self._relayed:
                self._relayed.remove(number)
                if not self._answered:
                    self._writes.in_a_while(self._acknowledge)
                self._answered.append(number)
        else:
            listener = self._listeners.get(number)
        if listener:
            listener.from_node(kind, body)
        elif kind == wire.HELLO:
            self.node_id = msgpack.unpackb(body)["node"]

    def close(self) -> None:
        self.peer.close(at_once=True)
        while self._listeners:
            self._listeners.popitem()[1].lose_node()
        self._writes.flush()

    def ask(self, service: str, arguments: object, then: Callable[[Any], None]) -> None:
        self.begin(_Question(then), msgpack.packb((service, _NO_ID, arguments)))

    async def call(self, request: object, preface: object = None) -> tuple[Any, bytearray]:
        """The reply, and the output. It raises the node's error, or NodeLost."""
        if not self.peer.is_open:
            raise NodeLost(_LOST)
        awaited = _Awaited(self)
        awaited.number = self.begin(awaited, msgpack.packb(request), preface)
        self._writes.flush()
        try:
            await awaited.done.wait()
        finally:
            if not awaited.done.is_set():
                self.peer.send(wire.DROP, awaited.number, None)
                self._writes.flush()
        if awaited.error:
            raise awaited.error
        return awaited.reply, awaited.output
