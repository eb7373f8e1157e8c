"""The gateway, package upstreams and the host's resolver as sources of outages."""

from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes.sandbox import Sandbox


class NetworkSource:
    """Says when the node's network failed a sandbox that has a link, or kept it waiting.

    The network records only what has touched that sandbox: `dsecd/gateway/waits.py` judges its
    requests to upstreams and the resolver, and `dsecd/network/absences.py` the gateway itself.
    """

    def __init__(self, network: Network) -> None:
        self._network = network

    async def outages(self, sandbox: Sandbox, since: float) -> list[Outage]:
        """Return the sandbox's network outages since that moment.

        This waits for a probe if one of the sandbox's requests has failed or is slow.
        """
        if not sandbox.setup.slot:
            return []
        outages = []
        for entry in await self._network.outages(sandbox, since):
            effect = Effect.SLOW if entry.is_delay else Effect.FAILED
            outages.append(Outage(entry.part, entry.cause, entry.start, entry.end, effect))
        return outages
