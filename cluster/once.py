"""Makes a call's change to etcd at most once, through however many coordinators the call comes.

The transaction that makes the change also leaves a receipt, which etcd keeps for a while.
"""

from dsec.cluster.claims import digest_of
from dsec.cluster.identity import Record
from dsec.cluster.route import Route
from dsec.cluster.upstream import NodeLost
from libdsec.errors import NoCapacity
from libdsec.projects import lineage

_RECEIPTS = "receipts/"
_LIFE_S, _MOST_RECEIPTS = 3600, 50_000


def _folder(route: Route) -> str:
    """Each project directly below the root has a limit of its own, as the root has."""
    return f"{_RECEIPTS}{lineage(route.request.holder.project)[-2:][0]}/"


def _receipt(route: Route) -> str:
    request = route.request
    return _folder(route) + digest_of(request.holder.token, request.operation, request.id).hex()


def is_done(route: Route) -> bool:
    """Whether an earlier try of the call has made its change."""
    return _receipt(route) in route.view.etcd.records


async def put(route: Route, key: str, record: Record | None, *, over: int, lease: int = 0) -> None:
    """Make the call's change, as `Etcd.put` does. If it loses a race, the client asks again."""
    etcd, folder = route.view.etcd, _folder(route)
    if sum(each.startswith(folder) for each in etcd.records) >= _MOST_RECEIPTS:
        raise NoCapacity(f"a project can change {_MOST_RECEIPTS} tokens and projects in an hour")
    receipt = (_receipt(route), await etcd.grant(_LIFE_S))
    if not await etcd.put(key, record, over=over, lease=lease, receipt=receipt):
        raise NodeLost("another call has just changed it")
