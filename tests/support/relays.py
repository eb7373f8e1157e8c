"""A relay between a client and a server, which can lose what the server sends."""

import contextlib
import select
import socket
import threading


class LossyRelay:
    """Passes the connections of `listener` on to those that `connect()` makes.

    While `is_losing` is set, it discards all that the server sends. `restore` then hangs up on the
    clients, as a coordinator does that is killed with a reply in its hands.
    """

    def __init__(self, listener, connect):
        self.is_losing = False
        self._listener, self._connect = listener, connect
        self._clients = []
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._clients.append(client := self._listener.accept()[0])
                self._threads.append(thread := threading.Thread(target=self._relay, args=[client]))
                thread.start()

    def _relay(self, client):
        server_has_gone = False
        with contextlib.suppress(OSError), client, self._connect() as server:
            while True:
                sources = [client] if server_has_gone else [client, server]
                for source in select.select(sources, [], [])[0]:
                    data = source.recv(1 << 16)
                    if source is server and self.is_losing:
                        server_has_gone = not data
                    elif not data:
                        return
                    else:
                        (server if source is client else client).sendall(data)

    def restore(self):
        """Hang up on every client, and stop discarding what the server sends."""
        for client in [*self._clients]:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self.is_losing = False

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._threads[0].join()
        self.restore()
        for thread in self._threads:
            thread.join()
        self._listener.close()
