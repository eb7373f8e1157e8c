"""The cases on forks and snapshots."""

import asyncio
import contextlib
import dataclasses
import io
import random
import shlex
import tarfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

from dsec.tools.bench import disk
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


def _forking(bench: Bench, image: str, tarball: bytes) -> Sampler:
    """Make a sampler of a sandbox's first fork, which has no earlier copy to build on."""

    async def sample() -> float:
        args = dataclasses.replace(bench.args, container_image=image)
        async with await bench.client.run_container(args) as parent:
            check(await parent.exec(_UNPACK, stdin=tarball))
            await bench.wait_for_teardown()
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
            samplers |= {name: _forking(bench, image, tarball) for name, image in images.items()}
            samples = await run_rounds(samplers, max(1, bench.samples // 10), warm_up=1)
            description = f"{_COUNT} sandboxes that have 10 MB of changes, in {files} file(s)"
            results.append(summarise(name, description, _PEER, samples))
    finally:
        with contextlib.suppress(DSecError):
            await client.remove_image(_LARGE_IMAGE)
    return results


async def again(bench: Bench) -> list[dict[str, Any]]:
    """Time further copies of a sandbox with many changes, each after a change of one line."""
    client = bench.client
    names: list[str] = []

    async def find() -> None:
        check(await sandbox.run_shell("find /work > /dev/null"))

    async def fork_once() -> None:
        forks.extend(await sandbox.fork(1))

    async def pack_diff() -> None:
        names.append(f"dsec-bench-step:{len(names)}")
        await sandbox.pack_diff(names[-1])

    def after_a_change(work: Callable[[], Awaitable[None]]) -> Sampler:
        async def sample() -> float:
            check(await sandbox.run_shell(f"echo >> {rng.choice(sources)}"))
            started = time.perf_counter()
            await work()
            elapsed = time.perf_counter() - started
            while forks:
                await forks.pop().stop()
            await bench.wait_for_teardown()
            return elapsed

        return sample

    rng = random.Random(0)
    forks: list[Sandbox] = []
    try:
        async with await client.run_container(bench.args) as sandbox:
            for number in range(max(1, min(4, bench.file_mb // 256))):
                check(await sandbox.run_shell(f"mkdir -p /work; cp -r /usr /work/{number}"))
            listed = await sandbox.run_shell("find /work -name '*.py' -type f -printf '%p\\n'")
            sources = [*map(shlex.quote, listed.stdout.splitlines())] or ["/work/new"]
            size = await sandbox.run_shell("du -sm /work | cut -f1; find /work | wc -l")
            disk.sync(bench.scratch)
            contenders = {"find": find, "fork": fork_once, "pack_diff": pack_diff}
            samplers = {name: after_a_change(work) for name, work in contenders.items()}
            samples = await run_rounds(samplers, max(1, bench.samples // 10), warm_up=1)
    finally:
        await asyncio.gather(*map(client.remove_image, names), return_exceptions=True)
    megabytes, entries = size.stdout.split()
    description = f"a further copy of {megabytes} MB in {entries} entries, after one line is added"
    return [summarise("copy again", description, "find", samples)]
