"""No chain of delegation exceeds its parent. This is the coordinator's own logic, with no I/O."""

import contextlib
import math
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.cluster import identity
from dsec.cluster.identity import PROJECTS, TOKENS, AccessControl
from dsec.cluster.quotas import Quotas
from libdsec import DSecError
from libdsec.projects import PERMISSIONS, QUOTAS, ROOT, lineage
from libdsec.protocol.cluster_requests import DefineProject, IssueToken
from libdsec.protocol.decoding import decode

NAMES = st.sampled_from(["default", "a", "b", "a/a", "a/b", "a/a/a"])
ASKED = st.fixed_dictionaries(
    {
        "permissions": st.none()
        | st.lists(st.sampled_from(PERMISSIONS), unique=True).map(lambda x: [*{*x, "delegate"}]),
        "quotas": st.dictionaries(st.sampled_from(QUOTAS[:2]), st.none() | st.integers(0, 9)),
        "ttl": st.none() | st.integers(1000, 10**9),
    }
)
STEPS = st.tuples(
    st.sampled_from(["create", "create", "issue", "issue", "update", "revoke"]),
    st.integers(0, 20),
    NAMES,
    ASKED,
)


def take_step(records, secrets, action, who, name, asked):
    """Change the records as a coordinator would, on behalf of the token that `who` picks."""
    access = AccessControl(records)
    principal = access.authenticate(secrets[-1 - who % len(secrets)])
    if action == "issue":
        secret = os.urandom(8).hex()
        given = {"project": name, "permissions": asked["permissions"], "ttl": asked["ttl"]}
        record = access.new_token(principal, secret, decode(IssueToken, given))
        records[TOKENS + identity.id_of(secret)] = record
        secrets.append(secret)
    elif action == "revoke":
        target = identity.id_of(secrets[-1])
        if len(secrets) > 1 and access.may_revoke(principal, target):
            records.pop(TOKENS + target)
    else:
        given = {"name": name, "permissions": asked["permissions"], "quotas": asked["quotas"]}
        definition = decode(DefineProject, given)
        access.check_manages(principal, name)
        assert principal.project in lineage(name)[1:] or "admin" in principal.permissions
        records[PROJECTS + name] = (
            access.new_project(principal, os.urandom(16), definition)
            if action == "create"
            else access.changed_project(principal, access.project(name), definition)
        )


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=8, max_size=30))
def test_no_chain_of_delegation_exceeds_its_parent(steps):
    records = identity.first_records("first")
    secrets = ["first"]
    access = AccessControl(records)
    quotas = Quotas(records)
    for action, who, project, asked in steps:
        with contextlib.suppress(DSecError):
            take_step(records, secrets, action, who, project, asked)
        for name in access.names(PROJECTS):
            if name != ROOT:
                parent = lineage(name)[1]
                assert access.permissions(name) <= access.permissions(parent) - {"admin"}
                headroom = (quotas.headroom(each) or [math.inf] * 4 for each in (name, parent))
                assert all(own <= above for own, above in zip(*headroom, strict=True))
        for token in access.names(TOKENS):
            try:
                principal = access.principal_of(token)
            except DSecError:
                continue
            assert principal.permissions <= access.permissions(principal.project)
            if issuer_id := records[TOKENS + token]["issuer"]:
                issuer = access.principal_of(issuer_id)
                assert principal.permissions <= issuer.permissions
                assert principal.expires_at <= issuer.expires_at
                assert issuer.project in lineage(principal.project)
