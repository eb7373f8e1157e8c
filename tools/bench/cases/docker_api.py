"""The case on Docker's Engine API, beside Podman's service."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsec.dsecd._native import remove_tree
from dsec.tools.bench import peers
from dsec.tools.bench.results.summary import summarise
from dsec.tools.bench.rounds import SLEEP, Bench, Sampler, run_rounds, timed
from dsec.tools.harness import cgroup_views
from libdsec import Unavailable, Unsupported

_IMAGE = "localhost/dsec-bench:latest"
_START_TIMEOUT_S = 60
_PODMAN_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
# Podman keeps its locks and some state at fixed paths, so it gets private ones.
_PRIVATELY = 'mount -t tmpfs none /dev/shm && mount -t tmpfs none /run && exec "$@"'


@contextlib.contextmanager
def _serving(command: list[str], path: Path, env: dict[str, str]) -> Iterator[Any]:
    """Run a server, and yield a client of docker-py once its socket answers."""
    import docker

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | env) as server:
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _answers(path):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Unavailable(f"the server for {path.name} did not start")
                time.sleep(0.05)
            with contextlib.closing(docker.DockerClient(f"unix://{path}")) as client:
                try:
                    yield client
                finally:
                    for each in client.api.containers(all=True):
                        client.api.remove_container(each, force=True)
        finally:
            server.terminate()


def _answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


class _Engine:
    """Times the calls of docker-py on one server."""

    def __init__(self, client: Any, image: str, **options: object) -> None:
        self._client = client
        self._image = image
        self._options = options | {
            "detach": True,
            "network_mode": "none",
            "mem_limit": peers.MEMORY_MB << 20,
            "pids_limit": peers.PIDS,
        }
        self._lasting = self._run()

    def _run(self) -> Any:
        return self._client.containers.run(self._image, SLEEP, **self._options)

    def execute(self) -> None:
        if (result := self._lasting.exec_run(peers.COMMAND)).exit_code != 0:
            raise Unavailable(f"the benchmark's command failed: {result}")

    async def run(self) -> float:
        started = time.perf_counter()
        container = self._run()
        seconds = time.perf_counter() - started
        container.kill()
        container.remove()
        return seconds

    async def remove(self) -> float:
        container = self._run()
        started = time.perf_counter()
        container.remove(force=True)
        return time.perf_counter() - started


async def docker_api(bench: Bench) -> list[dict[str, Any]]:
    """Time a run, an exec and a removal through docker-py, on DSec and on Podman with crun."""
    if not (shutil.which("podman") and importlib.util.find_spec("docker")):
        raise Unsupported("this case needs `podman`, and the Python package `docker`")
    (top := bench.scratch / "docker-api").mkdir()
    (top / "containers.conf").write_text(_PODMAN_SETTINGS)
    settings = {"CONTAINERS_CONF": str(top / "containers.conf")}
    ours, theirs = top / "dsec.sock", top / "podman.sock"
    dsecctl = [sys.executable, "-Pm", "dsec.tools.dsecctl", f"--address={bench.client.address}"]
    podman = ["unshare", "--mount", "--net", "sh", "-c", _PRIVATELY, "sh", "podman"]
    podman += [f"--root={top}/graph", "--storage-driver=overlay", "system", "service", "--time=0"]
    with contextlib.ExitStack() as stack:
        stack.callback(remove_tree, top)
        own = stack.enter_context(_serving([*dsecctl, "docker-api", f"--socket={ours}"], ours, {}))
        peer = stack.enter_context(_serving([*podman, f"unix://{theirs}"], theirs, settings))
        subprocess.run(["tar", "-cf", top / "root.tar", "-C", bench.root, "."], check=True)
        peer.api.import_image_from_file(str(top / "root.tar"), _IMAGE)
        engines = {
            "dsec": _Engine(own, bench.args.container_image),
            "podman": _Engine(peer, _IMAGE, cgroup_parent=str(cgroup_views.path_of_run())),
        }
        work: dict[str, tuple[str, dict[str, Sampler]]] = {
            "run": ("`containers.run(detach=True)`", {k: v.run for k, v in engines.items()}),
            "exec": ("`exec_run`", {k: timed(v.execute) for k, v in engines.items()}),
            "remove": ("`remove(force=True)`", {k: v.remove for k, v in engines.items()}),
        }
        rounds = max(1, bench.samples // 10)
        return [
            summarise(f"docker-{name}", description, "podman", await run_rounds(samplers, rounds))
            for name, (description, samplers) in work.items()
        ]
