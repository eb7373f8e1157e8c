"""The case on how a node's rate of sandboxes grows with its shards, and on what limits it."""

import asyncio
import contextlib
import dataclasses
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from dsec.dsecd.common.helper_process import children_of
from dsec.tools.bench import host, machine_time
from dsec.tools.bench.cases.network import RULES, node_on_a_private_network
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, check, cpu_seconds_of, run_rounds, wait_until_settled
from libdsec import DSecClient, DSecContainerRunArgs
from libdsec.protocol.shards import MAX_SHARDS

_LIVES_AT_ONCE = 32  # in each client
_CORES_PER_CLIENT = 8
_HELPERS = (b"dsec.dsecd.gateway", b"dsec.lazyfs.serving")


def _shard_counts() -> list[int]:
    """Return 1, 2, 4 and so on, up to a quarter of the cores, or 4 on a small host."""
    most = min(MAX_SHARDS, max(4, host.cores() // 4))
    return [1 << power for power in range(most.bit_length())]


def _live(address: str, args: DSecContainerRunArgs, count: int) -> None:
    """Take that many sandboxes through their lives, in a client's own process."""
    tickets = iter(range(count))

    async def work(client: DSecClient) -> None:
        for _ in tickets:
            async with await client.run_container(args) as sandbox:
                check(await sandbox.exec(COMMAND))

    async def run() -> None:
        async with DSecClient(address) as client:
            await asyncio.gather(*(work(client) for _ in range(_LIVES_AT_ONCE)))

    asyncio.run(run())


def _helpers_of(supervisor: int) -> list[int]:
    """Return the pids of the gateway and the layer server, of which a node has one each."""
    helpers = []
    for pid in children_of(supervisor):
        with contextlib.suppress(OSError):  # A job worker may have ended.
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if any(each in command for each in _HELPERS):
                helpers.append(pid)
    return helpers


async def _measure(
    bench: Bench, clients: ProcessPoolExecutor, shards: int, args: DSecContainerRunArgs
) -> tuple[list[float], dict[str, float]]:
    """Return the times of some bursts on a node with that many shards, and its figures."""
    client_count = math.ceil(host.cores() / _CORES_PER_CLIENT)
    shares = [len(range(n, bench.burst_size, client_count)) for n in range(client_count)]
    with node_on_a_private_network(bench, shards=shards) as (_, daemon):
        async with DSecClient(daemon.client.address) as client:

            async def burst() -> float:
                started = time.perf_counter()
                for each in [clients.submit(_live, client.address, args, n) for n in shares]:
                    each.result()
                await wait_until_settled(client)
                return time.perf_counter() - started

            await burst()  # It starts the clients and the helpers, and mounts the image.
            node = await client.node_info()
            serial = [node.pid, *_helpers_of(node.pid)]
            before = {pid: cpu_seconds_of(pid) for pid in (*serial, *node.shard_pids)}
            meter = machine_time.Meter(timeout_s=15)
            meter.wait_until_idle()
            sampler = meter.until_idle("all processes", burst, bench.burst_size)
            [times] = (await run_rounds({"": sampler}, bench.bursts, warm_up=0)).values()
            used_s = {pid: cpu_seconds_of(pid) - seconds for pid, seconds in before.items()}

    serial_s = sum(used_s[pid] for pid in serial) / (bench.bursts * bench.burst_size)
    return [*times], {
        **meter.figures(),
        "% of the daemon's CPU time in its busiest process": (
            100 * max(used_s.values()) / sum(used_s.values())
        ),
        "CPU ms for each life in the processes that exist once": 1e3 * serial_s,
        "lives a second that those would allow (DERIVED)": 1 / serial_s,
    }


async def scaling(bench: Bench) -> list[dict[str, Any]]:
    """Time sustained lives on nodes with ever more shards, without network rules and with them."""
    cases = []
    with ProcessPoolExecutor(host.cores(), multiprocessing.get_context("spawn")) as clients:
        for name, rules in (("scaling", None), ("scaling with rules", RULES)):
            args = dataclasses.replace(bench.args, network_rules=rules)
            samples = {}
            figures: dict[str, float] = {}
            for shards in _shard_counts():
                contender = f"shards = {shards}"
                samples[contender], found = await _measure(bench, clients, shards, args)
                figures |= {f"{contender}, {what}": value for what, value in found.items()}
            description = f"{bench.burst_size} sandboxes are made, run `sh -c true` and are stopped"
            case = summarise(name, description, "shards = 1", samples, bench.burst_size)
            cases.append(case | {"figures": figures})
    return cases
