"""Simulated nodes, all in one process, for measuring a coordinator.

They speak the protocol of real nodes, and run nothing. The arguments are the nodes' directories.
"""

import hashlib
import json
import socket
import sys
from pathlib import Path
from typing import Any

import trio

from dsec.cluster.peer import Peer, WriteBatcher, unpack
from libdsec import sockets, tls, wire

CAPACITY = 3200


class _SimulatedNode:
    """A node that accepts every create, and reports how many it has had."""

    def __init__(self, directory: Path, *, has_image: bool) -> None:
        self._settings = json.loads((directory / "node.json").read_text())
        self._id = hashlib.sha256(self._settings["address"].encode()).hexdigest()[:12]
        self._ca_file = directory / "ca.pem"
        self._key_file = directory / "node.pem"
        self._has_image = has_image
        self._sandboxes = 0

    def _status(self) -> dict[str, Any]:
        count = self._sandboxes
        return {
            "abilities": {
                "backends": ["container"],
                "gpus": 0,
                "labels": {},
                "capacity": CAPACITY,
                "run": b"",
            },
            "usage": {"default": [count, 0, 4096 * count, count]},
            "is_draining": False,
            "memory_used": 0,
            "cleaning": 0,
            "calls_waiting": 0,
            "warm": ["default debian"] if self._has_image else [],
            "warm_hash": 0,
        }

    def _answer(self, operation: str, request_id: bytes, arguments: dict[str, Any]) -> object:
        if operation == "create":
            self._sandboxes += 1
            self._has_image = True
            return request_id[:10].hex() + self._id
        if operation == "claim":  # Every claim wins.
            return [(node_id, attempt) for _, node_id, attempt, _ in arguments["claims"]]
        if operation == "status":
            return self._status()
        return []

    async def _serve(self, connected: socket.socket, writes: WriteBatcher) -> None:
        def on_frame(kind: int, number: int, body: memoryview) -> None:
            if kind == wire.HELLO:
                peer.send(wire.HELLO, 0, {"version": wire.VERSION, "node": self._id})
            elif kind == wire.REQUEST:
                operation, request_id, arguments = unpack(body)[:3]
                peer.send(wire.REPLY, number, self._answer(operation, request_id, arguments))

        tls.tune(connected)
        cipher = tls.Cipher(tls.context(self._ca_file, self._key_file, is_server=True), None)
        await cipher.await_handshake(connected)
        peer = Peer(connected, cipher, writes)
        peer.read_buffered(on_frame)
        while await peer.read(on_frame):
            pass

    async def run(self, writes: WriteBatcher, dial_limiter: trio.CapacityLimiter) -> None:
        """Announce the node to the coordinator, and serve its workers, for ever."""
        listener = tls.listen(sockets.place_of(self._settings["listen"]))
        writes.nursery.start_soon(self._keep_announcing, writes, dial_limiter)
        while True:
            await trio.lowlevel.wait_readable(listener)
            connected, _ = listener.accept()
            writes.nursery.start_soon(self._serve, connected, writes)

    async def _keep_announcing(
        self, writes: WriteBatcher, dial_limiter: trio.CapacityLimiter
    ) -> None:
        coordinator = sockets.place_of(self._settings["coordinators"][0])
        tls_context = tls.context(self._ca_file, self._key_file)
        connected, cipher = await trio.to_thread.run_sync(
            tls.dial, coordinator, tls_context, limiter=dial_limiter
        )
        connected.setblocking(False)
        peer = Peer(connected, cipher, writes)
        peer.send(wire.HELLO, 0, {"versions": [wire.VERSION]})
        request = ("announce", bytes(16), {"node": self._id, "address": self._settings["address"]})
        while True:
            peer.send(wire.REQUEST, 1, request)
            writes.flush()
            await peer.read(lambda kind, number, body: None)
            await trio.sleep(2)


async def _main() -> None:
    async with trio.open_nursery() as nursery:
        writes = WriteBatcher(nursery)
        dial_limiter = trio.CapacityLimiter(2)
        for number, directory in enumerate(sys.argv[1:]):
            # A tenth start with the image, which tempts the coordinator to overload them.
            node = _SimulatedNode(Path(directory), has_image=number % 10 == 0)
            nursery.start_soon(node.run, writes, dial_limiter)


if __name__ == "__main__":
    trio.run(_main)
