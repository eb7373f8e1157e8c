"""Published ports: listeners on this machine's loopback, whose connections lead to a sandbox."""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import anyio
from anyio.abc import Listener, SocketAttribute, SocketStream, TaskGroup

from libdsec.errors import DSecError
from libdsec.http_server import HttpError
from libdsec.local_sockets import Caller
from libdsec.port_relay import relay
from libdsec.sandbox import Sandbox
from libdsec.sockets import is_loopback

MAX_PORTS = 256
_FIRST_UNPRIVILEGED = 1024
_ANY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_RETRY_S = 0.1


class Binding(NamedTuple):
    """A port of a container, and where it is published. A `host_port` of 0 means any."""

    port: int
    host: str
    host_port: int


def _binding(name: str, given: Mapping[str, Any]) -> Binding:
    found = re.fullmatch(r"([0-9]{1,5})(/tcp)?", name)
    if not found:
        raise HttpError(501, f"DSec publishes only single TCP ports, and not {name[:64]!r}")
    host = given.get("HostIp") or ""
    host = _ANY_ADDRESS.get(host, host)
    if not is_loopback(host):
        raise HttpError(501, f"DSec publishes ports only on loopback, and not on {host[:64]!r}")
    host_port = str(given.get("HostPort") or 0)
    if "-" in host_port:
        raise HttpError(501, f"DSec does not choose a port from the range {host_port[:64]!r}")
    binding = Binding(int(found[1]), host, int(host_port))
    if not (0 < binding.port < 65536 and 0 <= binding.host_port < 65536):
        raise HttpError(400, "a port's number must be from 1 to 65535")
    return binding


def bindings_of(config: Mapping[str, Any], host_config: Mapping[str, Any]) -> list[Binding]:
    """Return the ports that a container's settings ask to publish."""
    wanted = dict(host_config.get("PortBindings") or {})
    if host_config.get("PublishAllPorts"):
        wanted = dict.fromkeys(config.get("ExposedPorts") or ()) | wanted
    bindings = [_binding(name, each) for name, many in wanted.items() for each in many or [{}]]
    if len(bindings) > MAX_PORTS:
        raise HttpError(400, f"a container can publish {MAX_PORTS} ports")
    return [*dict.fromkeys(bindings)]


class Publisher:
    """Listens on one container's ports while it runs."""

    def __init__(self, sandbox: Sandbox, tasks: TaskGroup) -> None:
        self._sandbox = sandbox
        self._tasks = tasks
        self._listening: list[tuple[anyio.CancelScope, anyio.Event]] = []

    async def open(self, bindings: list[Binding], caller: Caller) -> list[Binding]:
        """Listen on all the ports or on none, and return them with the numbers that they got."""
        try:
            return [await self._open_one(each, caller) for each in bindings]
        except BaseException:
            await self.close()
            raise

    async def _open_one(self, binding: Binding, caller: Caller) -> Binding:
        if caller.uid != 0 and 0 < binding.host_port < _FIRST_UNPRIVILEGED:
            raise HttpError(403, f"only root can publish the port {binding.host_port}")
        try:
            listener = await anyio.create_tcp_listener(
                local_host=binding.host, local_port=binding.host_port
            )
        except OSError as error:
            place = f"{binding.host}:{binding.host_port}"
            raise HttpError(500, f"cannot listen on {place}: {error.strerror}".lower()) from None
        scope, closed = anyio.CancelScope(), anyio.Event()
        self._listening.append((scope, closed))
        self._tasks.start_soon(self._accept, listener, binding.port, scope, closed)
        return binding._replace(host_port=listener.extra(SocketAttribute.local_port))

    async def _accept(
        self,
        listener: Listener[SocketStream],
        port: int,
        scope: anyio.CancelScope,
        closed: anyio.Event,
    ) -> None:
        """Accept connections. Each goes on to its own end, so that no last answer is cut short."""
        try:
            async with listener:
                with scope:
                    while True:
                        try:
                            await listener.serve(functools.partial(self._carry, port), self._tasks)
                        except* (OSError, anyio.BrokenResourceError):  # No descriptor is free.
                            await anyio.sleep(_RETRY_S)
        finally:
            closed.set()

    async def _carry(self, port: int, local: SocketStream) -> None:
        async with local:
            with contextlib.suppress(OSError, DSecError):
                if (await self._sandbox.info()).state == "running":  # A connection would resume it.
                    await relay(self._sandbox, port, local)

    async def close(self) -> None:
        listening, self._listening = self._listening, []
        for scope, _ in listening:
            scope.cancel()
        with anyio.CancelScope(shield=True):
            for _, closed in listening:
                await closed.wait()
