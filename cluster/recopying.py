"""Gives more copies to the claims that were made while few nodes were up. See `sole_holders`."""

import contextlib
import os
import time

import trio

from dsec.cluster import fan_out
from dsec.cluster.claims import Claim
from dsec.cluster.sole_holders import node_ids_in
from dsec.cluster.view import View
from dsec.cluster.watcher import SILENCE_TIMEOUT_S, WatchedNode
from libdsec.errors import DSecError

_INTERVAL_S = 1
_CLOCK_SKEW_S = 600


async def _copy_from(view: View, source: WatchedNode, since: float) -> None:
    """Put again, a page at a time, the claims that the node has got since that time."""
    arguments = {"after": b"", "within_s": time.time() - since + _CLOCK_SKEW_S}
    while True:
        rows, _ = await fan_out.call(source, ("list_claims", os.urandom(16), arguments))
        if not rows:
            return
        claims = [Claim._make(row) for row in rows]
        await view.claims.put_all(claims)
        arguments["after"] = claims[-1].digest


async def _recopy(view: View, key: str) -> None:
    """Take the next step towards removing one record of sole holders.

    One call marks the record as closing, and the next copies its claims and removes it. A worker
    that still needs the record writes it again meanwhile, and then it is not removed.
    """
    watcher = view.watcher
    holder_ids = node_ids_in(key)
    if not holder_ids & watcher.nodes.keys():  # All of them have been forgotten.
        await view.etcd.put(key, None)
        return
    sources = [node for node in watcher.up if node.id in holder_ids]
    has_other_holders = any(node.id not in holder_ids for node in watcher.claim_holders)
    record = view.etcd.records.get(key)
    if not (sources and has_other_holders and record):
        return
    if not record["is_closing"]:
        await view.etcd.put(key, record | {"is_closing": True}, if_revision=record["revision"])
        return
    await trio.sleep(SILENCE_TIMEOUT_S)  # This lets the claims that were under way arrive.
    await _copy_from(view, sources[0], record["since"])
    await view.etcd.put(key, None, if_revision=record["revision"])


async def keep_recopying(view: View) -> None:
    """Go through the records of sole holders every second, for ever."""
    while True:
        await trio.sleep(_INTERVAL_S)
        for key in list(view.sole_holders.keys):
            with contextlib.suppress(DSecError):  # The next round tries again.
                await _recopy(view, key)
