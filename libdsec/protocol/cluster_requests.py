"""The arguments of the operations that a coordinator answers itself.

The checks here are of their form. What a caller may ask for is up to `cluster/identity.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from libdsec import checks, projects
from libdsec.errors import InvalidArgument
from libdsec.protocol.decoding import EMPTY_IS_ABSENT, NIL_IS_ABSENT, Check, Request
from libdsec.protocol.requests import Flag


def _project(name: str, value: object) -> str:
    return projects.checked_name(value)


def _permissions(name: str, value: object) -> frozenset[str]:
    items = checks.items(name, value, len(projects.PERMISSIONS))
    return frozenset(checks.choice("a permission", each, projects.PERMISSIONS) for each in items)


def _quotas(name: str, value: object) -> dict[str, float | None]:
    if not isinstance(value, dict):
        raise InvalidArgument(f"{name} must be a map")
    quotas = {}
    for kind, amount in value.items():
        checks.choice("a quota's name", kind, projects.QUOTAS)
        quotas[kind] = None if amount is None else checks.number(kind, amount, 0, 1e15)
    return quotas


ProjectName = Annotated[str, _project]
Permissions = Annotated[frozenset[str] | None, _permissions, NIL_IS_ABSENT]


class Announce(Request):
    """A node tells a coordinator where it is. No client may send this, so it is in no table."""

    node: Annotated[str, Check(checks.text, 64)]
    address: Annotated[str, Check(checks.text, 300)]
    is_overflow: Flag = False
    proof: Annotated[str, Check(checks.text, 64)] = ""
    """A secret from the node's state directory, which shows that the id is its own."""


class Enroll(Request):
    """The holder of a join secret asks for a node's certificate. This is in no table either."""

    host: Annotated[str, Check(checks.text, 300)]
    public_key: Annotated[str, Check(checks.text, 1024)]


class OnNode(Request):
    """A request about one node of the cluster."""

    node: Annotated[str, Check(checks.text, 300)]


class DrainNode(OnNode):
    """Turn a node's draining on or off."""

    enabled: Flag


class ReserveNode(OnNode):
    """Keep a node for one project, or with None for all again."""

    project: Annotated[str | None, _project, NIL_IS_ABSENT] = None


class OnProject(Request):
    """A request about one project."""

    name: ProjectName


class DefineProject(OnProject):
    """Make a project, or change one."""

    permissions: Permissions = None
    quotas: Annotated[Mapping[str, float | None] | None, _quotas, EMPTY_IS_ABSENT] = None
    """The quotas that are to change. None as an amount removes one."""


class IssueToken(Request):
    """Make a token for a project, which lasts for `ttl` seconds."""

    project: ProjectName
    permissions: Permissions = None
    ttl: Annotated[float | None, checks.seconds, NIL_IS_ABSENT] = None
    note: Annotated[str, Check(checks.text, 256)] = ""


class RevokeToken(Request):
    """Revoke the token that has this id, and all that were made with it."""

    token: Annotated[str, Check(checks.text, 64)]
