"""Sets the benchmarks up, runs them, and records the results with the machine that gave them."""

import asyncio
import contextlib
import importlib
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsec.dsecd.config import node_config
from dsec.tools.bench import catalog, disk, host, peers
from dsec.tools.bench.catalog import CASES
from dsec.tools.bench.remote import Remote
from dsec.tools.bench.results.runs import FORMAT
from dsec.tools.bench.rounds import Bench, busy_seconds
from dsec.tools.harness import cgroup_views, nodes
from dsec.tools.harness.bounded_run import BoundedRun, bounded_run
from dsec.tools.images import bootstrap, guests
from libdsec import DSecClient, DSecContainerRunArgs, DSecError, Unavailable, Unsupported, sync

Say = Callable[[str], None]
"""A function that shows the user one line of progress."""


@dataclass
class Settings:
    """The options of `dsecctl bench run`.

    None asks for a size that suits the host, or for each case's own image.
    """

    image: str | None
    samples: int
    burst_size: int | None
    bursts: int
    file_mb: int | None
    task: str | None
    count: int | None

    def sizes(self) -> dict[str, Any]:
        """Return the sizes as fields of `Bench`, with this host's defaults filled in."""
        count = min(3200, nodes.memory_mb() // 4)
        return {
            "samples": self.samples,
            "burst_size": self.burst_size or min(500 * host.cores(), count),
            "bursts": self.bursts,
            "file_mb": self.file_mb or min(1024, host.memory_mb() // 16),
            "task": self.task,
            "count": self.count or count,
        }


def _build_missing_images(
    owner: sync.DSecClient, names: Sequence[str], image: str | None, say: Say
) -> None:
    """Store the images and the kernel that the cases need, if they are missing."""
    stored = {each.name for each in (*owner.list_images(), *owner.list_layers())}
    needed = set() if image else {CASES[each].image for each in names}
    for name in needed - stored:
        say(f"building the image {name} ...")
        include = [catalog.LARGE_PACKAGES] if name == catalog.LARGE else []
        suite = catalog.LARGE_SUITE if include else None
        bootstrap.bootstrap_image(owner, name, lambda progress: None, suite=suite, include=include)
    kernel = node_config.load(None).vm_kernel
    if kernel not in stored and any(CASES[each].needs_kernel for each in names):
        say("preparing the microVMs' kernel ...")
        with (
            contextlib.suppress(Unsupported),
            guests.kernel_directory(None, None, None) as directory,
        ):
            guests.store_kernel(owner, directory, kernel)


def _copy_root(client: sync.DSecClient, image: str, root: Path) -> None:
    """Unpack an image into the directory `root`, for the peers to run."""
    client.run_container(DSecContainerRunArgs(image)).stop()  # which pulls it, if it is missing
    layers = client.inspect_image(image).layers
    disk.require_space(root.parent, sum(layer.size_bytes for layer in layers))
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
    disk.sync(root)


async def _run_case(name: str, bench: Bench, remote: Remote | None) -> list[dict[str, Any]]:
    module, function = CASES[name].function.split(".")
    case = getattr(importlib.import_module(f"{__package__}.cases.{module}"), function)
    busy_s = busy_seconds()
    results = await case(bench, remote) if remote else await case(bench)
    whole = {"the machine's CPU seconds for the whole case": busy_seconds() - busy_s}
    for each in results:
        # A case's own figure, which includes deferred teardown, replaces that from its rounds.
        each["figures"] = each.pop("costs", {}) | each.get("figures", {})
        each |= {"case": name, "is_its_own_peer": CASES[name].is_its_own_peer}
    results[-1]["figures"] |= whole
    return [*results]


def _stop_all_sandboxes(owner: sync.DSecClient) -> None:
    """Stop what a failed case has left running, since it would slow the next case."""
    with contextlib.suppress(DSecError):  # the next case will tell of a dead daemon
        owner.drain(stop=True)
        owner.drain(False)


async def _run_cases(
    names: Sequence[str],
    settings: Settings,
    owner: sync.DSecClient,
    bounded: BoundedRun,
    scratch: Path,
    say: Say,
) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
    """Return the results, and the reason for each case that was `skipped` or has `failed`."""
    results: list[dict[str, Any]] = []
    missing: dict[str, dict[str, str]] = {"skipped": {}, "failed": {}}
    roots: dict[str, Path] = {}
    remote = None
    async with DSecClient(owner.address) as client, contextlib.AsyncExitStack() as stack:
        for name in names:
            image = settings.image or CASES[name].image
            say(f"running {name} ...")
            bounded.set_case(f"bench {name}")
            try:
                if not settings.image:
                    # This fails if the image has gone, where a create would pull one of that name.
                    owner.inspect_image(image)
                if image not in roots:
                    root = scratch / f"root-{name}"
                    _copy_root(owner, image, root)
                    roots[image] = root
                args = DSecContainerRunArgs(image, peers.MEMORY_MB, peers.CPU_CORES, peers.PIDS)
                bench = Bench(client, owner, args, roots[image], scratch, **settings.sizes())
                if CASES[name].is_remote and remote is None:
                    with contextlib.ExitStack() as servers:
                        remote = Remote(bench.root, scratch, bounded, servers)
                        stack.enter_context(servers.pop_all())
                results += await _run_case(name, bench, remote if CASES[name].is_remote else None)
            except Exception as error:  # an hour's other results are worth keeping
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                kind = "skipped" if isinstance(cause, Unsupported) else "failed"
                missing[kind][name] = f"{type(cause).__name__}: {cause}"
                say(f"{name} {kind}: {missing[kind][name]}")
                _stop_all_sandboxes(owner)
    return results, missing


def run(
    names: Sequence[str], settings: Settings, log_directory: Path | None, say: Say
) -> dict[str, Any]:
    """Run these cases on a private daemon, and return the document that `results.runs` reads.

    The vitals log goes in `log_directory`, or by default in the state directory.
    """
    if shutil.which("crun") is None:
        raise Unsupported("the benchmarks need their peer: install `crun` (and runc, bubblewrap)")
    state_dir = node_config.load(None).state_dir
    with bounded_run((log_directory or state_dir) / "vitals.log", "bench, preparing") as bounded:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch = bounded.make_directory(state_dir, "bench-")
        with sync.DSecClient.embedded(config=nodes.write_hosts_config(scratch)) as owner:
            node = owner.node_info()
            _build_missing_images(owner, names, settings.image, say)
            cgroup_views.arrange(bounded)
            cases, missing = asyncio.run(_run_cases(names, settings, owner, bounded, scratch, say))
        used = {"image": settings.image} | settings.sizes()
    return {
        "format": FORMAT,
        "time": time.time(),
        "version": node.version,
        "commit": host.commit(),
        "machine": host.describe(state_dir, node.cgroup_version),
        "settings": used,
        "cases": cases,
        **missing,
    }
