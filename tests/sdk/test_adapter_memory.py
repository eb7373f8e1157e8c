"""Where a harness sets no memory limit, its sandbox gets as much as the node can deliver."""

import contextlib
import types

import pytest

from dsec.dsecd.backends.base import Request
from dsec.dsecd.backends.vm import sizing
from dsec.dsecd.backends.vm.settings import VmSettings
from dsec.memory.budget import Budget, Reading
from dsec.memory.node_memory import NodeMemory
from libdsec import DSecContainerRunArgs, InvalidArgument
from libdsec.adapters._compose import services_of
from libdsec.adapters._defaults import run_args
from support.clusters import Cluster
from support.nodes import NODE_MEMORY_MB

GIB = 1 << 30


def args_of_service(tmp_path, **service):
    document = {"services": {"main": {"image": "debian", **service}}}
    return run_args("container", "debian", services_of(document, tmp_path, {})["main"].run_args)


def skip_without_room():
    """The node has to be able to get twice the limit, beside the host's other programs."""
    with open("/proc/meminfo") as meminfo:
        available_mb = next(int(x.split()[1]) for x in meminfo if "MemAvailable" in x) >> 10
    if NODE_MEMORY_MB < 6144 or available_mb < 14 << 10:
        pytest.skip("the host has less than 14 GiB to spare")


@pytest.mark.parametrize(
    ("host_gib", "capacity_gib", "obtainable_gib", "expected_gib"),
    [(64, None, 64, 30), (64, None, 21, 10), (64, 6, 60, 6), (1536, None, 1500, 750)],
)
def test_the_deliverable_limit_is_covered_by_the_headroom(
    host_gib, capacity_gib, obtainable_gib, expected_gib
):
    budget = Budget.of(host_gib * GIB, capacity_gib and capacity_gib * GIB)
    limit = budget.deliverable_limit_mb(obtainable_gib * GIB) << 20
    assert limit == expected_gib * GIB
    sizes = {"free_outside": obtainable_gib * GIB, "largest_limit": limit, "largest_need": limit}
    reading = budget.reading(now=0, used=0, swap_free=0, **sizes)
    assert reading.free - reading.unclaimed >= limit


@pytest.mark.parametrize("host_gib", [2, 7, 30, 750])
def test_a_chosen_limit_leaves_room_for_the_guests_kernel_and_qemu(host_gib):
    settings = VmSettings("microvm")

    def host_bytes(memory_mb):
        sizes = {"cores": None, "disk_mb": None, "local_layers": (), "local_at": None}
        request = Request(settings=vars(settings), memory_mb=memory_mb, state=None, **sizes)
        return sizing.hardware_for(request, settings, [4 * GIB], has_balloon=True).max_host_bytes

    limit_mb = sizing.limit_within(settings, host_gib << 10)
    assert 0 < limit_mb <= sizing.MAX_MEMORY_MB
    assert host_bytes(limit_mb) <= host_gib * GIB
    assert limit_mb == sizing.MAX_MEMORY_MB or host_bytes(limit_mb + 1024) > host_gib * GIB


def test_cached_files_do_not_raise_the_deliverable_limit():
    memory = object.__new__(NodeMemory)
    memory.budget = Budget.of(64 * GIB, None)
    memory.read = lambda: Reading(used=15 * GIB)
    memory.cgroup = types.SimpleNamespace(footprint=lambda: 1 * GIB)
    memory._free_outside = 30 * GIB  # with the sandboxes' 14 GiB of cached files
    assert memory.deliverable_limit_mb() == 15 << 10


def test_a_workdir_cannot_start_at_home(client):
    with pytest.raises(InvalidArgument, match="write the home"):
        client.run_container(DSecContainerRunArgs("debian", workdir="~/work"))


def test_a_limit_that_is_given_holds(client, tmp_path):
    for args, expected_mb in (
        (args_of_service(tmp_path, mem_limit="64m"), 64),
        (run_args("container", "debian", {"memory_limit_mb": 128}), 128),
        (run_args("container", "debian", {"memory_up_to_mb": 256}), 256),
    ):
        with client.run_container(args) as sandbox:
            assert sandbox.info().memory_limit_mb == expected_mb
    with pytest.raises(InvalidArgument, match="memory_up_to_mb"):
        client.run_container(DSecContainerRunArgs("debian", memory_up_to_mb="all"))


@pytest.mark.slow
def test_a_program_may_pass_4_gib_and_a_bomb_is_still_the_agents_fault(new_node, tmp_path):
    node = new_node()
    skip_without_room()
    with node.client.run_container(args_of_service(tmp_path)) as sandbox:
        assert sandbox.exec(["python3", "-c", "b'x' * (4300 << 20)"]).exit_code == 0
        bomb = "kept = []\nwhile True: kept.append(b'x' * (64 << 20))"
        assert sandbox.exec(["python3", "-c", bomb]).outcome == "out_of_memory"
        assert not sandbox.info().platform_faults


@pytest.mark.slow
def test_through_a_coordinator_the_node_chooses_unless_a_quota_counts(scratch, storage, importer):
    skip_without_room()
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage])
        stack.enter_context(cluster.entered())
        admin = stack.enter_context(cluster.client())
        project = admin.create_project("counted", quotas={"memory_mb": 8192})
        counted = stack.enter_context(cluster.client(admin.issue_token(project.name).secret))

        def limit_mb(client):
            sandbox = stack.enter_context(client.run_container(run_args("container", "debian")))
            return sandbox.info().memory_limit_mb

        assert [limit_mb(counted), limit_mb(counted)] == [4096, 4096]
        assert limit_mb(admin) > 4096
