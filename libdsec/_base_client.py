"""The part of the client that connects, and lists. It imports little, so `dsecctl ps` is quick."""

from __future__ import annotations

import builtins
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from libdsec import wire
from libdsec._endpoints import GREETING_TIMEOUT_S, endpoint_of, to_address
from libdsec._inputs import local_path, plain
from libdsec._requester import Requester
from libdsec._transport import Transport
from libdsec.errors import InvalidArgument
from libdsec.protocol import operations
from libdsec.results import NodeInfo, SandboxInfo, from_wire

if TYPE_CHECKING:
    from libdsec._embedded import EmbeddedDaemon, StrPath


class BaseClient:
    """Opens and closes the connection to a node or a cluster. `DSecClient` adds all other calls."""

    def __init__(
        self,
        address: StrPath | None = None,
        *,
        reconnect_timeout: float = 60,
        token: str | None = None,
        ca_file: StrPath | None = None,
        transport: Transport | None = None,
    ) -> None:
        """Prepare a client, which connects on `open`.

        If the node goes away, calls wait `reconnect_timeout` seconds for it to come back.
        `transport` is for `libdsec.sync`, which gives a blocking one.
        """
        reconnect_timeout = plain(reconnect_timeout)
        if not isinstance(reconnect_timeout, int | float) or not reconnect_timeout >= 0:
            raise InvalidArgument(f"reconnect_timeout must be seconds, not {reconnect_timeout!r}")
        self._reconnect_timeout = reconnect_timeout
        self.address = to_address(address or os.environ.get("DSEC_ADDRESS") or wire.DEFAULT_SOCKET)
        if not isinstance(token, str | None):
            raise InvalidArgument(f"token must be text, not {type(token).__name__}")
        self._token = os.environ.get("DSEC_TOKEN") if token is None else token
        self._ca_file = local_path("ca_file", ca_file or os.environ.get("DSEC_CA_FILE", ""))
        if transport is None:
            from libdsec._async_transport import AsyncTransport

            transport = AsyncTransport()
        self._transport = transport
        self._requester = Requester(self._transport)
        self._daemon: EmbeddedDaemon | None = None

    @classmethod
    def embedded(
        cls,
        *,
        config: StrPath | None = None,
        state_dir: StrPath | None = None,
        store: StrPath | None = None,
        transport: Transport | None = None,
    ) -> Self:
        """Return a client with a private daemon, which starts on `open` and ends on `close`.

        The daemon takes its sandboxes with it, and shares the host's images. `config`, `state_dir`
        and `store` are the options of `dsecd`.
        """
        from libdsec._embedded import EmbeddedDaemon

        client = cls(transport=transport)
        client._daemon = EmbeddedDaemon(config=config, state_dir=state_dir, store=store)
        return client

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the client. A copy of an open embedded one uses its daemon without owning it."""
        return vars(self) | {"_daemon": None if self._transport.is_open else self._daemon}

    async def open(self) -> Self:
        if self._transport.is_open:
            return self
        try:
            if self._daemon is not None:
                self.address = await self._transport.blocking(self._daemon.start)
            self._transport.endpoint = endpoint_of(self.address, self._token, self._ca_file)
            self._transport.is_open = True
            self._transport.is_in_worker = self.address == wire.WORKER_ADDRESS
            await self._requester.call(operations.NODE_INFO, {}, timeout=GREETING_TIMEOUT_S)
            self._transport.reconnect_timeout = 0 if self._daemon else self._reconnect_timeout
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self) -> None:
        """End the calls in flight. Sandboxes live on, unless the daemon is embedded."""
        was_open = self._transport.is_open
        self._transport.is_open = False
        self._transport.reconnect_timeout = 0
        self._transport.close()
        if was_open and self._transport.endpoint.is_remote:
            await self._transport.shielded(self._transport.blocking(self._transport.endpoint.close))
        if self._daemon is not None:
            await self._transport.shielded(self._transport.blocking(self._daemon.stop))

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def node_info(self) -> NodeInfo:
        return await self._requester.call(operations.NODE_INFO, {})

    async def list(
        self,
        *,
        job: str | None = None,
        labels: Mapping[str, str] | None = None,
        include_ended: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """Return the sandboxes that are in this job and have all these labels, oldest first."""
        arguments = {"job": job, "labels": labels, "include_ended": include_ended}
        infos = (
            from_wire(SandboxInfo, row)
            for row in await self._requester.rows(operations.LIST, arguments)
        )
        return sorted(infos, key=lambda info: info.created_at)
