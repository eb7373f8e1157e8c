"""Sets the benchmarks up, runs them, and records where."""

import asyncio
import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsec.dsecd import config
from dsec.dsecd._native import remove_tree
from dsec.tools.bench import (
    clusters,
    containers,
    density,
    fncalls,
    forks,
    interaction,
    layers,
    network,
    peers,
    vms,
)
from dsec.tools.bench.remote import Remote
from dsec.tools.bench.turns import Bench
from libdsec import DSecClient, DSecContainerRunArgs, Unavailable, Unsupported, sync

FORMAT = 1
CASES = {
    "lifecycle": containers.lifecycle,
    "exec": containers.execute,
    "burst": containers.burst,
    "stop": containers.stop,
    "session": interaction.session,
    "files": interaction.files,
    "fork": forks.fork,
    "fncall": fncalls.fncall,
    "fncall-burst": fncalls.burst,
    "rules": network.rules,
    "domain": network.domain,
    "linked": network.linked,
    "density": density.density,
    "pause": density.pause,
    "ksm": density.ksm,
    "classes": density.classes,
    "overcommit": density.overcommit,
    "cluster-exec": clusters.execute,
    "cluster-placement": clusters.placement,
    "vm-start": vms.start,
    "vm-dax": vms.dax,
    "vm-balloon": vms.balloon,
    "vm-fork": vms.fork,
    "vm-restore": vms.restore,
}
LAYER_CASES = {
    "cold-start": layers.cold_start,
    "prefetch": layers.prefetch,
    "cached": layers.cached,
    "workspace": layers.workspace,
}


@dataclass(frozen=True)
class Settings:
    image: str
    samples: int
    burst_size: int
    bursts: int
    file_mb: int
    task: str | None
    count: int


def _copy_root(client: sync.DSecClient, image: str, root: Path) -> None:
    root.mkdir(mode=0o755)
    with (
        client.run_container(DSecContainerRunArgs(image, init_user="root")) as sandbox,
        subprocess.Popen(["tar", "-xC", root], stdin=subprocess.PIPE) as tar,
    ):
        assert tar.stdin is not None
        write = tar.stdin.write
        result = sandbox.exec(
            ["tar", "-cC", "/", "--one-file-system", "."],
            on_output=lambda stream, data: stream == "stdout" and write(data),
        )
    if result.exit_code or tar.returncode:
        raise Unavailable(f"cannot copy {image} out for the peers; it needs GNU tar")
    os.sync()


async def _run_cases(
    names: Sequence[str],
    settings: Settings,
    owner: sync.DSecClient,
    scratch: Path,
    say: Callable[[str], None],
) -> list[dict[str, Any]]:
    args = DSecContainerRunArgs(
        settings.image,
        memory_limit_mb=peers.MEMORY_MB,
        cpu_cores_limit=peers.CPU_CORES,
        pids_limit=peers.PIDS,
    )
    sizes = (settings.samples, settings.burst_size, settings.bursts, settings.file_mb)
    results = []
    async with DSecClient(owner.address) as client:
        bench = Bench(
            client, owner, args, scratch / "root", scratch, *sizes, settings.task, settings.count
        )
        with contextlib.ExitStack() as stack:
            if LAYER_CASES.keys() & {*names}:
                say("putting the image in S3 and in a registry ...")
                remote = Remote(bench.root, scratch, stack)
            for name in dict.fromkeys(names):
                say(f"running {name} ...")
                results += await (
                    CASES[name](bench) if name in CASES else LAYER_CASES[name](bench, remote)
                )
    return results


def run(names: Sequence[str], settings: Settings, say: Callable[[str], None]) -> dict[str, Any]:
    if shutil.which("crun") is None:
        raise Unsupported("the benchmarks need their peer: install `crun` (and runc, bubblewrap)")
    with sync.DSecClient.embedded() as owner:
        node = owner.node_info()
        scratch = Path(tempfile.mkdtemp(prefix="bench-", dir=config.load(None).state_dir))
        try:
            _copy_root(owner, settings.image, scratch / "root")
            with peers.hybrid_cgroups_hidden():
                cases = asyncio.run(_run_cases(names, settings, owner, scratch, say))
        finally:
            remove_tree(scratch)
    machine = {
        "kernel": platform.release(),
        "architecture": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "cgroup_version": node.cgroup_version,
        "python": platform.python_version(),
    }
    about = {"format": FORMAT, "time": time.time(), "version": node.version, "machine": machine}
    return about | {"settings": vars(settings), "cases": cases}
