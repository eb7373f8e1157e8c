"""Makes a call's change to etcd at most once, through however many coordinators the call comes.

The transaction that makes the change also writes a receipt, which etcd keeps for an hour.
"""

from dsec.cluster.claims import digest_of
from dsec.cluster.etcd import Receipt
from dsec.cluster.identity import Record, top_level_project
from dsec.cluster.route import Route
from dsec.cluster.upstream import NodeLost
from libdsec.errors import NoCapacity

_RECEIPTS = "receipts/"
_LIFE_S = 3600
_MAX_RECEIPTS = 50_000
"""The limit for each top-level project, and for the root."""


def _key_prefix(route: Route) -> str:
    return f"{_RECEIPTS}{top_level_project(route.request.principal.project)}/"


def _key(route: Route) -> str:
    request = route.request
    digest = digest_of(request.principal.token_id, request.operation, request.id)
    return _key_prefix(route) + digest.hex()


def is_done(route: Route) -> bool:
    """Return whether an earlier attempt of the call has made its change."""
    return _key(route) in route.view.etcd.records


async def put_once(
    route: Route, key: str, record: Record | None, *, if_revision: int, lease: int = 0
) -> None:
    """Make the call's change, as `Etcd.put` does. If it loses a race, the client asks again."""
    etcd = route.view.etcd
    prefix = _key_prefix(route)
    if sum(each.startswith(prefix) for each in etcd.records) >= _MAX_RECEIPTS:
        raise NoCapacity(f"a project can change {_MAX_RECEIPTS} tokens and projects in an hour")
    receipt = Receipt(_key(route), await etcd.grant_lease(_LIFE_S))
    if not await etcd.put(key, record, if_revision=if_revision, lease=lease, receipt=receipt):
        raise NodeLost("another call has just changed it")
