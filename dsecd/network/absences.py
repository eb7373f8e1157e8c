"""Finds out when the gateway was dead or stalled, and which sandboxes needed it meanwhile.

A sandbox needed it if it had a connection or a lookup in progress, or if it began one. The
gateway's liveness shows the first, and the router's firewall the second. Others are left untouched.
"""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

import trio

from dsec.dsecd.common.board import Column
from dsec.dsecd.gateway import liveness
from dsec.dsecd.gateway.outage_log import OutageLog
from dsec.dsecd.network.gateway_link import Gateway
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.network.firewall import Sender
from dsec.isolation.network.rules import parse_rules
from libdsec.errors import DSecError, Unavailable

log = logging.getLogger("dsec.network")

DIED = "the network's gateway died"
_LOOK_INTERVAL_S = 0.25
_POLL_INTERVAL_S = 0.02
_LATE_BEAT_S = 3 * liveness.BEAT_INTERVAL_S
_UNREAD_FOR_S = 0.05
"""A packet that came this long before the last beat may not have been read yet."""
_CATCHES_UP_IN_S = 4 * liveness.BEAT_INTERVAL_S
"""After a stall, a gateway on a busy host needs this long to read what has been waiting."""
_VERDICT_TIMEOUT_S = 10
_REPLACED_AFTER_S = 30


class _Absence(NamedTuple):
    """A time for which the gateway was dead or stalled. `start` is on the monotonic clock."""

    cause: str
    start: float
    is_ongoing: bool


def note_death_for_all(outages: OutageLog, linked: Mapping[int, Sandbox], start: float) -> None:
    """Record the gateway's death for each sandbox that can use it, when nothing shows which did."""
    for slot, sandbox in linked.items():
        info = sandbox.info
        if info.group or parse_rules(info.network_rules).allows_anything:
            linked_at = time.monotonic() - (time.time() - info.created_at)
            outages.note(slot, "gateway", DIED, max(start, linked_at))


class GatewayMonitor:
    """Records one gateway's absences in the outage log, until another has taken its place.

    Each shard has one for its own sandboxes. `accounted_until` says how far each shard has got.
    """

    def __init__(
        self,
        gateway: Gateway,
        outages: OutageLog,
        linked: Mapping[int, Sandbox],
        read_senders: Callable[[], Awaitable[dict[int, Sender]]],
        accounted_until: Column,
    ) -> None:
        self._accounted_until = accounted_until
        self._gateway = gateway
        self._outages = outages
        self._linked = linked
        self._liveness = gateway.liveness
        self._read_senders = read_senders
        self._senders: dict[int, Sender] = {}
        self._lock = trio.Lock()
        self._accounted_at = 0.0
        self._may_have_backlog = False
        """Whether the gateway has hardly run since a stall, so that packets may still wait."""
        self._alive_at = time.monotonic()

    async def run(self) -> None:
        """Watch the gateway until it has died. One that stays stalled is killed, to be replaced."""
        stalled_looks = 0
        while self._gateway.is_alive():
            self._alive_at = time.monotonic()
            absence = self._absence()
            if absence and not absence.is_ongoing:
                await self.account()
            seen = self._liveness
            if not absence and seen and seen.beat_at - seen.stall_end >= _CATCHES_UP_IN_S:
                self._may_have_backlog = False
            if absence and absence.is_ongoing:
                stalled_looks += 1
            else:
                stalled_looks = 0
            if stalled_looks * _LOOK_INTERVAL_S >= _REPLACED_AFTER_S:
                log.error("the gateway has stalled", extra={"pid": self._gateway.pid})
                self._gateway.kill()
            with trio.move_on_after(_LOOK_INTERVAL_S):
                await self._gateway.gone.wait()
        await self.account()

    async def update(self, slot: int) -> None:
        """Bring the log up to date for a slot. If nothing is amiss, this only reads memory."""
        while self._is_beat_late() and not self._is_absent():
            await trio.sleep(_POLL_INTERVAL_S)
        if self._liveness and self._liveness.in_doubt[slot] and not self._is_absent():
            await self._ask_for_verdicts(slot)
        await self.account()

    def _is_beat_late(self) -> bool:
        return (
            self._liveness is not None and time.monotonic() - self._liveness.beat_at > _LATE_BEAT_S
        )

    def _is_absent(self) -> bool:
        absence = self._absence()
        return absence is not None and absence.is_ongoing

    def _absence(self) -> _Absence | None:
        """Return the absence that is ongoing, or that has ended and is not accounted for yet."""
        seen = self._liveness
        if seen is None:  # a gateway of release 0.1.0, which shows only whether it is alive
            if self._gateway.is_alive():
                return None
            return _Absence(DIED, self._alive_at, is_ongoing=True)
        now = time.monotonic()
        start = seen.beat_at
        is_stalled = self._is_beat_late() and seen.shows_a_stall(now, self._gateway.cpu_s())
        has_stalled = seen.has_stall_after(self._accounted_until.own)
        if has_stalled:
            start = seen.stall_start
        if not self._gateway.is_alive():
            return _Absence(DIED, start, is_ongoing=True)
        if is_stalled or has_stalled:
            return _Absence(liveness.STALLED, start, is_ongoing=is_stalled)
        return None

    async def _ask_for_verdicts(self, slot: int) -> None:
        """Have the gateway decide a slot's doubtful failures. Stop waiting if it dies or stalls."""

        async def ask() -> None:
            with contextlib.suppress(DSecError):  # it has died, which `account` will find
                await self._gateway.call("judge", slot=slot)
            nursery.cancel_scope.cancel()

        with trio.move_on_after(_VERDICT_TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask)
                while not self._is_absent():
                    await trio.sleep(liveness.BEAT_INTERVAL_S)
                nursery.cancel_scope.cancel()

    async def account(self) -> None:
        """Record any absence for every sandbox that it has touched so far."""
        if self._absence() is None:
            return
        asked_at = time.monotonic()
        async with self._lock:  # callers that queue up here share one look at the firewall
            if self._accounted_at < asked_at and (absence := self._absence()):
                began = time.monotonic()
                await self._note(absence)
                self._accounted_at = began
                self._accounted_until.own = began
                if self._liveness:
                    self._liveness.accounted_until = min(filter(None, self._accounted_until.values))

    async def _note(self, absence: _Absence) -> None:
        """Write an absence to the outage log, for each slot that sent or had work in progress."""
        if self._liveness is None:
            note_death_for_all(self._outages, self._linked, absence.start)
            return
        earlier = self._senders
        sent_since = absence.start - _UNREAD_FOR_S
        if self._may_have_backlog:
            sent_since = min(sent_since, self._accounted_until.own - _UNREAD_FOR_S)
        self._may_have_backlog = True
        try:
            self._senders = await self._read_senders()
            touched = {
                slot
                for slot, sender in self._senders.items()
                if sender.last_sent_at >= sent_since
                and (slot not in earlier or sender.packets != earlier[slot].packets)
            }
        except (OSError, Unavailable) as error:
            log.error("cannot read the router's firewall", extra={"error": str(error)})
            touched = {*self._linked}
        for slot in self._linked:
            # A gateway that has come out of a stall has itself noted what was in progress.
            if slot in touched or (absence.is_ongoing and self._liveness.in_progress[slot]):
                self._outages.note(slot, "gateway", absence.cause, absence.start)
            if absence.cause == DIED:
                self._liveness.in_progress[slot] = 0
