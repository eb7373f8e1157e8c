"""The case on a store with very many names."""

import asyncio
import contextlib
import dataclasses
import hashlib
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from dsec.lazyfs.store import listing
from dsec.lazyfs.store.catalog import Image, directory_of, image_digest, name_key
from dsec.lazyfs.store.index import Index, layer_key
from dsec.tools.bench import disk, peers
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, run_rounds, timed, wait_until_settled
from dsec.tools.harness.nodes import Daemon, daemon
from libdsec import DSecClient
from libdsec.projects import ROOT

_FEW = 100
_MANY_FOR_EACH_SAMPLE = 500
_MOST = 100_000


def _fill(store: Path, count: int) -> None:
    """Write names straight into a store, each with a layer of its own that is only zeros."""
    for number in range(count):
        index = Index()
        index.append(hashlib.sha256(b"%d" % number).digest(), 4096, 0, 0, 0)
        layers = [index.digest]
        image = Image(
            name=f"tasks/repository-{number}",
            digest=image_digest(layers, {}),
            layers=layers,
            config={},
            size_bytes=4096,
            created_at=time.time(),
            source="bench",
        )
        entry = listing.entry_key(directory_of(ROOT), image.kind, listing.entry_of(image.name))
        (store / layer_key(index.digest)).write_bytes(index.encode())
        (store / name_key(image.name)).write_bytes(image.encode())
        (store / entry).touch()


def _life(bench: Bench, client: DSecClient) -> Sampler:
    async def sample() -> float:
        args = dataclasses.replace(bench.args, container_image="root")
        started = time.perf_counter()
        async with await client.run_container(args) as sandbox:
            elapsed = time.perf_counter() - started
            check(await sandbox.exec(peers.COMMAND))
        await wait_until_settled(client)
        return elapsed

    return sample


def _first_page(node: Daemon) -> Sampler:
    program = Path(sys.executable).with_name("dsecctl")
    command = [str(program), f"--address={node.client.address}", "image", "ls", f"--limit={_FEW}"]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))


def _first_page_by_sdk(node: Daemon) -> Sampler:
    return timed(lambda: node.client.list_images(limit=_FEW))


async def size(bench: Bench) -> list[dict[str, Any]]:
    """Time a listing and a create on a store with very many names, beside one with a few."""
    many = min(_MOST, _MANY_FOR_EACH_SAMPLE * bench.samples)
    small, large = f"{_FEW} names", f"{many} names"
    tarball = bench.scratch / "root.tar"
    subprocess.run(["tar", "-cf", tarball, "-C", bench.root, "."], check=True)
    async with contextlib.AsyncExitStack() as stack:
        nodes = {}
        creates = {}
        for name, count in ((small, _FEW), (large, many)):
            store = bench.scratch / f"store-{count}"
            node = stack.enter_context(daemon(bench.scratch, store=store))
            node.client.import_image(tarball, "root")
            node.client.list_images()
            _fill(store, count)
            nodes[name] = node
            client = await stack.enter_async_context(DSecClient(node.client.address))
            creates[name] = _life(bench, client)
        disk.sync(bench.scratch)
        rounds = max(1, bench.samples // 10)
        listings = await run_rounds({name: _first_page(nodes[name]) for name in nodes}, rounds)
        calls = await run_rounds({name: _first_page_by_sdk(nodes[name]) for name in nodes}, rounds)
        lives = await run_rounds(creates, bench.samples)
        collecting = asyncio.create_task(client.gc_images())
        during = f"{large}, during gc"
        lives[during] = []
        while not collecting.done() or not lives[during]:
            lives[during].append(await creates[large]())
            await asyncio.sleep(0.1)
        await collecting
    return [
        summarise("image ls", "the first page of `dsecctl image ls`", small, listings),
        summarise("list_images", "the same page, through the SDK", small, calls),
        summarise("create in a large store", "a create of a cached image", small, lives),
    ]
