"""Serves an operator who holds the cluster's key: makes admin tokens, and revokes hosts.

`authority` is the operator's end of these requests.
"""

import contextlib
from collections.abc import Awaitable, Callable

import trio

from dsec.cluster import delegation, identity
from dsec.cluster.identity import TOKENS, Record
from dsec.cluster.view import REVOKED, View
from libdsec import checks
from libdsec.errors import InvalidArgument, NotFound, Unauthorized, Unavailable

_RETRY_AFTER_S = 1
_CATCH_UP_S = 0.05


async def _store_token(view: View, token_id: str, record: Record) -> None:
    lease = await delegation.lease_for(view, record)
    revision = record.get("revision", 0)
    if not await view.etcd.put(TOKENS + token_id, record, if_revision=revision, lease=lease):
        raise Unavailable(f"another call has just changed the token {token_id}")


async def _retire(view: View, token_id: str) -> None:
    """Revoke a token, but keep the tokens that it made, with the rights that they have now."""
    for child_id in view.access.names(TOKENS):
        record = view.etcd.records.get(TOKENS + child_id)
        if record and record["issuer"] == token_id:
            with contextlib.suppress(Unauthorized):  # That token has ended already.
                permissions = sorted(view.access.principal_of(child_id).permissions)
                detached = record | {"issuer": None, "permissions": permissions}
                await _store_token(view, child_id, detached)
    await view.etcd.put(TOKENS + token_id, None)


async def issue_admin_token(view: View, arguments: Record) -> object:
    """Store a new admin token, and retire any that it replaces. Only its hash is sent here."""
    digest = checks.text("hash", arguments.get("hash"), 64)
    if not identity.is_hex(digest, digits=64):
        raise InvalidArgument("hash must be a SHA-256 digest, in hex")
    ttl = identity.DEFAULT_TTL_S if arguments.get("ttl") is None else arguments["ttl"]
    if checks.seconds("ttl", ttl) > identity.MAX_TTL_S:
        raise InvalidArgument(f"ttl can be {identity.MAX_TTL_S} s at most")
    record = identity.admin_token(digest, ttl, checks.text("note", arguments.get("note"), 256))
    token_id = digest[: identity.ID_DIGITS]
    replaced = arguments.get("replaces")
    if replaced is not None:
        checks.text("replaces", replaced, 64)
    if TOKENS + token_id not in view.etcd.records:
        if replaced is not None and TOKENS + replaced not in view.etcd.records:
            raise NotFound(f"there is no token {replaced!r}")
        await _store_token(view, token_id, record)
    if replaced is not None:
        await _retire(view, replaced)
    return vars(delegation.describe_token(view, token_id))


async def _store_revocations(view: View) -> None:
    """Put in etcd each revocation that this worker knows, and that is not there."""
    for host in list(view.revocations.by_host):
        while True:
            stored = view.etcd.records.get(REVOKED + host, {})
            record = {"revocation": list(view.revocations.by_host[host])}
            if stored.get("revocation") == record["revocation"]:
                break
            if await view.etcd.put(REVOKED + host, record, if_revision=stored.get("revision", 0)):
                break
            await trio.sleep(_CATCH_UP_S)  # Another worker has just written it.


async def revoke_host(view: View, arguments: Record) -> list[str]:
    """Store a revocation, and return the names of the cluster's nodes.

    This worker and the nodes act on it at once, even if etcd is down.
    """
    view.revocations.add(arguments.get("revocation"))
    await _store_revocations(view)
    return [node.record["name"] for node in view.watcher.nodes.values()]


async def keep_revocations_stored(view: View) -> None:
    """Store the revocations that came in the coordinator's directory, or while etcd was down."""
    while True:
        changed = view.revocations.changed
        try:
            await _store_revocations(view)
        except Unavailable:
            await trio.sleep(_RETRY_AFTER_S)
        else:
            await changed.wait()


OPERATIONS: dict[str, Callable[[View, Record], Awaitable[object]]] = {
    "issue_admin_token": issue_admin_token,
    "revoke_host": revoke_host,
}
