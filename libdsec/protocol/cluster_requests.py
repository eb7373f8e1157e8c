"""The arguments of the operations that a coordinator answers itself.

These classes only declare them. The coordinator's handlers check each value as they use it, since
what is valid depends on the caller's own project and permissions.
"""

from __future__ import annotations

from typing import Annotated

from libdsec import checks
from libdsec.protocol.decoding import Check, Request
from libdsec.protocol.requests import Flag, Unchecked


class OnNode(Request):
    """A request about one node of the cluster."""

    node: Annotated[str, Check(checks.text, 300)]


class DrainNode(OnNode):
    """Turn a node's draining on or off."""

    enabled: Flag


class ReserveNode(OnNode):
    """Keep a node for one project, or with None for all again."""

    project: Unchecked = None


class OnProject(Request):
    """A request about one project."""

    name: Unchecked


class DefineProject(OnProject):
    """Make a project, or change one."""

    permissions: Unchecked = None
    quotas: Unchecked = None


class IssueToken(Request):
    """Make a token for a project, which lasts for `ttl` seconds."""

    project: Unchecked
    permissions: Unchecked = None
    ttl: Unchecked = None
    note: Unchecked = None


class RevokeToken(Request):
    """Revoke the token that has this id, and all that were made with it."""

    token: Annotated[str, Check(checks.text, 64)]
