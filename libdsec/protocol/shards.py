"""Says which of a node's shards serves a request. Clients, coordinators and nodes all use this.

Two digits of each id are its *bucket*, and the bucket modulo the number of shards is the shard.
Sandboxes that depend on each other get the same bucket, so they stay in one process whatever the
number of shards is. Those are the members of a group, all that belong to a rollout, and a sandbox
with its forks and graders.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from libdsec.protocol import operations
from libdsec.protocol.entry import Destination

MAX_SHARDS = 64

HASH_DIGITS = 18
"""An id starts with this many digits of a hash of its request's id. The bucket follows."""

TLS_PREAMBLE = b"S"
"""A coordinator sends this byte and a shard's number before a handshake that is for that shard."""

_BUCKET = re.compile(r".{18}([0-9a-f]{2})")


def digest_of(request_id: bytes) -> str:
    """Return the first 20 digits of the id that a request makes, if nothing dictates its bucket."""
    return hashlib.blake2s(request_id, digest_size=10).hexdigest()


def bucket_of(name: object) -> int | None:
    """Return the bucket of an id, or None if it is a prefix that stops short of the bucket."""
    found = _BUCKET.match(name) if isinstance(name, str) else None
    return int(found[1], 16) if found else None


def shard_of_id(name: str, shards: int) -> int:
    """Return the shard that owns an id. A name that has no bucket is the first shard's."""
    return (bucket_of(name) or 0) % shards


def shared_bucket(job: object, name: object) -> int:
    """Return the bucket of everything that has this group or key in a job."""
    text = f"{job or ''}/{name}".encode(errors="replace")
    return hashlib.blake2s(text, digest_size=1).digest()[0]


def _field(fields: object, name: str) -> object:
    return fields.get(name) if isinstance(fields, Mapping) else None


def dictated_bucket(operation: str, args: object) -> int | None:
    """Return the bucket that the `args` of a create or a new rollout call for, if they do."""
    if operation == operations.START_ROLLOUT.name:
        name = (
            _field(_field(args, "sandbox"), "group")
            or _field(_field(args, "worker"), "group")
            or _field(args, "key")
        )
    else:
        name = _field(args, "group") or _field(args, "key")
    return shared_bucket(_field(args, "job"), name) if name else None


def _bucket_of_request(name: str, request_id: bytes, arguments: Mapping[str, Any]) -> int | None:
    operation = operations.NODE_OPERATIONS.get(name)
    if operation is None:
        return None
    if operation.route is Destination.SANDBOX:
        return bucket_of(arguments.get("id"))
    if operation.route is Destination.ROLLOUT:
        return bucket_of(arguments.get("rollout"))
    if operation.route is Destination.PLACEMENT or operation is operations.FNCALL:
        bucket = None
        if operation is not operations.FNCALL:
            bucket = dictated_bucket(name, arguments.get("args"))
        return bucket_of(digest_of(request_id)) if bucket is None else bucket
    return None


def shard_of_request(
    operation: str, request_id: bytes, arguments: Mapping[str, Any], shards: int
) -> int | None:
    """Return the shard that serves a request, or None if it goes to the node's first process.

    That process serves what is about the whole node, and says which shard a short prefix is in.
    """
    bucket = _bucket_of_request(operation, request_id, arguments) if shards > 1 else None
    return None if bucket is None else bucket % shards
