"""The process that serves the clients which know nothing of shards, on a node that has several.

It connects to the shards in each such client's name, and passes frames both ways. The supervisor
starts it when the first of them comes.
"""

import contextlib
import socket
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import trio

from dsec.dsecd.common import inbox
from dsec.dsecd.common.helper_process import end_with_parent
from dsec.dsecd.common.stream import Stream
from libdsec import sockets, wire
from libdsec.errors import InvalidArgument, again, error_to_wire
from libdsec.protocol.shards import shard_of_request

_MAX_ANSWERED = 1 << 16
_MAX_REPEATED_BYTES = wire.MAX_FRAME_BYTES + 2 * wire.WINDOW_BYTES


@dataclass
class _Call:
    """A call in flight. `sent` has its frames for as long as the supervisor may redirect it."""

    shard: int | None
    sent: bytearray | None = None


class _Client:
    """One client's connection, and those to the node's processes that stand for it."""

    def __init__(self, stream: Stream, node_socket: str, shard_count: int) -> None:
        self._stream = stream
        self._node_socket = node_socket
        self._shard_count = shard_count
        self._hello: dict[str, Any] | None = None
        self._upstreams: dict[int | None, Stream] = {}
        self._calls: dict[int, _Call] = {}
        self._answered_by = OrderedDict[int, int | None]()
        """The shard of each recent call, which a CANCEL that has crossed the reply must reach."""

    async def serve(self) -> None:
        reader = wire.FrameReader()
        async with trio.open_nursery() as self._nursery:
            try:
                while data := await self._stream.receive():
                    for kind, number, body in reader.feed(data):
                        self._from_client(kind, number, body)
                    for upstream in [*self._upstreams.values()]:
                        await upstream.drain()
            except wire.ProtocolError as error:
                refusal = error_to_wire(InvalidArgument(f"protocol error: {error}"))
                self._stream.send(wire.encode(wire.ERROR, 0, refusal))
            except OSError:
                pass  # The daemon is going, and the client will ask the next one.
            self._nursery.cancel_scope.cancel()

    def _upstream(self, shard: int | None) -> Stream:
        if shard not in self._upstreams:
            assert self._hello is not None
            with contextlib.ExitStack() as on_failure:
                connected = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                with sockets.short_socket_path(self._node_socket) as path:
                    connected.connect(path)
                on_failure.pop_all()
            self._upstreams[shard] = upstream = Stream(connected, self._nursery)
            upstream.send(wire.encode(wire.HELLO, 0, self._hello | {"shard": shard}))
            self._nursery.start_soon(self._read, shard, upstream)
        return self._upstreams[shard]

    def _from_client(self, kind: int, number: int, body: Any) -> None:
        if self._hello is None:  # The supervisor has seen that this is a HELLO.
            self._hello = body
            self._upstream(None)
            return
        frame = wire.encode(kind, number, body)
        if kind == wire.REQUEST and number not in self._calls:
            operation, request_id, arguments, _ = wire.split_request(body)
            shard = shard_of_request(operation, request_id, arguments, self._shard_count)
            may_have_prefix = shard is None and ("id" in arguments or "rollout" in arguments)
            self._calls[number] = _Call(shard, bytearray() if may_have_prefix else None)

        call = self._calls.get(number)
        if call and call.sent is not None:
            call.sent += frame
            if len(call.sent) > _MAX_REPEATED_BYTES:
                raise wire.ProtocolError("input was sent without credit")
        self._upstream(call.shard if call else self._answered_by.get(number)).send(frame)

    def _from_node(self, shard: int | None, kind: int, number: int, body: Any) -> None:
        if kind == wire.HELLO and shard is not None:
            return
        if call := self._calls.get(number):
            sent, call.sent = call.sent, None
            if kind == wire.ERROR and "shard" in body and sent:
                call.shard = body["shard"]
                self._upstream(call.shard).send(bytes(sent))
                return
            if kind in (wire.REPLY, wire.ERROR):
                del self._calls[number]
                self._answered_by[number] = shard
                if len(self._answered_by) > _MAX_ANSWERED:
                    self._answered_by.popitem(last=False)
        self._stream.send(wire.encode(kind, number, body))

    async def _read(self, shard: int | None, upstream: Stream) -> None:
        """Pass on what one process sends. If a shard dies, its calls are to be sent again."""
        reader = wire.FrameReader()
        with contextlib.closing(upstream), contextlib.suppress(OSError):
            while data := await upstream.receive():
                for kind, number, body in reader.feed(data):
                    self._from_node(shard, kind, number, body)
                await self._stream.drain()
        if shard is None:
            self._nursery.cancel_scope.cancel()
            return
        del self._upstreams[shard]
        for number in [number for number, call in self._calls.items() if call.shard == shard]:
            self._from_node(shard, wire.ERROR, number, again("the sandbox's shard has restarted"))


async def _serve(inbox_fd: int, node_socket: str, shard_count: int) -> None:
    async def serve_one(connected: socket.socket) -> None:
        with contextlib.closing(Stream(connected, nursery)) as stream:
            await _Client(stream, node_socket, shard_count).serve()

    async with trio.open_nursery() as nursery:
        await inbox.receive_all(
            inbox_fd, {inbox.Peer.CLIENT: lambda each: nursery.start_soon(serve_one, each)}
        )


if __name__ == "__main__":
    parent, inbox_fd, node_socket, shard_count = sys.argv[1:]
    end_with_parent(int(parent))
    trio.run(_serve, int(inbox_fd), node_socket, int(shard_count))
