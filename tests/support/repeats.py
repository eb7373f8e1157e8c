"""Requests that a test sends more than once."""

import os

from libdsec import wire
from libdsec.errors import error_from_wire
from libdsec.sync import _run


class Request:
    """One request, which can be sent again as the SDK would after a lost reply."""

    def __init__(self, operation, **arguments):
        self.operation, self.id, self._arguments = operation, os.urandom(16), arguments
        self.may_be_sent_again = False
        """Whether its last error asked for that."""

    def send(self, client, *offsets):
        link = client._async._link
        connection = link.acquire()
        try:
            call = connection.begin(self.operation, self.id, self._arguments, *offsets)
            _run(connection.flush())
            kind = None
            while kind not in (wire.REPLY, wire.ERROR):
                kind, body = _run(connection.receive(call))
        finally:
            link.release(connection)
        if kind == wire.ERROR:
            self.may_be_sent_again = "again" in body
            raise error_from_wire(body)
        return body

    def repeat(self, client):
        return self.send(client, [0, 0, 0])
