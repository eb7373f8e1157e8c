"""Finds the node's sandboxes by their ids, whether they are running or have ended."""

import dataclasses
import re
from collections.abc import Iterable

from dsec.dsecd.common.id_index import AFTER_ALL_DIGITS, IdIndex
from dsec.dsecd.core.call import derived_id
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.sandboxes.sandbox import Sandbox, ended_error
from libdsec.credentials import Credential
from libdsec.errors import InvalidArgument, NotFound, SandboxLost
from libdsec.protocol import shards
from libdsec.results import SandboxInfo

_ID_PREFIX = re.compile("[0-9a-f]{1,32}")
_ID_DIGITS = 32
_PAGE = 256


def fork_requests(request_id: bytes, count: int) -> list[bytes]:
    """Return a request id for each sandbox that a fork, or a `verify`, is to make."""
    return [derived_id(request_id, b"%d" % number) for number in range(count)]


def _indexes_of(info: SandboxInfo) -> list[tuple[str | None, ...]]:
    """Return the keys under which a sandbox is listed."""
    keys: list[tuple[str | None, ...]] = []
    if info.job is not None:
        keys.append(("job", info.project, info.job))
    if info.group:
        keys.append(("group", info.project, info.job, info.group))
    if info.rollout:
        keys.append(("rollout", info.rollout))
    if origin := info.parent or info.graded:
        keys.append(("origin", origin))
    return keys


class Registry:
    """The sandboxes that one shard has, and the records of those that it has had.

    Only the manager adds and removes sandboxes. Wherever an id is asked for, a prefix will do. No
    look-up takes longer for there being many sandboxes.
    """

    def __init__(self, node_id: str, records: Records) -> None:
        self._node_id = node_id
        self.records = records
        self.by_id: dict[str, Sandbox] = {}
        """A sandbox that has ended stays here until its processes have gone."""
        self.paused: set[Sandbox] = set()
        self._ids = IdIndex()
        self._indexes: dict[tuple[str | None, ...], dict[Sandbox, None]] = {}

    def add(self, sandbox: Sandbox) -> None:
        self.by_id[sandbox.info.id] = sandbox
        self._ids.add(sandbox.info.id)
        for key in _indexes_of(sandbox.info):
            self._indexes.setdefault(key, {})[sandbox] = None
        sandbox.count_pauses_in(self.paused)

    def remove(self, sandbox: Sandbox) -> None:
        del self.by_id[sandbox.info.id]
        self._ids.remove(sandbox.info.id)
        for key in _indexes_of(sandbox.info):
            del self._indexes[key][sandbox]
            if not self._indexes[key]:
                del self._indexes[key]

    def of_job(self, project: str, job: str) -> list[Sandbox]:
        return [*self._indexes.get(("job", project, job), ())]

    def of_rollout(self, rollout_id: str) -> list[Sandbox]:
        return [*self._indexes.get(("rollout", rollout_id), ())]

    def has_group(self, project: str, job: str | None, group: str) -> bool:
        return ("group", project, job, group) in self._indexes

    def has_copies_of(self, sandbox_id: str) -> bool:
        """Return whether a fork or a grader of that sandbox is here."""
        return ("origin", sandbox_id) in self._indexes

    def id_for(self, request_id: bytes, bucket: int | None = None) -> str:
        """Return the id of the sandbox that a request makes, so that a repeat finds the same one.

        The hash leads, so that short prefixes are unique. Then come the bucket, which is more of
        the hash unless one is given, and the home node's id. If the sandbox is here already, it is
        found whatever its bucket is.
        """
        digest = shards.digest_of(request_id)
        start = digest[: shards.HASH_DIGITS]
        if made := self._starting_with(start):
            return made[0].info.id
        return (digest if bucket is None else f"{start}{bucket:02x}") + self._node_id

    def id_beside(self, request_id: bytes, relative: str) -> str:
        """Return the id for a sandbox that has to be in one shard with that sandbox or rollout."""
        return self.id_for(request_id, shards.bucket_of(relative))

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

    def ids(self, prefix: str, project: str | None) -> list[str]:
        """Return the ids with that prefix, of one project or of all.

        Ended ones count only if no other does.
        """
        if not _ID_PREFIX.fullmatch(prefix):
            return []
        infos = [each.info for each in self._starting_with(prefix)]
        if not any(project in (None, info.project) for info in infos):
            infos = self._ended_starting_with(prefix, _PAGE)
        return [info.id for info in infos if project in (None, info.project)]

    def ended_after(self, sandbox_id: str) -> list[SandboxInfo]:
        """Return the next page of records, in the order of their ids. There may be very many."""
        return self.records.ended(sandbox_id + " ", AFTER_ALL_DIGITS, _PAGE)

    def add_secrets(
        self, sandbox: Sandbox, found: Iterable[Credential], *, at_create: bool = False
    ) -> None:
        """Make credentials secrets of a sandbox, for this daemon and for any later one."""
        if sandbox.secrets.learn(found, at_create=at_create):
            known = [*sandbox.secrets.found]
            sandbox.setup = dataclasses.replace(sandbox.setup, found_secrets=known)
            self.records.update_soon(sandbox.info, sandbox.setup)

    def _is_own_id(self, text: str) -> bool:
        return len(text) == _ID_DIGITS and text.endswith(self._node_id)

    def _starting_with(self, prefix: str) -> list[Sandbox]:
        return [self.by_id[each] for each in self._ids.starting_with(prefix)]

    def _ended_starting_with(self, prefix: str, most: int) -> list[SandboxInfo]:
        return self.records.ended(prefix, prefix + AFTER_ALL_DIGITS, most)
