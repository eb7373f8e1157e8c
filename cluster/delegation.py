"""The handlers of the calls on projects and tokens. `identity` has the rules, and these write."""

import math
import time

from dsec.cluster import identity, receipts
from dsec.cluster.identity import PROJECTS, TOKENS, Record
from dsec.cluster.route import OwnRoute
from dsec.cluster.view import View
from libdsec.errors import InvalidArgument, NotFound, Unauthorized, Unavailable
from libdsec.projects import QUOTAS, ROOT, lineage
from libdsec.protocol.cluster_requests import DefineProject, IssueToken, OnProject, RevokeToken
from libdsec.results import Project, Token

_MAX_LEASE_S = 9 * 10**9  # etcd grants no longer lease.


def _describe_project(view: View, name: str) -> Project:
    usage = zip(QUOTAS, view.quotas.used(name), strict=True)
    return Project(
        name=name,
        permissions=sorted(view.access.permissions(name)),
        quotas=view.access.project(name)["quotas"],
        used={kind: round(max(0, amount), 3) for kind, amount in usage},
    )


async def create_project(route: OwnRoute, asked: DefineProject) -> object:
    view = route.view
    request = route.request
    name = asked.name
    view.access.check_manages(route.request.principal, name)
    record = view.access.new_project(request.principal, request.id, asked)
    if PROJECTS + name not in view.etcd.records:
        if receipts.is_done(route):
            raise Unavailable(f"the project {name} was made, and has since been removed")
        await receipts.put_once(route, PROJECTS + name, record, if_revision=0)
    return vars(_describe_project(view, name))


async def update_project(route: OwnRoute, asked: DefineProject) -> object:
    view = route.view
    request = route.request
    name = asked.name
    view.access.check_manages(route.request.principal, name)
    old = view.access.project(name)
    if not receipts.is_done(route):
        new = view.access.changed_project(request.principal, old, asked)
        await receipts.put_once(route, PROJECTS + name, new, if_revision=old["revision"])
    return vars(_describe_project(view, name))


async def remove_project(route: OwnRoute, asked: OnProject) -> None:
    """Remove a project that has no subprojects and no sandboxes, and then its tokens."""
    view = route.view
    name = asked.name
    view.access.check_manages(route.request.principal, name)
    if not receipts.is_done(route):
        revision = view.access.project(name)["revision"]
        await view.watcher.refresh()
        has_subprojects = any(each.startswith(f"{name}/") for each in view.access.names(PROJECTS))
        if name == ROOT or has_subprojects:
            raise InvalidArgument(f"{name} has projects below it, or is the root")
        if count := view.quotas.count_sandboxes(name):
            raise InvalidArgument(f"{name} still has {count} sandboxes")
        await receipts.put_once(route, PROJECTS + name, None, if_revision=revision)
    for token_id in view.access.names(TOKENS):
        token = view.etcd.records.get(TOKENS + token_id, {})
        # A new project may have taken the name by now, and its tokens must stay.
        born = view.etcd.records.get(PROJECTS + name, {}).get("born")
        if token.get("project") == name and token["born"] != born:
            await view.etcd.put(TOKENS + token_id, None)


async def list_projects(route: OwnRoute) -> None:
    """List the caller's own project, and then those below it."""
    view = route.view
    own = route.request.principal.project
    await view.watcher.refresh()
    names = sorted(view.access.names(PROJECTS), key=lambda name: name != own)
    await route.write_rows(_describe_project(view, name) for name in names if own in lineage(name))


def describe_token(view: View, token_id: str, secret: str | None = None) -> Token:
    """Return a token as the SDK shows it. Raise Unauthorized if it has ended."""
    principal = view.access.principal_of(token_id)
    record = view.etcd.records[TOKENS + token_id]
    return Token(
        id=token_id,
        project=principal.project,
        permissions=sorted(principal.permissions),
        expires_at=principal.expires_at,
        issuer=record["issuer"],
        note=record["note"],
        secret=secret,
    )


async def lease_for(view: View, token: Record) -> int:
    """Return a new lease, with which etcd removes the token's record once the token has expired."""
    life_s = min(math.ceil(token["expires_at"] - time.time()) + 1, _MAX_LEASE_S)
    return await view.etcd.grant_lease(life_s)


async def issue_token(route: OwnRoute, asked: IssueToken) -> object:
    view = route.view
    request = route.request
    secret = identity.derive_secret(route.client.secret, request.id)
    token_id = identity.id_of(secret)
    record = view.access.new_token(request.principal, secret, asked)
    if TOKENS + token_id not in view.etcd.records:
        if receipts.is_done(route):
            raise Unavailable("the token was made, and has since expired or been revoked")
        lease = await lease_for(view, record)
        await receipts.put_once(route, TOKENS + token_id, record, if_revision=0, lease=lease)
    return vars(describe_token(view, token_id, secret))


async def revoke_token(route: OwnRoute, asked: RevokeToken) -> None:
    """Remove a token, and every token that came from it."""
    view = route.view
    request = route.request
    token_id = asked.token
    if not view.access.may_revoke(request.principal, token_id):
        if request.resumed and TOKENS + token_id not in view.etcd.records:
            return  # An earlier attempt has removed it.
        raise NotFound(f"there is no token {token_id!r} that this one may revoke")
    descendants = [
        each for each in view.access.names(TOKENS) if token_id in view.access.issuer_chain(each)[1:]
    ]
    route.outlasts_token = True  # The caller may be revoking its own token.
    for each in (token_id, *descendants):
        await view.etcd.put(TOKENS + each, None)


async def list_tokens(route: OwnRoute) -> None:
    """List the tokens that the caller may revoke."""
    view = route.view
    tokens = []
    for token_id in view.access.names(TOKENS):
        if view.access.may_revoke(route.request.principal, token_id):
            try:
                tokens.append(describe_token(view, token_id))
            except Unauthorized:  # The token has ended, and is about to be removed.
                continue
    await route.write_rows(tokens)
