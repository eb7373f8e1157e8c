"""The calls on projects and tokens. `identity` decides, and these write."""

import math
import time

from dsec.cluster import identity, once
from dsec.cluster.identity import PROJECTS, TOKENS, Record
from dsec.cluster.route import OwnRoute
from dsec.cluster.view import View
from libdsec import checks
from libdsec.errors import InvalidArgument, NotFound, Unauthorized, Unavailable
from libdsec.projects import QUOTAS, ROOT, lineage
from libdsec.results import Project, Token

_LONGEST_LEASE_S = 9 * 10**9


def _project(view: View, name: str) -> Project:
    used = {
        kind: round(max(0, x), 3) for kind, x in zip(QUOTAS, view.quotas.used(name), strict=True)
    }
    permissions = sorted(view.directory.permissions(name))
    return Project(name, permissions, view.directory.project(name)["quotas"], used)


async def create_project(route: OwnRoute) -> object:
    view, (_, request_id, asked, _, _, holder) = route.view, route.request
    name = view.directory.below(holder, asked.get("name"))
    record = view.directory.new_project(holder, name, request_id, asked)
    if PROJECTS + name not in view.etcd.records:
        if once.is_done(route):
            raise Unavailable(f"the project {name} was made, and has since been removed")
        await once.put(route, PROJECTS + name, record, over=0)
    return vars(_project(view, name))


async def update_project(route: OwnRoute) -> object:
    view, asked, holder = route.view, route.request.arguments, route.request.holder
    old = view.directory.project(name := view.directory.below(holder, asked.get("name")))
    if not once.is_done(route):
        new = view.directory.changed_project(holder, name, old, asked)
        await once.put(route, PROJECTS + name, new, over=old["revision"])
    return vars(_project(view, name))


async def remove_project(route: OwnRoute) -> None:
    view, directory = route.view, route.view.directory
    name = directory.below(route.request.holder, route.request.arguments.get("name"))
    if not once.is_done(route):
        revision = directory.project(name)["revision"]
        await view.watcher.refresh()
        if name == ROOT or any(each.startswith(f"{name}/") for each in directory.names(PROJECTS)):
            raise InvalidArgument(f"{name} has projects below it, or is the root")
        if count := round(view.quotas.used(name)[0]):
            raise InvalidArgument(f"{name} still has {count} sandboxes")
        await once.put(route, PROJECTS + name, None, over=revision)
    for each in directory.names(TOKENS):
        token = view.etcd.records.get(TOKENS + each, {})
        born = view.etcd.records.get(PROJECTS + name, {}).get("born")  # It may have been made anew.
        if token.get("project") == name and token["born"] != born:
            await view.etcd.put(TOKENS + each, None)


async def list_projects(route: OwnRoute) -> None:
    view, own = route.view, route.request.holder.project
    await view.watcher.refresh()
    names = sorted(view.directory.names(PROJECTS), key=lambda name: name != own)
    await route.write_rows(_project(view, name) for name in names if own in lineage(name))


def describe_token(view: View, token_id: str, secret: str | None = None) -> Token:
    holder, record = view.directory.holder_of(token_id), view.etcd.records[TOKENS + token_id]
    rights = (holder.project, sorted(holder.permissions), holder.expires_at)
    return Token(token_id, *rights, record["issuer"], record["note"], secret)


async def lease_for(view: View, token: Record) -> int:
    """With it, etcd removes the token's record once the token has expired."""
    life_s = min(math.ceil(token["expires_at"] - time.time()) + 1, _LONGEST_LEASE_S)
    return await view.etcd.grant(life_s)


async def issue_token(route: OwnRoute) -> object:
    view, request = route.view, route.request
    secret = identity.next_secret(route.client.secret, request.id)
    record = view.directory.new_token(request.holder, secret, request.arguments)
    if (key := TOKENS + identity.id_of(secret)) not in view.etcd.records:
        if once.is_done(route):
            raise Unavailable("the token was made, and has since expired or been revoked")
        await once.put(route, key, record, over=0, lease=await lease_for(view, record))
    return vars(describe_token(view, identity.id_of(secret), secret))


async def revoke_token(route: OwnRoute) -> None:
    view, request = route.view, route.request
    token_id = checks.text("token", request.arguments.get("token"), 64)
    if not view.directory.may_revoke(request.holder, token_id):
        if request.resumed and TOKENS + token_id not in view.etcd.records:
            return
        raise NotFound(f"there is no token {token_id!r} that this one may revoke")
    made = [x for x in view.directory.names(TOKENS) if token_id in view.directory.chain(x)[1:]]
    route.outlasts_token = True  # it may be revoking its own
    for each in (token_id, *made):
        await view.etcd.put(TOKENS + each, None)


async def list_tokens(route: OwnRoute) -> None:
    view, tokens = route.view, []
    for each in view.directory.names(TOKENS):
        if view.directory.may_revoke(route.request.holder, each):
            try:
                tokens.append(describe_token(view, each))
            except Unauthorized:  # it has ended, and is about to be removed
                continue
    await route.write_rows(tokens)
