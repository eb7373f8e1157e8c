"""A client of etcd's JSON gateway, which keeps a local copy of all the cluster's records.

A record is a JSON object under a key below the cluster's prefix, which is usually `/dsec/`. Keys
are given here without that prefix.
"""

import base64
import contextlib
import itertools
import json
import logging
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import trio

from libdsec import tls
from libdsec.atomic_files import replace_file
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.versions import check_version

log = logging.getLogger("dsec.etcd")

FORMAT = 1
_TIMEOUT_S = 3
_PAGE_SIZE = 2000
_MAX_REQUESTS_AT_ONCE = 12
_REQUIRE_LEADER = {"grpc-metadata-hasleader": "true"}
"""Without this header, a watch on a member that is cut off from the others would seem fine."""
_CONNECTION_ERRORS = (httpx.HTTPError, OSError, ValueError, trio.BrokenResourceError)

Record = dict[str, Any]


class Receipt(NamedTuple):
    """An empty record that is written together with a change, and that must not exist before."""

    key: str
    lease: int


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def client_context(directory: Path) -> ssl.SSLContext:
    """Return the TLS settings for etcd, from its authority and the client's key in a directory."""
    context = tls.context(directory / "etcd-ca.pem", directory / "etcd-client.pem")
    context.minimum_version = ssl.TLSVersion.TLSv1_2  # Many builds of etcd have nothing later.
    return context


class _Keyspace:
    """Translates between records and the JSON of etcd's API, for the keys below one prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        # The prefix ends with "/", and "0" is the next character.
        self.all_keys = {"key": _base64(prefix), "range_end": _base64(prefix[:-1] + "0")}

    def name_of(self, key: str) -> str:
        return _base64(self._prefix + key)

    def parse(self, pair: dict[str, str]) -> tuple[str, Record | None]:
        """Return the key and the record in one of etcd's pairs. A deletion has no record."""
        name = base64.b64decode(pair["key"]).decode(errors="replace")
        key = name.removeprefix(self._prefix)
        if "value" not in pair:
            return key, None
        try:
            record = json.loads(base64.b64decode(pair["value"]))
            check_version(f"etcd's {key}", found=record.pop("format"), supported=FORMAT)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InvalidArgument(
                f"etcd's key {name[:200]!r} is not DSec's; no other program may use the prefix "
                f"{self._prefix}"
            ) from None
        return key, record | {"revision": int(pair["mod_revision"])}

    def revision_condition(self, key: str, revision: int) -> Record:
        name = self.name_of(key)
        return {"key": name, "target": "MOD", "result": "EQUAL", "mod_revision": revision}

    def change(self, key: str, record: Record | None, lease: int) -> Record:
        name = self.name_of(key)
        if record is None:
            return {"request_delete_range": {"key": name}}
        fields = {field: value for field, value in record.items() if field != "revision"}
        text = json.dumps(fields | {"format": FORMAT})
        return {"request_put": {"key": name, "value": _base64(text), "lease": lease}}


class Etcd:
    """Writes to etcd, through whichever member answers, and keeps `records` in step with it.

    A worker reads only the copy, so that requests never wait for etcd, and go on while it is down.
    """

    def __init__(
        self, addresses: Sequence[str], prefix: str, tls_context: ssl.SSLContext, saved_copy: Path
    ) -> None:
        self.records: dict[str, Record] = {}
        """The copy. Each record has one more field, `revision`: that of its last change."""
        self.has_records = trio.Event()
        self.on_change: Callable[[str, Record | None], None] = lambda key, record: None
        self.on_outage: Callable[[bool], None] = lambda is_down: None
        self._keys = _Keyspace(prefix)
        self._urls = itertools.cycle(f"https://{address}/v3/" for address in addresses)
        self._url = next(self._urls)
        self._member_count = len(addresses)
        self._http = httpx.AsyncClient(verify=tls_context, trust_env=False, timeout=_TIMEOUT_S)
        # httpx's own queue takes time in proportion to the square of its length.
        self._request_limit = trio.Semaphore(_MAX_REQUESTS_AT_ONCE)
        self._revision = 0
        self._waiting_for_changes = trio.lowlevel.ParkingLot()
        self._saved_copy = saved_copy
        self._is_saved = True

    async def _post(self, path: str, body: object) -> Any:
        """Ask each member in turn until one answers. Raise Unavailable if none does."""
        cause = ""
        for _ in range(self._member_count):
            url = self._url
            try:
                with trio.fail_after(2 * _TIMEOUT_S):
                    async with self._request_limit:
                        response = await self._http.post(url + path, json=body)
                if response.is_success:
                    return response.json()
                cause = response.text[:200]
            except _CONNECTION_ERRORS as error:
                cause = repr(error)
            except trio.TooSlowError:
                cause = "too many requests are waiting for it"
            if url == self._url:  # Otherwise another request has moved on already.
                self._url = next(self._urls)
        raise Unavailable(f"etcd does not answer: {cause}")

    async def put(
        self,
        key: str,
        record: Record | None,
        *,
        if_revision: int | None = None,
        lease: int = 0,
        receipt: Receipt | None = None,
    ) -> bool:
        """Store a record, or remove it if `record` is None. Return once the copy has the change.

        Return False, with nothing changed, if the receipt exists, or if the key does not have the
        revision `if_revision`. A key that does not exist has the revision 0.
        """
        conditions = []
        changes = [self._keys.change(key, record, lease)]
        if if_revision is not None:
            conditions.append(self._keys.revision_condition(key, if_revision))
        if receipt:
            conditions.append(self._keys.revision_condition(receipt.key, 0))
            changes.append(self._keys.change(receipt.key, {}, receipt.lease))
        answer = await self._post("kv/txn", {"compare": conditions, "success": changes})
        if not answer.get("succeeded"):
            return False
        with trio.move_on_after(2 * _TIMEOUT_S):  # The watch may have to leave a silent member.
            while self._revision < int(answer["header"]["revision"]):
                if record is None and key not in self.records:
                    break
                await self._waiting_for_changes.park()
        return True

    async def grant_lease(self, seconds: float, lease: int = 0) -> int:
        """Make a lease, and return its id. With a `lease` of 0, etcd chooses the id."""
        answer = await self._post("lease/grant", {"TTL": int(seconds), "ID": lease})
        return int(answer["ID"])

    async def renew_lease(self, lease: int) -> bool:
        """Renew a lease. Return False if it has run out."""
        answer = await self._post("lease/keepalive", {"ID": lease})
        return "TTL" in answer.get("result", {})

    def _apply(self, key: str, record: Record | None) -> None:
        if self.records.get(key) == record:
            return
        if record:
            self.records[key] = record
        else:
            del self.records[key]
        self._is_saved = False
        self.on_change(key, record)

    def _replace_all(self, records: dict[str, Record | None]) -> None:
        for key in self.records.keys() - records.keys():
            self._apply(key, None)
        for key, record in records.items():
            self._apply(key, record)
        self.has_records.set()

    async def _load_all(self) -> None:
        """Replace the copy with all of etcd's records, read in pages at one revision."""
        found: dict[str, Record | None] = {}
        query: Record = self._keys.all_keys | {"limit": _PAGE_SIZE}
        while True:
            page = await self._post("kv/range", query)
            query.setdefault("revision", page["header"]["revision"])
            found.update(map(self._keys.parse, page.get("kvs", ())))
            if not page.get("more"):
                break
            last_key = next(reversed(found))
            query["key"] = self._keys.name_of(last_key + "\0")
        self._replace_all(found)
        self._revision = int(query["revision"])
        self._waiting_for_changes.unpark_all()

    async def _watch(self) -> bool:
        """Apply changes as they come. Return True if the watch went quiet, and False if it failed.

        A dead connection is quiet too, so a quiet watch is ended, to be started again.
        """
        request = {"create_request": self._keys.all_keys | {"start_revision": self._revision + 1}}
        url = self._url + "watch"
        try:
            async with contextlib.AsyncExitStack() as stack:
                watching = self._http.stream("POST", url, json=request, headers=_REQUIRE_LEADER)
                response = await stack.enter_async_context(watching)
                lines: Any = response.aiter_lines()
                stack.push_async_callback(lines.aclose)
                async for line in lines:
                    result = json.loads(line).get("result", {"canceled": True})
                    if result.get("canceled"):
                        break
                    for event in result.get("events", ()):
                        key, record = self._keys.parse(event["kv"])
                        self._apply(key, record)
                        self._revision = int(event["kv"]["mod_revision"])
                    self._waiting_for_changes.unpark_all()
        except httpx.ReadTimeout:
            return True
        except _CONNECTION_ERRORS:
            pass
        return False

    async def follow(self) -> None:
        """Keep the copy up to date, for ever. If etcd is down at the start, use the saved copy."""
        is_reachable = True
        while True:
            try:
                await self._load_all()
                is_reachable = True
                self.on_outage(False)
                while await self._watch():
                    pass
            except Unavailable as error:
                if is_reachable:
                    log.warning("going on without etcd", extra={"cause": str(error)})
                is_reachable = False
                self.on_outage(True)
                if not self.has_records.is_set():
                    self._load_saved_copy()
            await trio.sleep(0.25)

    def _load_saved_copy(self) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            saved = json.loads(self._saved_copy.read_text())
            if saved["format"] == FORMAT:
                self._replace_all(saved["records"])

    async def keep_saved(self) -> None:
        """Save the copy to its file within a second of each change, for ever."""

        def write(text: str) -> None:
            replace_file(self._saved_copy, text, durable=False, is_shared=True, mode=0o600)

        while True:
            await trio.sleep(1)
            if not self._is_saved and self._revision:
                self._is_saved = True
                with contextlib.suppress(OSError):
                    text = json.dumps({"format": FORMAT, "records": self.records})
                    await trio.to_thread.run_sync(write, text)
