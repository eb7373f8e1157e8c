"""The store and the layer server as sources of outages."""

import time

import trio

from dsec.dsecd.faults.decision import LEAST_STALL_S
from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.faults.subject import Subject
from dsec.isolation import pressure
from dsec.isolation.cgroup_host import UNIFIED
from dsec.lazyfs.server_client import LayerServerClient, RunningServer
from dsec.lazyfs.stacks import Stack
from libdsec.errors import Unavailable

_ANSWER_TIMEOUT_S = 10
_LEAST_IO_WAIT_US = 50_000
"""A sandbox that has waited less for I/O was not held up by a stall of its layers."""
_SERVER_STALLED = "the layer server stopped answering"
_EFFECTS = {"failed": Effect.FAILED, "stalled": Effect.STALLED, "slow": Effect.SLOW}


def _has_waited_for_io(subject: Subject) -> bool:
    """Say whether its processes have waited for I/O since the last time that the answer was yes."""
    try:
        waited_us = pressure.some_us(subject.instance.cgroup(UNIFIED), "io")
    except OSError:  # the cgroup has gone, or the kernel has no pressure accounting
        return True
    if waited_us - subject.readings.io_waited_us < _LEAST_IO_WAIT_US:
        return False
    subject.readings.io_waited_us = waited_us
    return True


class LayerSource:
    """Says when reads of lazily loaded layers failed, or waited for the store or the server.

    The server knows which layer a read was for, but not which sandbox made it. So a failure counts
    for every sandbox on the layer, and a stall for those that waited for I/O.
    """

    def __init__(self, server_client: LayerServerClient) -> None:
        self._server_client = server_client

    async def outages(self, subject: Subject, since: float) -> list[Outage]:
        """Return the outages of the subject's layers, less the stalls if it waited for no I/O."""
        outages = await self.outages_of_stack(subject.stack, since)
        has_stalled = outages and any(each.effect is Effect.STALLED for each in outages)
        if has_stalled and not _has_waited_for_io(subject):
            return [each for each in outages if each.effect is not Effect.STALLED]
        return outages

    async def outages_of_stack(self, stack: Stack, since: float) -> list[Outage]:
        """Return the outages of a stack's layers since that moment.

        If the server has died, its sandboxes have been ended by the time that this returns.
        """
        if (server := stack.server) is None:
            return []
        now = time.monotonic()
        if not server.is_alive():
            self._server_client.notice_death(server)
            return [Outage("layer_server", "the layer server has died", since, now)]
        if (heard_at := server.last_heartbeat()) and now - heard_at >= LEAST_STALL_S:
            return [Outage("layer_server", _SERVER_STALLED, heard_at, now, Effect.STALLED)]
        if not server.may_have_outages_since(since):
            return []
        return await self._ask(server, stack, since)

    async def _ask(self, server: RunningServer, stack: Stack, since: float) -> list[Outage]:
        try:
            with trio.move_on_after(_ANSWER_TIMEOUT_S):
                if not server.last_heartbeat():
                    return await self._ask_server_of_first_release(stack, since)
                async with self._server_client.request(
                    "outages", digests=stack.served, since=since
                ) as rows:
                    return [
                        Outage(part, cause, start, end, _EFFECTS[effect])
                        for part, effect, cause, start, end in rows
                    ]
        except Unavailable:
            if not server.is_alive():
                self._server_client.notice_death(server)
        return [Outage("layer_server", _SERVER_STALLED, since, time.monotonic())]

    async def _ask_server_of_first_release(self, stack: Stack, since: float) -> list[Outage]:
        """Ask a layer server of release 0.1.0, which gives only a cause and a total wait.

        Such a server goes on serving its sandboxes after an upgrade.
        """
        now = time.monotonic()
        request = self._server_client.request("trouble", digests=stack.served, start=since, end=now)
        async with request as (failure, waited_s):
            outages = [Outage("store", failure, since, now)] if failure else []
            if waited_s >= LEAST_STALL_S:
                cause = "its layers waited for a store that had stalled"
                outages.append(Outage("store", cause, since, now, Effect.STALLED))
            return outages
