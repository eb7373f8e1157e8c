"""No chain of delegation exceeds its parent. This is the coordinator's own logic, with no I/O."""

import contextlib
import math
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.cluster import identity
from dsec.cluster.identity import PROJECTS, TOKENS, Directory
from dsec.cluster.quotas import Quotas
from libdsec import DSecError
from libdsec.projects import PERMISSIONS, QUOTAS, lineage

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


def take(records, secrets, action, who, name, asked):
    directory = Directory(records)
    holder = directory.holder(secrets[-1 - who % len(secrets)])
    if action == "issue":
        record = directory.new_token(
            holder, secret := os.urandom(8).hex(), asked | {"project": name}
        )
        records[TOKENS + identity.id_of(secret)] = record
        secrets.append(secret)
    elif action == "revoke":
        target = identity.id_of(secrets[-1])
        if len(secrets) > 1 and directory.may_revoke(holder, target):
            records.pop(TOKENS + target)
    else:
        name = directory.below(holder, name)
        assert holder.project in lineage(name)[1:] or "admin" in holder.permissions
        records[PROJECTS + name] = (
            directory.new_project(holder, name, os.urandom(16), asked)
            if action == "create"
            else directory.changed_project(holder, name, directory.project(name), asked)
        )


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=8, max_size=30))
def test_no_chain_of_delegation_exceeds_its_parent(steps):
    records, secrets = identity.first_records("first"), ["first"]
    directory, quotas = Directory(records), Quotas(records)
    for step in steps:
        with contextlib.suppress(DSecError):
            take(records, secrets, *step)
        for name in directory.names(PROJECTS):
            for parent in lineage(name)[1:2]:
                assert directory.permissions(name) <= directory.permissions(parent) - {"admin"}
                room = (quotas.headroom(each) or [math.inf] * 4 for each in (name, parent))
                assert all(own <= above for own, above in zip(*room, strict=True))
        for token in directory.names(TOKENS):
            try:
                holder = directory.holder_of(token)
            except DSecError:
                continue
            assert holder.permissions <= directory.permissions(holder.project)
            if issuer_id := records[TOKENS + token]["issuer"]:
                issuer = directory.holder_of(issuer_id)
                assert holder.permissions <= issuer.permissions
                assert holder.expires_at <= issuer.expires_at
                assert issuer.project in lineage(holder.project)
