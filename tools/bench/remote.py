"""The setting of the cases on layers: one large image, in S3 and a registry, behind a slow link."""

import contextlib
import itertools
import math
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dsec.dsecd._native import measure_tree, remove_tree
from dsec.tools.bench import disk, peers
from dsec.tools.harness import servers
from dsec.tools.harness.bounded_run import BoundedRun
from dsec.tools.harness.nodes import memory_mb, write_config
from dsec.tools.harness.slow_link import SlowLink
from libdsec import DSecContainerRunArgs, Unavailable, Unsupported
from libdsec.sync import DSecClient

IMAGE = "large"
MEMORY_MB = 4096
ARGS = DSecContainerRunArgs(IMAGE, memory_limit_mb=MEMORY_MB, cpu_cores_limit=peers.CPU_CORES)
BYTES_PER_S = 100e6
DELAY_S = 0.005

_IN_MEMORY = Path("/dev/shm")
_COPIES_ON_DISK = 4
"""The most copies of the image that a case has at once, in caches, archives and directories."""


def run(*command: str | Path) -> None:
    """Run a program. Skip the case if the program is missing, and fail it if the program fails."""
    if shutil.which(command[0]) is None:
        raise Unsupported(f"this case needs `{command[0]}`")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Unavailable(f"{command[0]} failed: {done.stderr[-1000:]}")


def written_bytes(directory: Path) -> int:
    """Return how many bytes all processes have written so far to a directory's disk."""
    disk.sync(directory)
    device = directory.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    return int(counts.read_text().split()[6]) * 512 if counts.exists() else 0


class Remote:
    """An S3 store and a registry that both hold the image, behind one `SlowLink`.

    `root` is the image, unpacked. The servers run until `stack` is closed.
    """

    def __init__(
        self, root: Path, scratch: Path, bounded: BoundedRun, stack: contextlib.ExitStack
    ) -> None:
        size, _ = measure_tree(str(root), (math.inf, math.inf))
        disk.require_space(scratch, _COPIES_ON_DISK * size)
        disk.require_space(_IN_MEMORY, size)  # both stores have it, compressed to under half
        if size > (memory_mb() << 20) // 2:
            raise Unsupported(f"stores of {size >> 20} MiB would take over half of the memory")
        self.root = root
        self.scratch = scratch
        self._numbers = itertools.count()
        self._saved_environment = os.environ.copy()
        stack.callback(self._restore_environment)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(servers.CREDENTIALS)
        # In memory, so that only the link holds them back, and the disk is the node's alone.
        memory = bounded.make_directory(_IN_MEMORY, "dsec-bench-")
        stack.callback(remove_tree, memory)
        s3 = stack.enter_context(servers.seaweedfs(memory / "s3"))
        registry = stack.enter_context(servers.registry(memory / "registry"))
        self.link = stack.enter_context(SlowLink(BYTES_PER_S, DELAY_S))
        self._store = servers.s3_url(self.link.to(s3), "store")
        self.reference = f"docker://127.0.0.1:{self.link.to(registry)}/{IMAGE}"

        run("tar", "-cf", scratch / "large.tar", "-C", root, ".")
        run(
            "skopeo",
            "copy",
            "--dest-tls-verify=false",
            f"tarball:{scratch}/large.tar",
            self.reference,
        )
        (scratch / "large.tar").unlink()
        with self.node() as client:
            client.import_image(self.reference, IMAGE)
            layers = client.inspect_image(IMAGE).layers
        self.size_bytes = sum(layer.size_bytes for layer in layers)
        self.stored_bytes = sum(layer.stored_bytes for layer in layers)

    def _restore_environment(self) -> None:
        os.environ.clear()
        os.environ.update(self._saved_environment)

    def directory(self) -> Path:
        """Make a new, empty directory."""
        directory = self.scratch / f"remote-{next(self._numbers)}"
        directory.mkdir()
        return directory

    @contextlib.contextmanager
    def node(self, cache: Path | None = None) -> Iterator[DSecClient]:
        """Run a new daemon on this store, and yield its client. By default its cache is empty."""
        directory = self.directory()
        settings: dict[str, object] = {
            "state_dir": directory,
            "store": self._store,
            "registries": ["127.0.0.1"],
            "memory_mb": memory_mb(),
        }
        if cache:
            settings["cache_dir"] = cache
        try:
            with DSecClient.embedded(config=write_config(directory, settings)) as client:
                yield client
        finally:
            remove_tree(directory)
