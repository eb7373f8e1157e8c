"""etcd, through its JSON gateway, and a copy of the cluster's records that follows it."""

import base64
import contextlib
import itertools
import json
import logging
import os
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import trio

from libdsec.errors import Unavailable, Unsupported

log = logging.getLogger("dsec.etcd")

FORMAT = 1
_PREFIX = "/dsec/"
_TIMEOUT_S, _PAGE, _AT_ONCE = 3, 2000, 12
_NEEDS_A_LEADER = {"grpc-metadata-hasleader": "true"}  # or a member that is cut off would seem fine

Record = dict[str, Any]


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


_ALL = {"key": _encoded(_PREFIX), "range_end": _encoded(_PREFIX[:-1] + "0")}


def _parse(pair: dict[str, str]) -> tuple[str, Record | None]:
    key = base64.b64decode(pair["key"]).decode().removeprefix(_PREFIX)
    if "value" not in pair:
        return key, None
    record = json.loads(base64.b64decode(pair["value"]))
    if record.pop("format") > FORMAT:
        raise Unsupported(f"etcd's {key} was written by a newer release; upgrade DSec")
    return key, record | {"revision": int(pair["mod_revision"])}


def _has_revision(key: str, revision: int) -> Record:
    name = _encoded(_PREFIX + key)
    return {"key": name, "target": "MOD", "result": "EQUAL", "mod_revision": revision}


def _change(key: str, record: Record | None, lease: int) -> Record:
    name = _encoded(_PREFIX + key)
    if record is None:
        return {"request_delete_range": {"key": name}}
    fields = {k: v for k, v in record.items() if k != "revision"} | {"format": FORMAT}
    return {"request_put": {"key": name, "value": _encoded(json.dumps(fields)), "lease": lease}}


class Etcd:
    """Keys are below its own prefix. `records` is the copy, where each has its `revision`."""

    def __init__(self, addresses: Sequence[str], settings: ssl.SSLContext, saved: Path) -> None:
        self.records: dict[str, Record] = {}
        self.on_change: Callable[[str, Record | None], None] = lambda key, record: None
        self.on_outage: Callable[[bool], None] = lambda is_out: None
        self.has_records = trio.Event()
        self._urls = itertools.cycle(f"https://{each}/v3/" for each in addresses)
        self._url, self._count = next(self._urls), len(addresses)
        self._http = httpx.AsyncClient(verify=settings, trust_env=False, timeout=_TIMEOUT_S)
        self._turns = trio.Semaphore(_AT_ONCE)  # httpx's own queue costs the square of its length
        self._revision, self._saved = 0, saved
        self._changed, self._is_saved = trio.lowlevel.ParkingLot(), True

    async def _post(self, route: str, body: object) -> Any:
        cause = ""
        for _ in range(self._count):
            url = self._url
            try:
                with trio.fail_after(2 * _TIMEOUT_S):
                    async with self._turns:
                        response = await self._http.post(url + route, json=body)
                if response.is_success:
                    return response.json()
                cause = response.text[:200]
            except (httpx.HTTPError, OSError, ValueError, trio.BrokenResourceError) as error:
                cause = repr(error)
            except trio.TooSlowError:
                cause = "too many requests are waiting for it"
            self._url = next(self._urls) if url == self._url else self._url
        raise Unavailable(f"etcd does not answer: {cause}")

    async def put(
        self,
        key: str,
        record: Record | None,
        *,
        over: int | None = None,
        lease: int = 0,
        receipt: tuple[str, int] | None = None,
    ) -> bool:
        """None removes it. With `over`, only if it has that revision, or 0 for none.

        `receipt` is a key that must not exist, and a lease. It is written together with the change.
        It returns once the copy has the change.
        """
        conditions = [] if over is None else [_has_revision(key, over)]
        changes = [_change(key, record, lease)]
        if receipt:
            conditions.append(_has_revision(receipt[0], 0))
            changes.append(_change(receipt[0], {}, receipt[1]))
        answer = await self._post("kv/txn", {"compare": conditions, "success": changes})
        with trio.move_on_after(2 * _TIMEOUT_S):  # time for the watch to leave a silent member
            while answer.get("succeeded") and self._revision < int(answer["header"]["revision"]):
                if record is None and key not in self.records:
                    break
                await self._changed.park()
        return bool(answer.get("succeeded"))

    async def grant(self, seconds: float, lease: int = 0) -> int:
        return int((await self._post("lease/grant", {"TTL": int(seconds), "ID": lease}))["ID"])

    async def keep_alive(self, lease: int) -> bool:
        """False if it has run out."""
        return "TTL" in (await self._post("lease/keepalive", {"ID": lease})).get("result", {})

    def _apply(self, key: str, record: Record | None) -> None:
        if self.records.get(key) != record:
            self.records.update({key: record}) if record else self.records.pop(key)
            self._is_saved = False
            self.on_change(key, record)

    def _replace(self, records: dict[str, Record | None]) -> None:
        for key in [*(self.records.keys() - records.keys()), *records]:
            self._apply(key, records.get(key))
        self.has_records.set()

    async def _list(self) -> None:
        found: dict[str, Record | None] = {}
        query: Record = _ALL | {"limit": _PAGE}
        while True:
            page = await self._post("kv/range", query)
            query.setdefault("revision", page["header"]["revision"])
            found.update(map(_parse, page.get("kvs", ())))
            if not page.get("more"):
                break
            query["key"] = _encoded(f"{_PREFIX}{next(reversed(found))}\0")
        self._replace(found)
        self._revision = int(query["revision"])
        self._changed.unpark_all()

    async def _watch(self) -> bool:
        """True if it has only been quiet, which a dead link would be too."""
        request = {"create_request": _ALL | {"start_revision": self._revision + 1}}
        try:
            async with contextlib.AsyncExitStack() as stack:
                options: Record = {"json": request, "headers": _NEEDS_A_LEADER}
                watching = self._http.stream("POST", self._url + "watch", **options)
                lines: Any = (await stack.enter_async_context(watching)).aiter_lines()
                stack.push_async_callback(lines.aclose)
                async for line in lines:
                    result = json.loads(line).get("result", {"canceled": True})
                    if result.get("canceled"):
                        break
                    for event in result.get("events", ()):
                        self._apply(*_parse(event["kv"]))
                        self._revision = int(event["kv"]["mod_revision"])
                    self._changed.unpark_all()
        except httpx.ReadTimeout:
            return True
        except (httpx.HTTPError, OSError, ValueError, trio.BrokenResourceError):
            pass
        return False

    async def follow(self) -> None:
        """If etcd is down at the start, the copy that was last saved stands in."""
        is_reachable = True
        while True:
            try:
                await self._list()
                is_reachable = True
                self.on_outage(False)
                while await self._watch():
                    pass
            except Unavailable as error:
                if is_reachable:
                    log.warning("going on without etcd", extra={"cause": str(error)})
                is_reachable = False
                self.on_outage(True)
                with contextlib.suppress(OSError, ValueError, KeyError):
                    if not self.has_records.is_set():
                        saved = json.loads(self._saved.read_text())
                        if saved["format"] == FORMAT:
                            self._replace(saved["records"])
            await trio.sleep(0.25)

    async def keep_saved(self) -> None:
        def write(text: str) -> None:
            draft = self._saved.with_suffix(f".{os.getpid()}")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                file.write(text)
            draft.rename(self._saved)

        while True:
            await trio.sleep(1)
            if not self._is_saved and self._revision:
                self._is_saved = True
                with contextlib.suppress(OSError):
                    text = json.dumps({"format": FORMAT, "records": self.records})
                    await trio.to_thread.run_sync(write, text)
