"""The rules for projects and tokens: what a token may do, and what it may delegate.

This module does no I/O. It works on records as etcd has them:

- A project has `permissions`, `quotas` and `born`. The last is an id of this incarnation of the
  project, so that the tokens of a removed project do not work in a new one of the same name.
- A token has its secret's `hash`, its `project` and that project's `born`, `permissions`,
  `expires_at`, a `note`, and `issuer`, which is the id of the token that made it.
"""

import hashlib
import hmac
import math
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from libdsec.errors import AlreadyExists, InvalidArgument, NotFound, Unauthorized
from libdsec.projects import MAX_DEPTH, PERMISSIONS, ROOT, lineage
from libdsec.protocol.cluster_requests import DefineProject, IssueToken

Record = dict[str, Any]

PROJECTS = "projects/"
"""The prefix in etcd of the projects' records, by name."""
TOKENS = "tokens/"
"""The prefix of the tokens' records, by id."""
DEFAULT_TTL_S = 30 * 86400
MAX_TTL_S = 3650 * 86400
ID_DIGITS = 16
_MAX_RECORDS = 10_000
"""The limit on tokens and subprojects for each top-level project, and for the root."""
_UNKNOWN_TOKEN = "the token is unknown, or has expired or been revoked"


def is_hex(text: str, *, digits: int) -> bool:
    """Return whether the text is exactly that many lower-case hexadecimal digits."""
    return len(text) == digits and not text.strip("0123456789abcdef")


def top_level_project(name: str) -> str:
    """Return the ancestor directly below the root: "team" for "team/agent". The root is its own."""
    return name.partition("/")[0]


def hash_of(secret: str) -> str:
    """Return the hash that etcd keeps in the place of a token's secret."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def id_of(secret: str) -> str:
    """Return a token's public id, which is the start of its hash."""
    return hash_of(secret)[:ID_DIGITS]


def new_secret() -> str:
    return "dsec_" + secrets.token_hex(32)


def derive_secret(issuer_secret: str, request_id: bytes) -> str:
    """Return the secret of a new token. A request that is repeated gets the same one."""
    return "dsec_" + hmac.new(issuer_secret.encode(), request_id, "sha256").hexdigest()


def admin_token(digest: str, ttl: float, note: str) -> Record:
    """Return the record of a token that has every permission, and that no other token has made."""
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
    """Return the records that a new cluster starts with: an admin token, then the root project."""
    token = admin_token(hash_of(secret), DEFAULT_TTL_S, "the first")
    root = {"born": "", "permissions": PERMISSIONS, "quotas": {}}
    return {TOKENS + id_of(secret): token, PROJECTS + ROOT: root}


class Principal(NamedTuple):
    """An authenticated caller: its token, and what that token allows at present."""

    token_id: str
    project: str
    permissions: frozenset[str]
    expires_at: float

    def require(self, permission: str) -> None:
        """Raise Unauthorized unless the caller has the permission."""
        if permission not in self.permissions:
            raise Unauthorized(f"the token lacks the permission {permission!r}")


class AccessControl:
    """Authenticates tokens, and checks changes to projects and tokens, against etcd's records.

    A method that makes a record only checks and returns it. `delegation` stores it.
    """

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records

    def names(self, prefix: str) -> list[str]:
        """Return the names of all PROJECTS, or the ids of all TOKENS, in order."""
        return sorted(key.removeprefix(prefix) for key in self._records if key.startswith(prefix))

    def project(self, name: str) -> Record:
        """Return a project's record, or raise NotFound."""
        record = self._records.get(PROJECTS + name)
        if not record:
            raise NotFound(f"there is no project {name}")
        return record

    def permissions(self, name: str) -> frozenset[str]:
        """Return the permissions that a project and all the projects above it have in common."""
        own, *above = (self.project(each)["permissions"] for each in lineage(name))
        return frozenset(own).intersection(*above)

    def quota(self, name: str, kind: str) -> float:
        """Return the smallest quota of that kind among a project and the projects above it."""
        quotas = (self.project(each)["quotas"].get(kind, math.inf) for each in lineage(name))
        return float(min(quotas))

    def issuer_chain(self, token_id: str | None) -> list[str]:
        """Return the ids of a token, its issuer, and so on, as far as they are on record."""
        ids = []
        while token_id and TOKENS + token_id in self._records:
            ids.append(token_id)
            token_id = self._records[TOKENS + token_id]["issuer"]
        return ids

    def principal_of(self, token_id: str) -> Principal:
        """Return what a token allows, or raise Unauthorized if it has ended.

        A token can do no more than its project and its issuer still can.
        """
        token = self._records.get(TOKENS + token_id)
        if not token:
            raise Unauthorized(_UNKNOWN_TOKEN)
        if token["expires_at"] <= time.time():
            raise Unauthorized("the token has expired")
        if self._records.get(PROJECTS + token["project"], {}).get("born") != token["born"]:
            raise Unauthorized("the token's project has been removed")
        try:
            permissions = self.permissions(token["project"]).intersection(token["permissions"])
        except NotFound as error:
            raise Unauthorized(str(error)) from None
        if token["issuer"]:
            permissions &= self.principal_of(token["issuer"]).permissions
        return Principal(token_id, token["project"], permissions, token["expires_at"])

    def authenticate(self, secret: object) -> Principal:
        """Return the caller that a token's secret stands for, or raise Unauthorized."""
        if not secret or not isinstance(secret, str):
            raise Unauthorized("a cluster needs a token; set DSEC_TOKEN")
        principal = self.principal_of(id_of(secret))
        stored_hash = self._records[TOKENS + principal.token_id]["hash"]
        if not hmac.compare_digest(stored_hash, hash_of(secret)):
            raise Unauthorized(_UNKNOWN_TOKEN)
        return principal

    def _check_record_limit(self, name: str) -> None:
        top = top_level_project(name)
        owners = (
            record.get("project") or key.removeprefix(PROJECTS)
            for key, record in self._records.items()
            if key.startswith((PROJECTS, TOKENS))
        )
        if sum(top_level_project(owner) == top for owner in owners) >= _MAX_RECORDS:
            raise InvalidArgument(f"{top} has {_MAX_RECORDS} tokens and subprojects: the limit")

    def check_manages(self, principal: Principal, name: str) -> None:
        """Raise Unauthorized unless the caller may manage the project.

        A caller with "delegate" manages the projects below its own. An admin also manages the root.
        """
        principal.require("delegate")
        is_root = name == principal.project == ROOT and "admin" in principal.permissions
        if principal.project not in lineage(name)[1:] and not is_root:
            raise Unauthorized(f"{name} is not below the token's project, {principal.project}")

    def changed_project(self, principal: Principal, old: Record, asked: DefineProject) -> Record:
        """Return a project's record with the permissions and the quotas that were asked for."""
        is_root = asked.name == ROOT
        parent = ROOT if is_root else lineage(asked.name)[1]
        allowed = (principal.permissions & self.permissions(parent)) - {"admin"}
        if is_root and asked.permissions is not None:
            raise InvalidArgument(f"{ROOT} always has all permissions")
        default = frozenset(old.get("permissions", allowed))
        permissions = _delegated(asked.permissions, allowed=allowed, default=default)
        quotas = dict(old.get("quotas", {}))
        for kind, amount in (asked.quotas or {}).items():
            quotas.pop(kind, None)
            if amount is not None:
                quotas[kind] = amount
                limit = math.inf if is_root else self.quota(parent, kind)
                if amount > limit:
                    raise Unauthorized(f"{kind} can be {limit:g} at most, as in {parent}")
        return old | {"permissions": permissions, "quotas": quotas}

    def new_project(self, principal: Principal, request_id: bytes, asked: DefineProject) -> Record:
        """Return a new project's record. It may exist already only if this request made it."""
        name = asked.name
        born = hashlib.sha256(request_id).hexdigest()[:ID_DIGITS]
        existing = self._records.get(PROJECTS + name)
        if existing and existing["born"] != born:
            raise AlreadyExists(f"there is a project {name}")
        self._check_record_limit(name)
        return self.changed_project(principal, {"born": born}, asked)

    def new_token(self, principal: Principal, secret: str, asked: IssueToken) -> Record:
        """Return a new token's record, with no more rights and no longer life than the caller's."""
        principal.require("delegate")
        name = asked.project
        if principal.project not in lineage(name):
            raise Unauthorized(
                f"{name} is not the token's project, {principal.project}, or below it"
            )
        if len(self.issuer_chain(principal.token_id)) >= 2 * MAX_DEPTH:
            raise InvalidArgument(f"a token can be handed on {2 * MAX_DEPTH - 1} times at most")
        self._check_record_limit(name)
        allowed = principal.permissions & self.permissions(name)
        now = time.time()
        if asked.ttl is not None and now + asked.ttl > principal.expires_at:
            left = principal.expires_at - now
            raise Unauthorized(f"ttl can be {left:.0f} s at most, when the caller's token expires")
        return {
            "hash": hash_of(secret),
            "project": name,
            "born": self.project(name)["born"],
            "permissions": _delegated(
                asked.permissions, allowed=allowed, default=allowed - {"admin"}
            ),
            "expires_at": min(now + (asked.ttl or DEFAULT_TTL_S), principal.expires_at),
            "issuer": principal.token_id,
            "note": asked.note,
        }

    def may_revoke(self, principal: Principal, token_id: str) -> bool:
        """Return whether the caller may revoke a token.

        Any token may revoke itself and the tokens that came from it. With "delegate" it may revoke
        those of the projects below its own, and with "admin" as well, those of its own project.
        """
        if principal.token_id in self.issuer_chain(token_id):
            return True
        token = self._records.get(TOKENS + token_id)
        if not token or "delegate" not in principal.permissions:
            return False
        if token["project"] == principal.project:
            return "admin" in principal.permissions
        return principal.project in lineage(token["project"])


def _delegated(
    asked: frozenset[str] | None, *, allowed: frozenset[str], default: frozenset[str]
) -> list[str]:
    """Return the permissions that were asked for, or the default. Raise if any is not allowed."""
    if asked is None:
        return sorted(default)
    if beyond := asked - allowed:
        raise Unauthorized(f"{min(beyond)!r} is not a permission that can be handed on there")
    return sorted(asked)
