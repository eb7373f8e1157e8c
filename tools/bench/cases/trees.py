"""The case on copying a tree of very many files."""

import contextlib
import dataclasses
import random
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsec.dsecd._native import remove_tree
from dsec.tools.bench import disk
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import SLEEP, Bench, timed

_MOST_FILES = 300_000
_FILES_FOR_EACH_SAMPLE = 1500
_MEMORY_MB = 4096
_PEER = "tar through crun exec"


def _write_tree(top: Path, count: int) -> None:
    """Write a tree of small files, much like a project's `node_modules`."""
    rng = random.Random(0)
    for number in range(count):
        directory = top / str(number // 2000) / str(number // 20)
        if number % 20 == 0:
            directory.mkdir(parents=True)
        (directory / f"{number}.js").write_bytes(rng.randbytes(rng.randrange(2000)))


def _tar(directory: Path | str, *arguments: str) -> list[str]:
    return ["tar", "--no-same-owner", "-C", str(directory), *arguments]


def _pipe(first: list[str], second: list[str]) -> None:
    pipeline = f"{shlex.join(first)} | {shlex.join(second)}"
    subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], check=True)


async def tree(bench: Bench) -> list[dict[str, Any]]:
    """Time the upload and download of a tree of many small files, beside `tar` in a container.

    Each copy is made once, and none is removed before the end. On ext4, making files is several
    times slower for a while after many have been deleted, which would favour whoever goes first.
    """
    count = min(_MOST_FILES, _FILES_FOR_EACH_SAMPLE * bench.samples)
    disk.require_space(bench.scratch, 5 * count * 5000)
    top = bench.scratch / "trees"
    _write_tree(top / "source", count)
    for directory in (top / "by-tar", bench.root / "srv/tree"):
        directory.mkdir(parents=True)
    crun = bench.runtimes("tree", SLEEP, _MEMORY_MB)["crun"]
    args = dataclasses.replace(bench.args, memory_limit_mb=_MEMORY_MB)

    async def measure(
        name: str, by_dsec: Callable[[], object], by_tar: Callable[[], object]
    ) -> dict[str, Any]:
        samples = {}
        for contender, work in (("dsec", by_dsec), (_PEER, by_tar)):
            disk.sync(bench.scratch)
            samples[contender] = [await timed(work)()]
        return summarise(name, f"a tree of {count} small files", _PEER, samples)

    with contextlib.ExitStack() as stack:
        for directory in (top, bench.root / "srv/tree"):
            stack.callback(remove_tree, directory)
        crun.start()
        stack.callback(crun.delete)
        sandbox = stack.enter_context(bench.blocking_client.run_container(args))
        upload = await measure(
            "tree upload",
            lambda: sandbox.upload(top / "source", "/srv/tree"),
            lambda: _pipe(_tar(top / "source", "-c", "."), crun.exec_argv(_tar("/srv/tree", "-x"))),
        )
        download = await measure(
            "tree download",
            lambda: sandbox.download("/srv/tree", top / "by-dsec"),
            lambda: _pipe(crun.exec_argv(_tar("/srv/tree", "-c", ".")), _tar(top / "by-tar", "-x")),
        )
    return [upload, download]
