"""The case on forks."""

import asyncio
import contextlib
import dataclasses
import io
import random
import tarfile
import time
from typing import Any

from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, Sampler, check, run_rounds
from libdsec import DSecError, Sandbox

_COUNT = 16
_BYTES = 10_000_000
_UNPACK = ["tar", "-xC", "/"]
_A_CHANGE = "/work/0/0"
_PEER = "create, and unpack a tarball"
_LARGE_IMAGE = "dsec-bench-fork"


def _tarball(files: int) -> bytes:
    """Return a tarball of `_BYTES` of random data, divided among this many files."""
    rng = random.Random(0)
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for number in range(files):
            entry = tarfile.TarInfo(f"work/{number // 10}/{number}")
            entry.size = _BYTES // files
            archive.addfile(entry, io.BytesIO(rng.randbytes(entry.size)))
    return output.getvalue()


async def _finish(bench: Bench, started: float, sandboxes: list[Sandbox], path: str) -> float:
    """Stop the clock, check that `path` exists, stop the sandboxes, and return the time taken."""
    elapsed = time.perf_counter() - started
    await sandboxes[-1].stat(path)
    await asyncio.gather(*(each.stop() for each in sandboxes))
    await bench.wait_for_teardown()
    await asyncio.sleep(0.2)  # for the kernel's own teardown
    return elapsed


def _forking(bench: Bench, parent: Sandbox) -> Sampler:
    async def sample() -> float:
        started = time.perf_counter()
        forks = await parent.fork(_COUNT)
        return await _finish(bench, started, forks, _A_CHANGE)

    return sample


def _creating(bench: Bench, tarball: bytes | None) -> Sampler:
    async def one() -> Sandbox:
        sandbox = await bench.client.run_container(bench.args)
        if tarball:
            check(await sandbox.exec(_UNPACK, stdin=tarball))
        return sandbox

    async def sample() -> float:
        started = time.perf_counter()
        sandboxes = await asyncio.gather(*(one() for _ in range(_COUNT)))
        return await _finish(bench, started, sandboxes, _A_CHANGE if tarball else "/")

    return sample


async def fork(bench: Bench) -> list[dict[str, Any]]:
    """Time forks of a changed sandbox, beside new sandboxes that unpack the same changes.

    It also forks on a larger image, to show whether the image's size matters.
    """
    client = bench.client
    results = []
    copies = max(1, min(4, bench.file_mb // 256))
    async with await client.run_container(bench.args) as builder:
        for number in range(copies):
            check(await builder.exec(["cp", "-a", "/usr", f"/usr{number}"]))
        await builder.pack_diff(_LARGE_IMAGE)
    try:
        for name, files in (("fork", 1000), ("fork of one file", 1)):
            tarball = _tarball(files)
            samplers = {_PEER: _creating(bench, tarball), "create alone": _creating(bench, None)}
            images = {"dsec": bench.args.container_image}
            images[f"dsec, on an image with {copies} more copies of /usr"] = _LARGE_IMAGE
            async with contextlib.AsyncExitStack() as stack:
                for contender, image in images.items():
                    args = dataclasses.replace(bench.args, container_image=image)
                    parent = await stack.enter_async_context(await client.run_container(args))
                    check(await parent.exec(_UNPACK, stdin=tarball))
                    samplers[contender] = _forking(bench, parent)
                samples = await run_rounds(samplers, max(1, bench.samples // 10), warm_up=1)
            description = f"{_COUNT} sandboxes that have 10 MB of changes, in {files} file(s)"
            results.append(summarise(name, description, _PEER, samples))
    finally:
        with contextlib.suppress(DSecError):
            await client.remove_image(_LARGE_IMAGE)
    return results
