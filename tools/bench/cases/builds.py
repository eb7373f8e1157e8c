"""The case on building a Dockerfile."""

import itertools
import os
import shutil
import subprocess
from typing import Any

from dsec.dsecd._native import remove_tree
from dsec.tools.bench import disk
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import Bench, run_rounds, timed
from libdsec import Unsupported

_BASE = "localhost/dsec-bench-base"
_BASE_BYTES = 500_000_000


async def build(bench: Bench) -> list[dict[str, Any]]:
    """Time a build of one small step on a stored image, beside buildah with that image.

    buildah has the easier job: it runs the step in a chroot.
    """
    if not shutil.which("buildah"):
        raise Unsupported("this case needs `buildah`")
    disk.require_space(bench.scratch, 5 * _BASE_BYTES)
    top = bench.scratch / "build"
    context, tarball = top / "context", top / "base.tar"
    context.mkdir(parents=True)
    client = bench.blocking_client
    numbers = itertools.count()
    salt = os.urandom(8).hex()

    def buildah(*words: object) -> str:
        storage = [f"--root={top}/graph", f"--runroot={top}/run", "--storage-driver=overlay"]
        command = ["unshare", "--mount", "buildah", *storage, *map(str, words)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def change() -> None:
        (context / "Dockerfile").write_text(f"FROM {_BASE}\nRUN touch /x # {salt} {next(numbers)}")

    def by_dsec() -> None:
        change()
        client.build_image(context)

    def by_buildah() -> None:
        change()
        buildah("build", "--quiet", "--pull-never", "--isolation=chroot", context)

    (unchanged := top / "unchanged").mkdir()
    (unchanged / "Dockerfile").write_text(f"FROM {_BASE}\nRUN touch /x")
    try:
        subprocess.run(["tar", "-cf", tarball, "-C", bench.root, "."], check=True)
        (top / "filler").write_bytes(os.urandom(max(0, _BASE_BYTES - tarball.stat().st_size)))
        subprocess.run(["tar", "-rf", tarball, "-C", top, "filler"], check=True)
        client.import_image(tarball, _BASE)
        container = buildah("from", "scratch")
        buildah("add", "--quiet", container, tarball, "/")
        buildah("commit", "--quiet", "--rm", container, _BASE)
        disk.sync(bench.scratch)
        samplers = {
            "dsec": timed(by_dsec),
            "dsec, with no change": timed(lambda: client.build_image(unchanged)),
            "buildah": timed(by_buildah),
        }
        samples = await run_rounds(samplers, max(1, bench.samples // 10))
    finally:
        remove_tree(top)
    return [summarise("build", "`RUN touch /x` on a stored image of 500 MB", "buildah", samples)]
