"""The cases on loading and composing layers."""

import asyncio
import dataclasses
import os
import shutil
import statistics
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dsec.dsecd import _native
from dsec.lazyfs.erofs_mount import mount_erofs
from dsec.tools.bench import disk, host, peers
from dsec.tools.bench.cases import containers
from dsec.tools.bench.remote import ARGS, IMAGE, MEMORY_MB, Remote, run, written_bytes
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import SLEEP, Bench, Sampler, busy_seconds, check, run_rounds, timed
from libdsec import DSecClient, DSecError, Sandbox, sync

_ZPIPE = "/usr/share/doc/zlib1g-dev/examples/zpipe.c"
SHORT_TASK = (
    f"gcc -O2 -o /tmp/z {_ZPIPE} -lz && /tmp/z </bin/ls | /tmp/z -d | cmp - /bin/ls && "
    "python3 -m unittest -q test.test_bisect test.test_textwrap 2>/tmp/log"
)
LONG_TASK = (
    f"{SHORT_TASK} && python3 -m pytest -q -p no:cacheprovider --pyargs scipy.constants "
    "scipy.cluster.tests.test_vq scipy.linalg.tests.test_special_matrices >/tmp/log"
)
_READ = "tar -cf - -C / usr/bin usr/lib/python3* | wc -c >/dev/null"
_READ_ALL = "tar -cf - --one-file-system -C / . | wc -c >/dev/null"
_WORKSPACE_BYTES = 100_000_000
_WRITERS_A_CORE = 4
"""Enough to keep the cores busy unpacking. More would only pile up dirty pages."""
_PEER = "skopeo, umoci, crun"


def _run_task(client: sync.DSecClient, task: str) -> float:
    """Return the seconds from asking for a sandbox until the shell text `task` has run in it."""
    started = time.perf_counter()
    with client.run_container(ARGS) as sandbox:
        check(sandbox.exec(["/bin/sh", "-c", task]))
        return time.perf_counter() - started


def _crun(root: Path, remote: Remote, argv: list[str]) -> peers.Runtime:
    bundle = remote.directory()
    bundle.rmdir()
    return peers.Runtime(shutil.which("crun") or "", root, bundle, argv, MEMORY_MB)


def _as_sampler(work: Callable[[], float]) -> Sampler:
    """Make a sampler of a blocking function that returns its own time."""

    async def sample() -> float:
        return work()

    return sample


async def cold_start(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Time a task on a node with an empty cache, beside pulling and unpacking the whole image."""
    task = bench.task or SHORT_TASK
    fetched = defaultdict[str, list[int]](list)
    written = defaultdict[str, list[int]](list)

    @contextmanager
    def counted(name: str) -> Iterator[None]:
        received_before = remote.link.received
        written_before = written_bytes(remote.scratch)
        yield
        written[name].append(written_bytes(remote.scratch) - written_before)
        fetched[name].append(remote.link.received - received_before)

    def dsec() -> float:
        with remote.node() as client:
            client.forget_prefetch(IMAGE)
            with counted("dsec"):
                return _run_task(client, task)

    def eager() -> float:
        directory = remote.directory()
        crun = _crun(directory / "bundle/rootfs", remote, ["/bin/sh", "-c", task])
        with counted(_PEER):
            started = time.perf_counter()
            run(
                "skopeo",
                "copy",
                "--src-tls-verify=false",
                remote.reference,
                f"oci:{directory}/oci:a",
            )
            run("umoci", "unpack", "--image", f"{directory}/oci:a", directory / "bundle")
            crun.run()
            elapsed = time.perf_counter() - started
        _native.remove_tree(directory)
        return elapsed

    samplers = {"dsec": _as_sampler(dsec), _PEER: _as_sampler(eager)}
    samples = await run_rounds(samplers, bench.bursts, warm_up=0)
    description = (
        f"from nothing to a task's first result, on an image of {remote.size_bytes / 1e9:.2f} GB "
        f"({remote.stored_bytes / 1e6:.0f} MB compressed), with no prefetch list"
    )
    case = summarise("cold start", description, _PEER, samples)
    case["figures"] = {
        f"{name}: MB {what}": statistics.median(counts[name]) / 1e6
        for what, counts in (("fetched", fetched), ("written to disk", written))
        for name in samplers
    }
    return [case]


async def prefetch(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Time a task on an empty cache, with and without a prefetch list, beside a full cache."""
    task = bench.task or LONG_TASK

    def cold(*, with_list: bool) -> float:
        if with_list:  # another node records it
            cold(with_list=False)
        with remote.node() as client:
            if not with_list:
                client.forget_prefetch(IMAGE)
            disk.sync(remote.scratch)
            return _run_task(client, task)

    with remote.node() as cached:
        cached.fetch_image(IMAGE)
        _run_task(cached, task)
        samplers = {
            "cold, with a list": _as_sampler(lambda: cold(with_list=True)),
            "cold, with none": _as_sampler(lambda: cold(with_list=False)),
            "fully cached": _as_sampler(lambda: _run_task(cached, task)),
        }
        samples = await run_rounds(samplers, 2 * bench.bursts + 1, warm_up=0)
    description = "create and a longer task; the fully cached node has it in its page cache too"
    return [summarise("prefetch", description, "fully cached", samples)]


def _drop_from_page_cache(directory: Path) -> None:
    disk.sync(directory)
    for path in filter(Path.is_file, directory.iterdir()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def cached(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Time reads of a layer that is cached wholly or partly, beside a local EROFS image."""
    argv = ["/bin/sh", "-c", f"cd /; {_READ}"]
    whole, partial, local = (remote.directory() for _ in range(3))
    with remote.node(whole) as client:
        client.fetch_image(IMAGE)
    with remote.node(partial) as client:
        _run_task(client, argv[2])
    run("mkfs.erofs", local / "image", remote.root)
    (local / "root").mkdir()
    again = defaultdict[str, list[float]](list)

    async def read_twice(name: str, read: Callable[[], object]) -> float:
        first = await timed(read)()
        again[name].append(await timed(read)())
        return first

    def through(name: str, cache: Path) -> Sampler:
        async def sample() -> float:
            _drop_from_page_cache(cache)
            with remote.node(cache) as client:
                client.forget_prefetch(IMAGE)
                with client.run_container(ARGS) as sandbox:
                    return await read_twice(name, lambda: check(sandbox.exec(argv)))

        return sample

    async def erofs() -> float:
        _drop_from_page_cache(local)
        with ExitStack() as stack:
            mount_erofs(local / "image", local / "root")
            stack.callback(_native.unmount, local / "root")
            crun = _crun(local / "root", remote, SLEEP)
            crun.start()
            stack.callback(crun.delete)
            return await read_twice("local EROFS", lambda: peers.spawn(crun.exec_argv(argv)))

    samplers: dict[str, Sampler] = {"local EROFS": erofs}
    for name, cache in (("dsec, wholly cached", whole), ("dsec, partly cached", partial)):
        samplers[name] = through(name, cache)
    first = await run_rounds(samplers, 2 * bench.bursts + 1, warm_up=0)
    cases = [
        summarise(
            "cached reads",
            "`tar` reads /usr/bin and Python, which are on the disk",
            "local EROFS",
            first,
        ),
        summarise("cached reads again", "the same, from the page cache", "local EROFS", again),
    ]
    with remote.node(partial) as owner:
        async with DSecClient(owner.address) as own:
            args = dataclasses.replace(bench.args, container_image=IMAGE)
            scratch = remote.directory()
            [case] = await containers.lives(
                dataclasses.replace(bench, args=args, root=remote.root, scratch=scratch),
                {"dsec": own},
            )
    description = f"{case['description']}, from a partly cached image in S3"
    return [*cases, case | {"name": "cached lifecycle", "description": description}]


async def cold_read(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Count the CPU time of reading all of a cold image, beside fetching it whole first."""

    def read_all(*, fetch_first: bool) -> float:
        with remote.node() as client:
            client.forget_prefetch(IMAGE)
            disk.sync(remote.scratch)
            before = busy_seconds()
            if fetch_first:
                client.fetch_image(IMAGE)
            _run_task(client, _READ_ALL)
            disk.sync(remote.scratch)
            return busy_seconds() - before

    samplers = {
        "read on demand": _as_sampler(lambda: read_all(fetch_first=False)),
        "fetched whole, then read": _as_sampler(lambda: read_all(fetch_first=True)),
    }
    samples = await run_rounds(samplers, bench.bursts, warm_up=0)
    description = "the machine's CPU time for `tar` to read all of an image that is not cached"
    return [summarise("cold read", description, "fetched whole, then read", samples)]


def _make_workspace(root: Path, tarball: Path) -> tuple[int, str]:
    """Pack some of the image's Python files. Return their total size and the last one's name."""
    size = 0
    name = ""
    with tarfile.open(tarball, "w:gz", compresslevel=6) as archive:
        for top in sorted(root.glob("usr/lib/python3*")):
            for path in sorted(top.rglob("*")):
                if size < _WORKSPACE_BYTES and path.is_file() and not path.is_symlink():
                    name = str(path.relative_to(root / "usr/lib"))
                    archive.add(path, name)
                    size += path.stat().st_size
    return size, name


async def workspace(bench: Bench, remote: Remote) -> list[dict[str, Any]]:
    """Time giving many sandboxes a workspace as a layer, beside unpacking it in each."""
    directory = remote.directory()
    count = min(100, bench.burst_size)
    size, last = _make_workspace(remote.root, directory / "work.tar.gz")
    disk.require_space(directory, count * size * 5 // 4)  # small files take whole blocks
    read = f"cat /work/{last} >/dev/null"
    writers = asyncio.Semaphore(_WRITERS_A_CORE * host.cores())

    def provide(layer: str, script: str) -> Sampler:
        async def use(sandbox: Sandbox | DSecError) -> None:
            if isinstance(sandbox, DSecError):
                raise sandbox
            async with writers:
                check(await sandbox.run_shell(script))

        async def sample() -> float:
            with remote.node() as owner:
                owner.fetch_image("tarball")
                _run_task(owner, "bash -c 'cat /dev/null; tar --version; gzip --version'")
                disk.sync(remote.scratch)
                async with DSecClient(owner.address) as client:
                    started = time.perf_counter()
                    args = dataclasses.replace(ARGS, layers=[layer])
                    await asyncio.gather(*map(use, await client.create_many([args] * count)))
                    return time.perf_counter() - started

        return sample

    toolkit = remote.directory()
    (toolkit / "tool").write_bytes(os.urandom(20_000_000))
    with remote.node() as client:
        client.build_layer(directory, "tarball", at="/packed")
        building = await timed(
            lambda: client.build_layer(directory / "work.tar.gz", "work", at="/work")
        )()
        before = remote.link.sent
        client.build_layer(toolkit, "toolkit", at="/opt/toolkit")
        uploaded = remote.link.sent - before
    samplers = {
        "dsec, as a layer": provide("work", read),
        "tar -xz in each": provide(
            "tarball", f"mkdir /work; tar -xzf /packed/work.tar.gz -C /work; {read}"
        ),
    }
    samples = await run_rounds(samplers, bench.bursts, warm_up=0)
    description = (
        f"{count} sandboxes are made, get a workspace of {size / 1e6:.0f} MB and read from it; "
        "the layer is not cached, and the tarball is"
    )
    case = summarise("workspace", description, "tar -xz in each", samples)
    case["figures"] = {
        "seconds to build and publish the layer": building,
        "MB uploaded for a new toolkit of 20 MB of random bytes": uploaded / 1e6,
    }
    return [case]
