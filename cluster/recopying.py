"""Gives more copies to the claims that were made while few nodes were up. See `sole_holders`."""

import contextlib
import os
import time

import trio

from dsec.cluster import fan_out
from dsec.cluster.sole_holders import ids_in
from dsec.cluster.view import View
from dsec.cluster.watcher import SILENCE_S, Member
from libdsec.errors import DSecError

_LOOK_EVERY_S = 1
_CLOCK_SKEW_S = 600


async def _copy_from(view: View, source: Member, since: float) -> None:
    arguments = {"after": b"", "within_s": time.time() - since + _CLOCK_SKEW_S}
    while page := (await fan_out.call(source, ("list_claims", os.urandom(16), arguments)))[0]:
        await view.claims.put_all(page)
        arguments["after"] = page[-1][0]


async def _recopy(view: View, key: str) -> None:
    """A worker that still needs the record writes it again, and then it is not removed."""
    ids, watcher = ids_in(key), view.watcher
    sources = [each for each in watcher.up if each.id in ids]
    if not ids & watcher.members.keys():
        await view.etcd.put(key, None)
        return
    if not sources or all(each.id in ids for each in watcher.claim_holders):
        return
    if not (record := view.etcd.records.get(key)):
        return
    if not record["is_closing"]:
        await view.etcd.put(key, record | {"is_closing": True}, over=record["revision"])
        return
    await trio.sleep(SILENCE_S)  # For the claims that were under way to arrive.
    await _copy_from(view, sources[0], record["since"])
    await view.etcd.put(key, None, over=record["revision"])


async def keep_recopying(view: View) -> None:
    while True:
        await trio.sleep(_LOOK_EVERY_S)
        for key in [*view.sole_holders.keys]:
            with contextlib.suppress(DSecError):  # It is tried again.
                await _recopy(view, key)
