"""Tests that a plan from the cache is the plan that would have been built for the container."""

import dataclasses
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec.isolation import plan
from dsec.isolation.backend import Guards, Limits, Spec
from dsec.isolation.cgroups import CgroupTree
from dsec.isolation.container_plan import ContainerPlanner, Start
from dsec.isolation.id_ranges import IdRange
from dsec.isolation.plan_cache import PlanCache

PATHS = st.lists(st.sampled_from(["srv", "100%", "%(id)s", "%d", "\udcff"]), max_size=2).map(tuple)
SPECS = st.builds(
    Spec,
    id=st.binary(min_size=16, max_size=16).map(bytes.hex),
    layers=PATHS,
    limits=st.builds(
        Limits,
        memory_bytes=st.sampled_from([1 << 28, 1 << 32]),
        cpu_cores=st.sampled_from([None, 0.5]),
        pids=st.just(100),
        shm_bytes=st.just(1 << 20),
        disk_bytes=st.sampled_from([None, 1 << 30]),
    ),
    qos=st.just("best_effort"),
    hostname=st.text("a1-%", min_size=1, max_size=64),
    user=st.just("0"),
    workdir=st.just("/"),
    guards=st.builds(Guards, pinned=PATHS, protected=PATHS, hidden=PATHS),
)
IDS = st.builds(IdRange, st.just(-1), st.integers(1, 2**31), st.integers(1, 2**31))


@pytest.fixture(scope="module")
def planner(scratch):
    cgroups = CgroupTree(os.urandom(6).hex(), scratch() / "cgroups.json", None, lambda: None)
    yield ContainerPlanner(cgroups, has_quotas=False, tied=False)
    cgroups.close()


@given(SPECS, SPECS, IDS, IDS, st.sampled_from(Start))
def test_a_cached_plan_is_the_containers_own(planner, spec, other, ids, other_ids, start):
    cache = PlanCache(planner.plan)
    twin = dataclasses.replace(spec, id=other.id, hostname=other.hostname)
    for each, its_ids in ((spec, ids), (twin, other_ids), (other, ids)):
        expected = plan.encode(planner.plan(each, its_ids, start))
        assert cache.encoded(each, its_ids, start) == expected


@given(SPECS, IDS)
def test_a_host_name_cannot_add_an_action(planner, spec, ids):
    with pytest.raises(ValueError, match="NUL"):
        PlanCache(planner.plan).encoded(
            dataclasses.replace(spec, hostname="a\0setsid"), ids, Start.NOTHING
        )
