"""Looks names up with the host's resolver.

It also distinguishes an outage of that resolver from a name whose own server fails.
"""

import contextlib
import functools
import ipaddress
import math
import secrets
import socket
import time
from typing import Any, NamedTuple, Protocol

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.gateway import probes
from dsec.dsecd.gateway.waits import SLOW_S, Outage, Waiter, WatchedWait
from dsec.isolation.network.addresses import Address

_FRESH_S = 30
_STALE_S = 3600
_MAX_REMEMBERED = 4096
_RETRY_PAUSE_S = 0.25
_SHORTEST_CLIENT_TIMEOUT_S = 1
_THREADS_FOR_EACH = 8
_LOOKUPS_A_SECOND = 100
_PROBED_DOMAIN = "example.com"
"""RFC 2606 sets it aside, so it always exists, and no agent can control it."""

_all_threads = trio.CapacityLimiter(512)
_probe_threads = trio.CapacityLimiter(16)


class LookupLimiter:
    """One sandbox's share of the threads and of the resolver, too small to overload either.

    A thread holds its token until it ends, even if nobody waits for its answer any longer.
    """

    def __init__(self) -> None:
        self._threads = trio.CapacityLimiter(_THREADS_FOR_EACH)
        self._due_at = -math.inf

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await self._threads.acquire_on_behalf_of(borrower)
        try:
            self._due_at = max(self._due_at, trio.current_time() - 1) + 1 / _LOOKUPS_A_SECOND
            await trio.sleep_until(self._due_at)
            await _all_threads.acquire_on_behalf_of(borrower)
        except trio.Cancelled:
            self._threads.release_on_behalf_of(borrower)
            raise

    def release_on_behalf_of(self, borrower: object) -> None:
        _all_threads.release_on_behalf_of(borrower)
        self._threads.release_on_behalf_of(borrower)


class Asker(Waiter, Protocol):
    """What a lookup needs of the sandbox that asks for a name."""

    lookup_limiter: LookupLimiter


class _Answer(NamedTuple):
    addresses: list[Address]
    given_at: float


def _addresses_of(name: str) -> list[Address]:
    """Return a name's addresses, or none if there is no such name.

    This blocks, and raises OSError if the resolver has no answer.
    """
    try:
        # Without the last dot, the host's search domains would make other names of it.
        found = socket.getaddrinfo(f"{name}.".encode(), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno not in (socket.EAI_NONAME, socket.EAI_NODATA):
            raise
        return []
    parsed = (ipaddress.ip_address(each[4][0]) for each in found)
    return [*dict.fromkeys(getattr(each, "ipv4_mapped", None) or each for each in parsed)]


async def _probe_name(name: str, *, must_exist: bool) -> str | None:
    """Look a name up, and return the cause if that fails."""
    try:
        found = await run_blocking(
            _addresses_of, name, abandon_on_cancel=True, limiter=_probe_threads
        )
    except OSError as error:
        return str(error.strerror).lower()
    return f"it no longer finds {name}" if must_exist and not found else None


async def _failure_of(name: str, *, must_exist: bool) -> str | None:
    check = functools.partial(_probe_name, name, must_exist=must_exist)
    return await probes.with_timeout(check, f"it gave no answer in {probes.TIMEOUT_S} s")


class Lookups:
    """The host's resolver, with a cache that also bridges its outages."""

    def __init__(self) -> None:
        self._answers: dict[str, _Answer] = {}
        self._unknown: dict[str, float] = {}
        """When `resolve_if_possible` last found nothing for each name."""
        self._probe = probes.Probe(self._check)
        self._first_found: str | None = None
        self._answers_outside_names = self._finds_probed_domain = False

    async def _check(self) -> str | None:
        """Probe the resolver, and return the cause if it is failing.

        The probe asks for a new name, which no cache has. To hear that it does not exist is a
        success.
        """
        cause = await _failure_of(f"{secrets.token_hex(8)}.{_PROBED_DOMAIN}", must_exist=False)
        if cause is None:
            self._answers_outside_names = True
            lost = await _failure_of(_PROBED_DOMAIN, must_exist=True)
            self._finds_probed_domain |= lost is None
            return lost if self._finds_probed_domain else None
        if self._first_found and not self._answers_outside_names:
            # The resolver of a closed network fails on every outside name, and that is no outage.
            return await _failure_of(self._first_found, must_exist=False)
        return cause

    def _ask_and_remember(self, name: str) -> list[Address]:
        """Look a name up and cache the answer. This blocks.

        An answer that comes too late for its caller is thus kept for the next.
        """
        if found := _addresses_of(name):
            if len(self._answers) >= _MAX_REMEMBERED:
                self._answers.clear()
            self._answers[name] = _Answer(found, time.monotonic())
        return found

    async def _ask(self, sandbox: Asker, name: str) -> list[Address]:
        asked_at = time.monotonic()
        found = await run_blocking(
            self._ask_and_remember,
            name,
            abandon_on_cancel=True,
            limiter=sandbox.lookup_limiter,  # type: ignore[arg-type]  # trio takes any with these methods
        )
        if found and self._first_found is None:
            self._first_found = name
            sandbox.start_task(self._probe.failure_since, asked_at)  # to learn what is normal here
        # Some hosts turn a failure into "no such name".
        if not found and self._finds_probed_domain and await self._probe.failure_since(asked_at):
            raise OSError(f"the resolver does not find {name}")
        return found

    async def resolve(self, sandbox: Asker, name: str) -> list[Address]:
        """Return a name's addresses, or none if there is no such name.

        Raise OSError if neither the resolver nor the cache has an answer.
        """
        known = self._answers.get(name, _Answer([], -math.inf))
        age_s = time.monotonic() - known.given_at
        if age_s < _FRESH_S:
            return known.addresses
        if age_s < _STALE_S:
            with contextlib.suppress(OSError), trio.move_on_after(SLOW_S):
                return await self._ask(sandbox, name)
            return known.addresses
        try:
            return await self._resolve_unknown(sandbox, name)
        except Outage as outage:
            raise OSError(str(outage)) from None

    async def resolve_if_possible(self, sandbox: Asker, name: str) -> list[Address]:
        """Return a name's addresses if the host can quickly find any. A failure is no outage."""
        now = time.monotonic()
        if (known := self._answers.get(name)) and now - known.given_at < _FRESH_S:
            return known.addresses
        if now - self._unknown.get(name, -math.inf) < _FRESH_S:
            return []
        with contextlib.suppress(OSError), trio.move_on_after(SLOW_S):
            limiter: Any = sandbox.lookup_limiter
            look_up = functools.partial(self._ask_and_remember, name)
            if found := await run_blocking(look_up, abandon_on_cancel=True, limiter=limiter):
                return found
        if len(self._unknown) >= _MAX_REMEMBERED:
            self._unknown.clear()
        self._unknown[name] = now
        return []

    async def _resolve_unknown(self, sandbox: Asker, name: str) -> list[Address]:
        """Look up a name that is not cached, with one retry, and record any outage."""

        def may_have_given_up() -> bool:
            """Guess from the time, since a DNS server cannot see that its client has gone."""
            return time.monotonic() - wait.started_at >= _SHORTEST_CLIENT_TIMEOUT_S

        wait = WatchedWait(
            self._probe,
            sandbox=sandbox,
            part="resolver",
            server="the host's resolver",
            has_given_up=may_have_given_up,
        )
        with wait.watching():
            try:
                found = await self._ask(sandbox, name)
            except OSError:
                if await wait.check(time.monotonic()):
                    await trio.sleep(_RETRY_PAUSE_S)
                found = await self._ask_again(sandbox, name, wait)
            wait.is_answered = not may_have_given_up()
        return found

    async def _ask_again(self, sandbox: Asker, name: str, wait: WatchedWait) -> list[Address]:
        try:
            return await self._ask(sandbox, name)
        except OSError:
            if cause := await wait.check(time.monotonic()):
                raise Outage(cause) from None
            raise
