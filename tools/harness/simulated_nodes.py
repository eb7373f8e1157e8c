"""SIMULATED nodes, all in one process. They speak as real ones do, and run nothing."""

import hashlib
import json
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trio

from dsec.cluster.peer import Peer, Writes, unpack
from libdsec import sockets, tls, wire

CAPACITY = 3200


class _Node:
    def __init__(self, folder: Path, has_image: bool) -> None:
        self.settings = json.loads((folder / "node.json").read_text())
        self.id = hashlib.sha256(self.settings["address"].encode()).hexdigest()[:12]
        self.files = (folder / "ca.pem", folder / "node.pem")
        self._count, self._warm = 0, ["default debian"] * has_image

    def _answer(self, operation: str, request_id: bytes, arguments: dict[str, Any]) -> object:
        if operation == "create":
            self._count += 1
            self._warm = ["default debian"]
            return request_id[:10].hex() + self.id
        if operation == "claim":
            return [claim[1:3] for claim in arguments["claims"]]
        if operation != "status":
            return []
        abilities = {"backends": ["container"], "gpus": 0, "labels": {}, "capacity": CAPACITY}
        idle = {"is_draining": False, "memory_used": 0, "cleaning": 0, "calls_waiting": 0}
        usage = {"default": [self._count, 0, 4096 * self._count, self._count]}
        warm = {"warm": self._warm, "warm_hash": 0}
        return {"abilities": abilities | {"run": b""}, "usage": usage, **idle, **warm}

    async def serve(self, connected: socket.socket, writes: Writes) -> None:
        def take(kind: int, number: int, body: memoryview) -> None:
            if kind == wire.HELLO:
                peer.send(wire.HELLO, 0, {"version": wire.VERSION, "node": self.id})
            elif kind == wire.REQUEST:
                peer.send(wire.REPLY, number, self._answer(*unpack(body)[:3]))

        tls.tune(connected)
        cipher = tls.Cipher(tls.context(*self.files, is_server=True), None)
        await cipher.await_handshake(connected)
        (peer := Peer(connected, cipher, writes)).read_early(take)
        while await peer.read(take):
            pass

    async def run(self, writes: Writes, turn: trio.CapacityLimiter) -> None:
        listener = tls.listen(sockets.place_of(self.settings["listen"]))
        writes.nursery.start_soon(self._announce, writes, turn)
        while True:
            await trio.lowlevel.wait_readable(listener)
            writes.nursery.start_soon(self.serve, listener.accept()[0], writes)

    async def _announce(self, writes: Writes, turn: trio.CapacityLimiter) -> None:
        place, settings = (
            sockets.place_of(self.settings["coordinators"][0]),
            tls.context(*self.files),
        )
        connected, cipher = await trio.to_thread.run_sync(tls.dial, place, settings, limiter=turn)
        peer, arguments = Peer(connected, cipher, writes), {"node": self.id}
        connected.setblocking(False)
        peer.send(wire.HELLO, 0, {"versions": [wire.VERSION]})
        while True:
            request = ("announce", bytes(16), arguments | {"address": self.settings["address"]})
            peer.send(wire.REQUEST, 1, request)
            writes.flush()
            await peer.read(lambda kind, number, body: None)
            await trio.sleep(2)


def _nodes(folders: list[str]) -> Iterator[_Node]:
    """A tenth have the image from the start, which tempts the placement."""
    return (_Node(Path(each), number % 10 == 0) for number, each in enumerate(folders))


async def _main() -> None:
    async with trio.open_nursery() as nursery:
        writes, turn = Writes(nursery), trio.CapacityLimiter(2)
        for node in _nodes(sys.argv[1:]):
            nursery.start_soon(node.run, writes, turn)


if __name__ == "__main__":
    trio.run(_main)
