"""The requester of a sandbox that has a key."""

import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any

from libdsec import credentials
from libdsec._requester import Requester
from libdsec._transport import Transport

# These are more than the node retains for a sandbox, since its forks and graders share the session.
_MAX_LATER_COUNT = 2048
_MAX_LATER_BYTES = 768 << 10


class ReplaySession(Requester):
    """A requester whose calls the node can answer from a sandbox's log.

    It adds the argument `run` to each call. That has a random id for the session, and the secrets
    that the node needs to restore what the log has hidden.
    """

    is_replay_session = True

    def __init__(
        self, transport: Transport, secrets: Sequence[str], create_arguments: object = None
    ) -> None:
        super().__init__(transport)
        self._run = (os.urandom(16), [*secrets])
        # The node forgets a sandbox's credentials when it ends, and needs them for a replay.
        self._given_at_create = {each.value for each in credentials.find(create_arguments)}
        self._given_later: list[str] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it so that a copy goes on with the same session."""
        names = ("_run", "_given_at_create", "_given_later")
        return type(self), (self.transport, ()), {name: getattr(self, name) for name in names}

    def _complete(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = [each.value for each in credentials.find(arguments)]
        with self._lock:
            if given:
                newest_first = dict.fromkeys([*given, *self._given_later])
                later = [each for each in newest_first if each not in self._given_at_create]
                sizes = itertools.accumulate(map(len, later[:_MAX_LATER_COUNT]))
                self._given_later = later[: sum(size <= _MAX_LATER_BYTES for size in sizes)]
            values = [*self._given_at_create, *self._given_later]
        return arguments | {"run": (*self._run, values) if values else self._run}


def is_preemption(error: object) -> bool:
    """Return whether an error is a cancellation or an exit, and not the caller's own failure."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_preemption, error.exceptions))
    return isinstance(error, BaseException) and not isinstance(error, Exception)
