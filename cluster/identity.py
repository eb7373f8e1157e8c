"""Projects and tokens: what a holder may do, and what it may hand on. It does no I/O."""

import hashlib
import hmac
import math
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from libdsec import checks
from libdsec.errors import AlreadyExists, InvalidArgument, NotFound, Unauthorized
from libdsec.projects import MAX_DEPTH, PERMISSIONS, QUOTAS, ROOT, checked_name, lineage

Record = dict[str, Any]

PROJECTS, TOKENS = "projects/", "tokens/"
USUAL_TTL_S, MAX_TTL_S = 30 * 86400, 3650 * 86400
_MAX_RECORDS = 10_000
ID_DIGITS = 16


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def id_of(secret: str) -> str:
    return hash_of(secret)[:ID_DIGITS]


def new_secret() -> str:
    return "dsec_" + secrets.token_hex(32)


def next_secret(secret: str, request_id: bytes) -> str:
    """So that a request that comes again makes the same token."""
    return "dsec_" + hmac.new(secret.encode(), request_id, "sha256").hexdigest()


def admin_token(digest: str, ttl: float, note: str) -> Record:
    """The record of a token that has every permission, and that no other token has made."""
    return {
        "hash": digest,
        "project": ROOT,
        "born": "",
        "permissions": PERMISSIONS,
        "expires_at": time.time() + ttl,
        "issuer": None,
        "note": note,
    }


def first_records(secret: str) -> dict[str, Record]:
    token = admin_token(hash_of(secret), USUAL_TTL_S, "the first")
    root = {"born": "", "permissions": PERMISSIONS, "quotas": {}}
    return {TOKENS + id_of(secret): token, PROJECTS + ROOT: root}


class Holder(NamedTuple):
    token: str
    project: str
    permissions: frozenset[str]
    expires_at: float

    def need(self, permission: str) -> None:
        if permission not in self.permissions:
            raise Unauthorized(f"the token lacks the permission {permission!r}")


class Directory:
    """Its methods that make a record only check and give it. `records` are as in etcd."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records

    def names(self, kind: str) -> list[str]:
        return sorted(key.removeprefix(kind) for key in self._records if key.startswith(kind))

    def project(self, name: str) -> Record:
        if not (found := self._records.get(PROJECTS + name)):
            raise NotFound(f"there is no project {name}")
        return found

    def permissions(self, name: str) -> frozenset[str]:
        """What is taken from a project is taken from all below it."""
        own, *above = (self.project(each)["permissions"] for each in lineage(name))
        return frozenset(own).intersection(*above)

    def quota(self, name: str, kind: str) -> float:
        """The least of its own and its parents'."""
        return float(min(self.project(x)["quotas"].get(kind, math.inf) for x in lineage(name)))

    def chain(self, token_id: str | None) -> list[str]:
        """It, its issuer, and so on, as far as they are on record."""
        ids = []
        while token_id and TOKENS + token_id in self._records:
            ids.append(token_id)
            token_id = self._records[TOKENS + token_id]["issuer"]
        return ids

    def holder_of(self, token_id: str) -> Holder:
        """A token can do no more than the one that made it still can."""
        if not (token := self._records.get(TOKENS + token_id)):
            raise Unauthorized("the token is unknown, or has expired or been revoked")
        if token["expires_at"] <= time.time():
            raise Unauthorized("the token has expired")
        if self._records.get(PROJECTS + token["project"], {}).get("born") != token["born"]:
            raise Unauthorized("the token's project has been removed")
        try:
            permissions = self.permissions(token["project"]).intersection(token["permissions"])
        except NotFound as error:
            raise Unauthorized(str(error)) from None
        if token["issuer"]:
            permissions &= self.holder_of(token["issuer"]).permissions
        return Holder(token_id, token["project"], permissions, token["expires_at"])

    def holder(self, secret: object) -> Holder:
        if not secret or not isinstance(secret, str):
            raise Unauthorized("a cluster needs a token; set DSEC_TOKEN")
        holder = self.holder_of(id_of(secret))
        if not hmac.compare_digest(self._records[TOKENS + holder.token]["hash"], hash_of(secret)):
            raise Unauthorized("the token is unknown, or has expired or been revoked")
        return holder

    def _handed_on(self, given: object, most: frozenset[str], usual: frozenset[str]) -> list[str]:
        if given is None:
            return sorted(usual)
        items = checks.items("permissions", given, len(PERMISSIONS))
        asked = {checks.choice("a permission", each, PERMISSIONS) for each in items}
        if beyond := asked - most:
            raise Unauthorized(f"{min(beyond)!r} is not a permission that can be handed on there")
        return sorted(asked)

    def _check_room(self, name: str) -> None:
        """Each project directly below the root has room of its own, as the root has."""
        top = lineage(name)[-2:][0]
        owners = (
            record.get("project") or key.removeprefix(PROJECTS)
            for key, record in self._records.items()
            if key.startswith((PROJECTS, TOKENS))
        )
        if sum(each.partition("/")[0] == top for each in owners) >= _MAX_RECORDS:
            raise InvalidArgument(f"{top} has {_MAX_RECORDS} tokens and subprojects: the limit")

    def below(self, holder: Holder, given: object) -> str:
        """A holder manages the projects below its own. An admin also manages the root."""
        holder.need("delegate")
        name = checked_name(given)
        is_root = name == holder.project == ROOT and "admin" in holder.permissions
        if holder.project not in lineage(name)[1:] and not is_root:
            raise Unauthorized(f"{name} is not below the token's project, {holder.project}")
        return name

    def changed_project(self, holder: Holder, name: str, old: Record, asked: Record) -> Record:
        parents = lineage(name)[1:]
        most = holder.permissions & self.permissions((parents or [ROOT])[0])
        if not parents and asked.get("permissions") is not None:
            raise InvalidArgument(f"{ROOT} always has all permissions")
        usual = frozenset(old.get("permissions", most - {"admin"}))
        permissions = self._handed_on(asked.get("permissions"), most - {"admin"}, usual)
        quotas, changes = dict(old.get("quotas", {})), asked.get("quotas") or {}
        if not isinstance(changes, dict):
            raise InvalidArgument("quotas must be a map")
        for kind, amount in changes.items():
            quotas.pop(checks.choice("a quota's name", kind, QUOTAS), None)
            if amount is not None:
                quotas[kind] = checks.number(kind, amount, 0, 1e15)
                if parents and amount > (above := self.quota(parents[0], kind)):
                    raise Unauthorized(f"{kind} can be {above:g} at most, as in {parents[0]}")
        return old | {"permissions": permissions, "quotas": quotas}

    def new_project(self, holder: Holder, name: str, request_id: bytes, asked: Record) -> Record:
        born = hashlib.sha256(request_id).hexdigest()[:ID_DIGITS]
        if self._records.get(PROJECTS + name, {"born": born})["born"] != born:
            raise AlreadyExists(f"there is a project {name}")
        self._check_room(name)
        return self.changed_project(holder, name, {"born": born}, asked)

    def new_token(self, holder: Holder, secret: str, asked: Record) -> Record:
        holder.need("delegate")
        if holder.project not in lineage(name := checked_name(asked.get("project"))):
            raise Unauthorized(f"{name} is not the token's project, {holder.project}, or below it")
        if len(self.chain(holder.token)) >= 2 * MAX_DEPTH:
            raise InvalidArgument(f"a token can be handed on {2 * MAX_DEPTH - 1} times at most")
        self._check_room(name)
        most, now, ttl = holder.permissions & self.permissions(name), time.time(), asked.get("ttl")
        if ttl is not None and now + checks.seconds("ttl", ttl) > holder.expires_at:
            left = holder.expires_at - now
            raise Unauthorized(f"ttl can be {left:.0f} s at most, when the caller's token expires")
        return {
            "hash": hash_of(secret),
            "project": name,
            "born": self.project(name)["born"],
            "permissions": self._handed_on(asked.get("permissions"), most, most - {"admin"}),
            "expires_at": min(now + (ttl or USUAL_TTL_S), holder.expires_at),
            "issuer": holder.token,
            "note": checks.text("note", asked.get("note", ""), 256),
        }

    def may_revoke(self, holder: Holder, token_id: str) -> bool:
        """Itself and what came from it; and with "delegate", any of a project below its own."""
        token = self._records.get(TOKENS + token_id)
        above = (
            lineage(token["project"])[0 if "admin" in holder.permissions else 1 :] if token else ()
        )
        manages = "delegate" in holder.permissions and holder.project in above
        return manages or holder.token in self.chain(token_id)
