"""Runs a whole cluster on this machine's loopback: etcd, a coordinator and real nodes.

`dsecctl cluster local`, the tests and the benchmarks use it.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dsec.cluster import authority, bootstrap
from dsec.tools.harness.nodes import write_config
from dsec.tools.harness.ports import reserve_ports
from libdsec import DSecError, InvalidArgument, Unauthorized, Unavailable, Unsupported
from libdsec.sync import DSecClient

_TIMEOUT_S = 120
_CONTROL_PLANE = ("etcd", "coordinator")
_VARIABLES = ("DSEC_ADDRESS", "DSEC_TOKEN", "DSEC_CA_FILE")
DSECCTL = (sys.executable, "-Pm", "dsec.tools.dsecctl")


def free_addresses(count: int) -> list[str]:
    """Return free loopback addresses. The port after each is free too, since etcd needs two."""
    return [f"127.0.0.1:{reserve_ports(2)}" for _ in range(count)]


def etcd_command(directory: Path, data: Path) -> list[str]:
    """Point a member's settings at `data`, and return the command to run in its directory."""
    if not (program := shutil.which("etcd")):
        raise Unsupported("a cluster needs etcd: install `etcd-server`")
    file = directory / "etcd.yaml"
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"data-dir": str(data)}, indent=2))
    return [program, "--config-file", file.name]


def client_of(variables: dict[str, str]) -> DSecClient:
    """Return a client of the cluster that these environment variables describe."""
    return DSecClient(
        variables["DSEC_ADDRESS"], token=variables["DSEC_TOKEN"], ca_file=variables["DSEC_CA_FILE"]
    )


@dataclass
class LocalCluster:
    """The processes of a cluster on this machine, by name, and the variables for its clients."""

    variables: dict[str, str]
    state_dir: Path
    processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def start(self, name: str, command: Sequence[str], cwd: Path | None = None) -> None:
        """Start a process that logs to NAME.log, and that ends if this process dies."""
        with (self.state_dir / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", *command],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def start_control(self, etcd: Path, coordinator: Path, workers: int) -> None:
        """Start etcd and the coordinator from their directories."""
        self.start("etcd", etcd_command(etcd, self.state_dir / "etcd"), etcd)
        command = [*DSECCTL, "cluster", "serve", f"--workers={workers}", str(coordinator)]
        self.start("coordinator", command)

    def close(self) -> None:
        """Stop the nodes, and then etcd and the coordinator."""
        nodes = [each for name, each in self.processes.items() if name not in _CONTROL_PLANE]
        control = [each for name, each in self.processes.items() if name in _CONTROL_PLANE]
        for group in (nodes, control):
            for process in group:
                process.terminate()
            for process in group:
                process.wait()

    def check(self) -> None:
        """Raise Unavailable, with the tail of its log, if any of the processes has ended."""
        for name, process in self.processes.items():
            if process.poll() is not None:
                tail = (self.state_dir / f"{name}.log").read_text(errors="replace")[-600:]
                raise Unavailable(f"{name} has ended with {process.returncode}: {tail.strip()}")

    def _count_nodes(self) -> int:
        try:
            with client_of(self.variables) as client:
                return sum(each.state != "down" for each in client.list_nodes())
        except Unauthorized:  # The token of an earlier run has expired, or has been revoked.
            token = authority.issue_admin_token(self.state_dir / "authority")
            assert token.secret
            self.variables["DSEC_TOKEN"] = token.secret
            raise

    def await_nodes(self, count: int) -> None:
        """Wait until the coordinator answers, and at least that many nodes are up."""
        deadline = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < deadline:
            self.check()
            with contextlib.suppress(DSecError):
                if self._count_nodes() >= count:
                    return
            time.sleep(0.1)
        raise Unavailable(
            f"the cluster was not ready in {_TIMEOUT_S} s; its logs are in {self.state_dir}"
        )


def _load_or_create(state_dir: Path, count: int) -> tuple[list[Path], dict[str, str]]:
    """Return the hosts' directories and a client's variables, making the cluster if it is new.

    A cluster that has run here before keeps its addresses, its projects and its tokens.
    """
    file = state_dir / "local.json"
    if not file.exists():
        etcd, coordinator, *nodes = free_addresses(2 + count)
        directories, variables = bootstrap.create_cluster(
            state_dir / "authority", [coordinator], nodes, [etcd]
        )
        file.touch(0o600)
        file.write_text(
            json.dumps({"format": 1, "directories": list(map(str, directories)), **variables})
        )
    stored = json.loads(file.read_text())
    directories = [Path(name) for name in stored["directories"]]
    if len(directories) != 2 + count:
        raise InvalidArgument(
            f"{state_dir} has a cluster of {len(directories) - 2} nodes; choose another directory"
        )
    return directories, {name: stored[name] for name in _VARIABLES}


@contextlib.contextmanager
def running(
    state_dir: Path, count: int, workers: int, settings: dict[str, object]
) -> Iterator[LocalCluster]:
    """Run a cluster of `count` nodes for the block. Its sandboxes end with it.

    The coordinator gets that many `workers`, and `settings` go in each node's configuration.
    """
    state_dir = state_dir.absolute()
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    (etcd, coordinator, *nodes), variables = _load_or_create(state_dir, count)
    defaults = {
        "store": state_dir / "store",
        "cache_dir": state_dir / "cache",
        "stop_sandboxes_on_exit": True,
    }
    with contextlib.closing(LocalCluster(variables, state_dir)) as cluster:
        cluster.start_control(etcd, coordinator, workers)
        for number, directory in enumerate(nodes):
            node_dir = state_dir / f"node-{number}"
            node_dir.mkdir(mode=0o700, exist_ok=True)
            own = {"state_dir": node_dir, "socket": node_dir / "socket", "cluster": directory}
            config = write_config(node_dir, {**defaults, **settings, **own})
            command = [sys.executable, "-Pm", "dsec.dsecd", "--config", os.fspath(config)]
            cluster.start(node_dir.name, command)
        cluster.await_nodes(count)
        yield cluster
