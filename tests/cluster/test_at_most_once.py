"""A request that changes something is done at most once, whatever is lost or restarted."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from libdsec import Unavailable, wire
from libdsec.errors import error_from_wire
from libdsec.sync import DSecClient, _run
from support.clusters import HUB
from support.nodes import wait_until
from support.relays import LossyRelay

pytestmark = pytest.mark.timeout(240)


class Request:
    """One request, which can be sent again as the SDK would after a lost reply."""

    def __init__(self, operation, **arguments):
        self._body = (operation, os.urandom(16), arguments)

    def send(self, client, *offsets):
        link = client._async._link
        connection = link.acquire()
        try:
            call = connection.begin(*self._body, *offsets)
            _run(connection.flush())
            kind = None
            while kind not in (wire.REPLY, wire.ERROR):
                kind, body = _run(connection.receive(call))
        finally:
            link.release(connection)
        if kind == wire.ERROR:
            raise error_from_wire(body)
        return body

    def repeat(self, client):
        return self.send(client, [0, 0, 0])


def relay_to_coordinator(cluster, node, folder):
    listener = socket.create_server((HUB, 0))
    address = f"tls://{HUB}:{listener.getsockname()[1]}"
    return address, LossyRelay(listener, lambda: socket.create_connection((HUB, 7440)))


def relay_to_node(cluster, node, folder):
    """As when a node's socket is forwarded by ssh."""

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(node.socket))
        return connection

    listener = socket.create_server(str(folder / "relay"), family=socket.AF_UNIX)
    return f"unix://{folder}/relay", LossyRelay(listener, connect)


@pytest.mark.parametrize("relay_to", [relay_to_coordinator, relay_to_node])
def test_a_command_whose_reply_is_lost_does_not_run_again_after_a_restart(
    cluster, client, create, scratch, relay_to
):
    sandbox = create()
    node = cluster.node_of(sandbox)
    address, relay = relay_to(cluster, node, scratch())
    _, token, ca_file = cluster.variables.values()
    with (
        ThreadPoolExecutor() as pool,
        contextlib.closing(relay),
        DSecClient(address, token=token, ca_file=ca_file) as unlucky,
    ):
        handle = unlucky.attach(sandbox.id)
        relay.is_losing = True
        running = pool.submit(handle.run_shell, "echo ran >>/n")
        wait_until(lambda: any(step.result for step in client.trajectory(sandbox.id)))
        client.list_nodes()  # By its end, the coordinator has acknowledged the reply.
        assert sandbox.read_file("/n") == b"ran\n"
        node.restart()
        cluster.await_nodes()
        relay.restore()
        with pytest.raises(Unavailable, match="not run again"):
            running.result()
    assert sandbox.read_file("/n") == b"ran\n"
