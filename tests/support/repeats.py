"""Sends one request more than once, to test that it takes effect at most once."""

import os

from libdsec import wire
from libdsec._blocking_transport import run
from libdsec.errors import error_from_wire
from libdsec.protocol.shards import shard_of_request


class Request:
    """One request, which can be sent again as the SDK would after a lost reply."""

    def __init__(self, operation, **arguments):
        self.operation, self.id, self._arguments = operation, os.urandom(16), arguments
        self.may_be_sent_again = False
        """This is true if the last error asked the client to send the request again."""

    def send(self, client, *offsets):
        """Send the request and return its reply's body, or raise its error."""
        transport = client._async._transport
        shard = shard_of_request(self.operation, self.id, self._arguments, transport.shard_count)
        connection = transport.acquire(shard)
        try:
            call = connection.begin(self.operation, self.id, self._arguments, *offsets)
            run(connection.flush())
            kind = None
            while kind not in (wire.REPLY, wire.ERROR):
                kind, body = run(connection.receive(call))
        finally:
            transport.release(connection)
        if kind == wire.ERROR:
            self.may_be_sent_again = "again" in body
            raise error_from_wire(body)
        return body

    def repeat(self, client):
        """Send the request as a repeat, by a client that has received none of its streams."""
        return self.send(client, [0, 0, 0])
