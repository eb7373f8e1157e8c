"""The cases on sessions, files, streams and the command line."""

import asyncio
import contextlib
import dataclasses
import filecmp
import functools
import os
import re
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from dsec.tools.bench import disk, machine_time, peers
from dsec.tools.bench.peers import COMMAND
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import SLEEP, Bench, Sampler, check, run_rounds, timed
from libdsec import Unavailable

_UNREAD_S = 2


async def session(bench: Bench) -> list[dict[str, Any]]:
    """Time a shell builtin in a session, beside a bare spawn of a shell."""
    async with await bench.client.run_container(bench.args) as sandbox:
        shell = await sandbox.session()
        same = bench.blocking_client.attach(sandbox.id).attach_session(shell.id)

        async def dsec() -> float:
            started = time.perf_counter()
            check(await shell.run_shell("true"))
            return time.perf_counter() - started

        samplers: dict[str, Sampler] = {
            "dsec": dsec,
            "dsec, blocking client": timed(lambda: check(same.run_shell("true"))),
            "posix_spawn": timed(lambda: peers.spawn(COMMAND)),
        }
        samples = await run_rounds(samplers, bench.samples * 5)
        figures = await machine_time.costs(samplers, bench.samples * 5)
    description = "the builtin `true` in a session; the peer spawns `sh -c true`"
    return [summarise("session", description, "posix_spawn", samples) | {"figures": figures}]


async def command_line(bench: Bench) -> list[dict[str, Any]]:
    """Time `dsecctl ps`, beside a start of the same Python that does nothing."""
    program = str(Path(sys.executable).with_name("dsecctl"))
    dsecctl = [program, "--address", bench.client.address, "ps"]
    commands = {
        "dsecctl ps": dsecctl,
        "python -c pass": [sys.executable, "-c", "pass"],
    }
    samplers = {
        name: timed(functools.partial(subprocess.run, argv, check=True, stdout=subprocess.DEVNULL))
        for name, argv in commands.items()
    }
    async with await bench.client.run_container(bench.args):
        samples = await run_rounds(samplers, max(1, bench.samples // 4))
    return [summarise("cli", "list one sandbox", "python -c pass", samples)]


def _memory_mib(pids: Sequence[int], field: str) -> float:
    """Return the sum of one of the memory fields of processes' statuses, such as VmRSS."""
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(map(int, re.findall(rf"{field}:\s*(\d+)", statuses))) / 1024


def _on_a_clean_disk(
    scratch: Path, work: Callable[[], Awaitable[object]], clear: Callable[[], object]
) -> Sampler:
    """Make a sampler that calls `clear` and flushes the disk before it times `work`."""

    async def sample() -> float:
        clear()
        disk.sync(scratch)
        started = time.perf_counter()
        await work()
        return time.perf_counter() - started

    return sample


async def files(bench: Bench) -> list[dict[str, Any]]:
    """Time the upload and download of a large file, and see how much the daemon's memory grows."""
    original = bench.scratch / "original"
    copy = bench.scratch / "copy"
    disk.require_space(bench.scratch, 4 * bench.file_mb << 20)  # these, and one in each container
    on_a_clean_disk = functools.partial(_on_a_clean_disk, bench.scratch)
    with original.open("wb") as file:
        for _ in range(bench.file_mb):
            file.write(os.urandom(1 << 20))
    pids = (await bench.client.node_info()).shard_pids
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
    before = _memory_mib(pids, "VmRSS")

    async with contextlib.AsyncExitStack() as stack:
        # Room for the file in the page cache, which is charged to the container that writes it.
        memory_mb = bench.file_mb + peers.MEMORY_MB
        args = dataclasses.replace(bench.args, memory_limit_mb=memory_mb)
        sandbox = await stack.enter_async_context(await bench.client.run_container(args))
        same = bench.blocking_client.attach(sandbox.id)
        crun = bench.runtimes("files", SLEEP, memory_mb)["crun"]
        crun.start()
        stack.callback(crun.delete)

        def remove_ours() -> None:
            same.remove("/big", missing_ok=True)

        def remove_copy() -> None:
            if copy.exists() and not filecmp.cmp(original, copy, shallow=False):
                raise Unavailable("a copy differs from the original")
            copy.unlink(missing_ok=True)

        def piped(script: str, path: Path, inside: str) -> Awaitable[None]:
            argv = ["/bin/sh", "-c", script, str(path), *crun.exec_argv(["/bin/sh", "-c", inside])]
            return asyncio.to_thread(peers.spawn, argv)

        peer = "cat through crun exec"
        inward = {
            "dsec": on_a_clean_disk(lambda: sandbox.upload(original, "/big"), remove_ours),
            "dsec, blocking client": on_a_clean_disk(
                lambda: asyncio.to_thread(same.upload, original, "/big"), remove_ours
            ),
            peer: on_a_clean_disk(
                lambda: piped('cat "$0" | "$@"', original, "cat > /big"),
                lambda: (bench.root / "big").unlink(missing_ok=True),
            ),
        }
        outward = {
            "dsec": on_a_clean_disk(lambda: sandbox.download("/big", copy), remove_copy),
            "dsec, blocking client": on_a_clean_disk(
                lambda: asyncio.to_thread(same.download, "/big", copy), remove_copy
            ),
            peer: on_a_clean_disk(
                lambda: piped('"$@" | cat > "$0"', copy, "cat /big"), remove_copy
            ),
        }
        up = await run_rounds(inward, bench.bursts, warm_up=1)
        down = await run_rounds(outward, bench.bursts, warm_up=1)
        rise_mib = _memory_mib(pids, "VmHWM") - before
        async with await sandbox.spawn(["yes"]):
            await asyncio.sleep(_UNREAD_S)
            await outward["dsec"]()
        remove_copy()
        rise_with_flood_mib = _memory_mib(pids, "VmHWM") - before

    size = f"a file of {bench.file_mb} MiB"
    figures = {
        "rise of the daemon's peak memory in these transfers, MiB": rise_mib,
        "the same, with one more beside a `yes` that nobody reads, MiB": rise_with_flood_mib,
    }
    return [
        summarise("upload", f"{size} into a sandbox", peer, up),
        summarise("download", f"{size} out of one", peer, down) | {"figures": figures},
    ]
