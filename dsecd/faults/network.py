"""The gateway, package upstreams and the host's resolver as sources of outages."""

import time

from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandbox import Sandbox


class NetworkSource:
    """Says when the node's network failed a sandbox that has a link."""

    def __init__(self, network: Network) -> None:
        self._network = network

    async def outages(self, sandbox: Sandbox, since: float) -> list[Outage]:
        if not sandbox.setup.slot:
            return []
        now = time.monotonic()
        cause = await self._network.blame(sandbox, since, now)
        return [Outage("gateway", cause, since, now)] if cause else []
