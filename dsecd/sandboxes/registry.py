"""Finds the node's sandboxes by their ids, whether they are running or have ended."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator

from dsec.dsecd.core.call import derived_id
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from libdsec.credentials import Credential
from libdsec.errors import InvalidArgument, NotFound, SandboxLost
from libdsec.results import SandboxInfo

_ID_PREFIX = re.compile("[0-9a-f]{1,32}")
_AFTER_ALL_DIGITS = "g"
_HASH_BYTES = 10
_PAGE = 256


def fork_requests(request_id: bytes, count: int) -> list[bytes]:
    """Return a request id for each sandbox that a fork, or a `verify`, is to make."""
    return [derived_id(request_id, b"%d" % number) for number in range(count)]


class Registry:
    """The sandboxes that are on the node, and the records of those that have been.

    Only the manager adds and removes sandboxes. Wherever an id is asked for, a prefix will do.
    """

    def __init__(self, node_id: str, records: Records) -> None:
        self._node_id = node_id
        self.records = records
        self.by_id: dict[str, Sandbox] = {}
        """A sandbox that has ended stays here until its processes have gone."""

    def id_for(self, request_id: bytes) -> str:
        """Return the id of the sandbox that a request makes, so that a repeat finds the same one.

        The hash leads, so that short prefixes are unique. The rest names the home node.
        """
        return hashlib.blake2s(request_id, digest_size=_HASH_BYTES).hexdigest() + self._node_id

    def find(self, prefix: object) -> Sandbox | SandboxInfo:
        """Return a sandbox that is on the node, or else the record of one that has ended."""
        if not isinstance(prefix, str):
            raise InvalidArgument("id must be text")
        if sandbox := self.by_id.get(prefix):
            return sandbox
        found: list[Sandbox] | list[SandboxInfo] = []
        if _ID_PREFIX.fullmatch(prefix):
            found = self._starting_with(prefix) or self._ended_starting_with(prefix, 2)
        if not found and self._is_own_id(prefix):
            raise SandboxLost(f"the node no longer has a record of sandbox {prefix[:12]}")
        if not found:
            raise NotFound(f"there is no sandbox {prefix[:64]!r}")
        if len(found) > 1:
            raise InvalidArgument(f"several sandboxes' ids start with {prefix!r}; give more of it")
        return found[0]

    def info(self, prefix: object) -> SandboxInfo:
        """Return what is known of a sandbox, whether or not it has ended."""
        found = self.find(prefix)
        return found.info if isinstance(found, Sandbox) else found

    def running(self, prefix: object) -> Sandbox:
        """Return a sandbox that is on the node. For one that has gone, raise its ending error."""
        found = self.find(prefix)
        if isinstance(found, SandboxInfo):
            raise ended_error(found)
        return found

    def ids(self, prefix: str, project: str) -> list[str]:
        """Return the project's ids with that prefix. Ended ones count only if no other does."""
        if not _ID_PREFIX.fullmatch(prefix):
            return []
        live = [each.info for each in self._starting_with(prefix) if each.info.project == project]
        infos = live or self._ended_starting_with(prefix, _PAGE)
        return [info.id for info in infos if info.project == project]

    def infos(self, *, include_ended: bool) -> Iterator[SandboxInfo]:
        """Yield each sandbox once. Records are read a page at a time, as there may be very many."""
        live = {sandbox_id: sandbox.info for sandbox_id, sandbox in self.by_id.items()}
        yield from (info for info in live.values() if include_ended or info.state != "ended")
        after = ""
        while include_ended and (page := self.records.ended(after, _AFTER_ALL_DIGITS, _PAGE)):
            yield from (info for info in page if info.id not in live)
            after = page[-1].id + " "

    def add_secrets(
        self, sandbox: Sandbox, found: Iterable[Credential], *, at_create: bool = False
    ) -> None:
        """Make credentials secrets of a sandbox, for this daemon and for any later one."""
        if sandbox.secrets.learn(found, at_create=at_create):
            known = [*sandbox.secrets.found]
            sandbox.setup = dataclasses.replace(sandbox.setup, found_secrets=known)
            self.records.update_soon(sandbox.info, sandbox.setup)

    def _is_own_id(self, text: str) -> bool:
        return len(text) == 2 * _HASH_BYTES + len(self._node_id) and text.endswith(self._node_id)

    def _starting_with(self, prefix: str) -> list[Sandbox]:
        return [each for sandbox_id, each in self.by_id.items() if sandbox_id.startswith(prefix)]

    def _ended_starting_with(self, prefix: str, most: int) -> list[SandboxInfo]:
        return self.records.ended(prefix, prefix + _AFTER_ALL_DIGITS, most)
