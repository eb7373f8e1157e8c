"""The cases on the coordinator, in front of one real node or of many SIMULATED ones."""

import contextlib
import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from dsec.cluster import bootstrap
from dsec.dsecd.config import node_config
from dsec.tools.bench.cases.density import MIB
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, check, cpu_seconds_of, run_rounds, timed
from dsec.tools.harness import local_cluster
from dsec.tools.harness.nodes import memory_mb
from libdsec import DSecError, Unavailable
from libdsec.sync import DSecClient

_NODES = 160
_BURSTS = 12
_IN_A_BURST = 32  # for each sandbox of --burst-size


async def execute(bench: Bench) -> list[dict[str, Any]]:
    """Time a command through a coordinator, and the same command sent straight to its node."""
    host = node_config.with_storage(node_config.load(None), None)
    top = Path(tempfile.mkdtemp(dir=bench.scratch))
    storage = {"store": host.store, "cache_dir": host.cache_dir, "lazy_load": host.lazy_load}
    with (
        local_cluster.running(top, 1, 1, {**storage, "memory_mb": memory_mb()}) as cluster,
        local_cluster.client_of(cluster.variables) as through,
        DSecClient(f"unix://{top}/node-0/socket") as direct,
    ):
        relayed = through.run_container(bench.args)
        local = direct.attach(relayed.id)
        samplers = {
            "through a coordinator": timed(lambda: check(relayed.exec(COMMAND))),
            "direct": timed(lambda: check(local.exec(COMMAND))),
        }
        samples = await run_rounds(samplers, 5 * bench.samples)
    return [summarise("cluster-exec", "`sh -c true` in one live sandbox", "direct", samples)]


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 / MIB


def _start_simulation(top: Path, stack: contextlib.ExitStack) -> local_cluster.LocalCluster:
    """Start etcd, a coordinator with one worker, and the simulated nodes."""
    etcd, coordinator, *nodes = local_cluster.free_addresses(2 + _NODES)
    directories, variables = bootstrap.create_cluster(
        top / "authority", [coordinator], nodes, [etcd]
    )
    local = stack.enter_context(contextlib.closing(local_cluster.LocalCluster(variables, top)))
    local.start_control(directories[0], directories[1], workers=1)
    local.await_nodes(0)
    module = "dsec.tools.harness.simulated_nodes"
    local.start("simulated", [sys.executable, "-Pm", module, *map(str, directories[2:])])
    local.await_nodes(_NODES)
    return local


async def placement(bench: Bench) -> list[dict[str, Any]]:
    """Measure how fast and how evenly one coordinator worker places bursts of sandboxes."""
    count = _IN_A_BURST * bench.burst_size
    args = dataclasses.replace(bench.args, container_image="debian")
    rates = []  # creates for each second of the worker's CPU time
    wall_rates = []  # creates for each second that passes
    memory = []
    figures = {}
    with contextlib.ExitStack() as stack:
        local = _start_simulation(Path(tempfile.mkdtemp(dir=bench.scratch)), stack)
        parent = local.processes["coordinator"].pid
        worker = int(Path(f"/proc/{parent}/task/{parent}/children").read_text())
        client = stack.enter_context(local_cluster.client_of(local.variables))
        for number in range(1, _BURSTS + 1):
            used_s = cpu_seconds_of(worker)
            began = time.perf_counter()
            for each in client.create_many([args] * count):
                if isinstance(each, DSecError):
                    raise each
            rates.append(count / (cpu_seconds_of(worker) - used_s))
            wall_rates.append(count / (time.perf_counter() - began))
            loads = [each.sandboxes for each in client.list_nodes()]
            if sum(loads) != number * count:
                raise Unavailable(f"the nodes have {sum(loads)} sandboxes, of {number * count}")
            memory.append(_resident_mib(worker))
            if number in (1, _BURSTS):
                over = 100 * max(loads) / statistics.mean(loads) - 100
                figures[f"% that the fullest is over the mean, at {sum(loads)}"] = over
    figures["creates for each second of its CPU time, in the first burst"] = rates[0]
    figures["the same, in the median burst"] = statistics.median(rates)
    figures["creates a second, with the client and the nodes beside it"] = statistics.median(
        wall_rates
    )
    figures |= {f"its MiB at {n * count}": memory[n - 1] for n in (1, 2, _BURSTS // 2, _BURSTS)}
    description = f"one real worker places bursts of {count} on {_NODES} SIMULATED nodes"
    return [
        {"name": "cluster-placement", "description": description, "rows": [], "figures": figures}
    ]
