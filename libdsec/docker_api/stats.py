"""The handler that reports what a container uses."""

import contextlib
import math
import time
from typing import Any

import anyio

from libdsec.docker_api.container import Container
from libdsec.docker_api.descriptions import timestamp
from libdsec.docker_api.exchange import JSON, Exchange
from libdsec.errors import SandboxEnded

_INTERVAL_S = 1


async def _sample(container: Container, before: dict[str, Any] | None) -> dict[str, Any]:
    used = await container.sandbox.stats(disk=False)
    info = container.last.info
    # Clients divide the container's CPU time by that of all the CPUs, and multiply by their number.
    cpus = math.ceil(info.cpu_cores_limit or 1)
    return {
        "id": container.id,
        "name": f"/{container.name}",
        "read": timestamp(time.time_ns()),
        "preread": before["read"] if before else timestamp(0),
        "cpu_stats": {
            "cpu_usage": {"total_usage": round(used.cpu_time_s * 1e9)},
            "system_cpu_usage": cpus * time.monotonic_ns(),
            "online_cpus": cpus,
        },
        "precpu_stats": before["cpu_stats"] if before else {"cpu_usage": {"total_usage": 0}},
        "memory_stats": {
            "usage": used.memory_bytes,
            "max_usage": used.memory_peak_bytes,
            "limit": info.memory_limit_mb << 20,
            "stats": {},
        },
        "pids_stats": {"current": used.threads, "limit": info.pids_limit},
        "blkio_stats": {},
        "networks": {},
    }


async def stats(exchange: Exchange, container: Container) -> None:
    sample = await _sample(container, None)
    if not exchange.flag("stream", default=True):
        if not exchange.flag("one-shot"):
            await anyio.sleep(_INTERVAL_S)
            sample = await _sample(container, sample)
        await exchange.reply(200, sample)
        return
    await exchange.begin(JSON)
    with contextlib.suppress(SandboxEnded):
        while True:
            await exchange.write_json(sample)
            await anyio.sleep(_INTERVAL_S)
            sample = await _sample(container, sample)
    await exchange.end()
