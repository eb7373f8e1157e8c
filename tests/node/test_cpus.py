"""Tests CPU classes, and the placement of sandboxes on CPUs and NUMA nodes."""

import contextlib
import ctypes
import os
from collections import Counter
from pathlib import Path

import pytest

from dsec.cpusched.placement import CpuPlacement, CpuPlacer, numa_nodes
from dsec.isolation.cgroup_host import find_own_cgroups
from libdsec import DSecContainerRunArgs
from support.nodes import BIN, SLOWNESS

SPIN = "taskset -c 0 sh -c 'while :; do :; done'"


@pytest.mark.parametrize(
    ("limits", "before"),
    [({"cpu_cores_limit": 0.02}, ":"), ({}, f"for n in $(seq 30); do {SPIN} & done")],
    ids=["its limit", "its own processes"],
)
def test_a_sandbox_that_slows_itself_just_times_out(two_cpu_node, limits, before):
    with two_cpu_node.run(qos="latency_sensitive", **limits) as sandbox:
        sandbox.run_shell(before)
        result = sandbox.run_shell(SPIN, timeout=2 * SLOWNESS)
    assert result.outcome == "timed_out" and result.cpu_time_s < 0.15 * result.duration_s


def test_a_sandbox_cannot_raise_its_class(sandbox):
    for attempt in (
        "chrt --fifo 1 true",
        "python3 -c 'import os; os.nice(-1)'",
        "python3 -c 'import ctypes; exit(-ctypes.CDLL(None).prctl(62, 1, 0, 1, 0))'",
        "echo 0 >$(find /sys/fs/cgroup -name cpu.idle | head -1)",
        "echo -1 >/proc/self/oom_score_adj",
    ):
        assert sandbox.run_shell(attempt).exit_code == 1, attempt


def test_narrow_cpus_keeps_sandboxes_apart(new_node):
    client = new_node(narrow_cpus=True).client
    args = DSecContainerRunArgs("debian", cpu_cores_limit=0.5)
    sandboxes = [client.run_container(args) for _ in os.sched_getaffinity(0)][:64]
    assert sandboxes[0].exec(["nproc"]).stdout == "1\n"
    allowed = {each.run_shell("grep Cpus_allowed: /proc/self/status").stdout for each in sandboxes}
    assert len(allowed) == len(sandboxes)


def test_placement_on_a_simulated_large_host():
    nodes = {0: [*range(16)], 1: [*range(16, 24)]}
    placer = CpuPlacer(nodes, True, has_cpuset=False)
    placements = [placer.choose(1.5) for _ in range(12)]
    assert Counter(each.numa_node for each in placements) == {0: 8, 1: 4}
    assert sorted(cpu for each in placements for cpu in each.cpus) == [*range(24)]
    assert all({*each.cpus} <= {*nodes[each.numa_node]} for each in placements)
    placer.count(placements[1], -1)
    assert placer.choose(2) == placements[1]
    assert placer.choose(None) == CpuPlacement(0, nodes[0]) and placer.choose(12).numa_node == 0
    assert placer.choose(20).numa_node is None and placer.choose(99) == CpuPlacement()


@pytest.mark.skipif(len(numa_nodes()) < 2, reason="this host has one NUMA node")
def test_sandboxes_are_spread_over_numa_nodes_and_kept_there(new_node):
    node, nodes = new_node(), numa_nodes()
    script = """import os, re
os.sched_setaffinity(0, range(os.cpu_count()))
heap = b"x" * (40 << 20)
mask = re.search(r"Cpus_allowed:(.*)", open("/proc/self/status").read())[1].replace(",", "")
print([cpu for cpu in range(4 * len(mask)) if int(mask, 16) >> cpu & 1])
pages = re.findall(r" N(\\d+)=(\\d+)", open("/proc/self/numa_maps").read())
print(max(pages, key=lambda each: int(each[1]))[0])"""
    homes = []
    for _ in nodes:
        sandbox = node.client.run_container(DSecContainerRunArgs("debian"))
        homes.append(home := sandbox.info().numa_node)
        assert sandbox.exec(["python3", "-c", script]).stdout == f"{nodes[home]}\n{home}\n"
        node.restart()
    assert sorted(homes) == [*nodes]


def has_core_scheduling():
    cookie = ctypes.c_uint64()
    return ctypes.CDLL(None).prctl(62, 0, 0, 0, ctypes.byref(cookie)) == 0


@pytest.mark.skipif(not has_core_scheduling(), reason="this host has no core scheduling")
def test_a_latency_sensitive_sandbox_shares_no_core(create):
    siblings = Path("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list").read_text()
    cpus = siblings.strip().replace("-", ",").split(",")

    def share_of_a_thread(qos):
        spin = "exec taskset -c {} sh -c 'while :; do :; done'"
        sees_all_projects = {
            "qos": qos,
            "cpu_cores_limit": os.cpu_count(),
        }  # under their real numbers
        with create(**sees_all_projects) as first, create(**sees_all_projects) as second:
            first.spawn(["sh", "-c", spin.format(cpus[0])])
            result = second.run_shell(spin.format(cpus[1]), timeout=5)
        return result.cpu_time_s / result.duration_s

    apart, together = map(share_of_a_thread, ("latency_sensitive", "best_effort"))
    print(f"share of a thread: {apart:.2f} with core scheduling, {together:.2f} without")
    assert apart < 0.7 * together


def test_a_limit_above_the_daemons_own_is_taken(start_node):
    own = find_own_cgroups()
    with contextlib.ExitStack() as stack:
        command = [BIN / "dsecd"]
        if own.version == 1:  # which, unlike v2, refuses such a quota
            (pod := own.directories["cpu"] / f"test-pod-{os.getpid()}").mkdir()
            stack.callback(pod.rmdir)
            (pod / "cpu.cfs_quota_us").write_text("90000")
            command = ["sh", "-c", 'echo $$ >"$0/cgroup.procs"; exec "$@"', pod, *command]
        node = stack.enter_context(start_node(command=command))
        assert node.run(cpu_cores_limit=1.5).run_shell("echo up").stdout == "up\n"
