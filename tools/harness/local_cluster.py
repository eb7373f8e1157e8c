"""A whole cluster on this machine's loopback: etcd, a coordinator and real nodes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsec.cluster import authority, bootstrap
from dsec.tools.harness.nodes import write_config
from libdsec import DSecError, InvalidArgument, Unauthorized, Unavailable, Unsupported
from libdsec.sync import DSecClient

_TIMEOUT_S = 120
DSECCTL = (sys.executable, "-Pm", "dsec.tools.dsecctl")


def free_addresses(count: int) -> list[str]:
    """The port after each is free too."""
    with contextlib.ExitStack() as stack:
        found: list[str] = []
        while len(found) < count:
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            with contextlib.suppress(OSError, OverflowError):
                stack.enter_context(socket.create_server(("127.0.0.1", port + 1)))
                found.append(f"127.0.0.1:{port}")
        return found


def etcd_command(folder: Path, data: Path) -> list[str]:
    """It has to run in the folder."""
    if not (program := shutil.which("etcd")):
        raise Unsupported("a cluster needs etcd: install `etcd-server`")
    settings = json.loads((file := folder / "etcd.yaml").read_text())
    file.write_text(json.dumps(settings | {"data-dir": str(data)}, indent=2))
    return [program, "--config-file", file.name]


def client_of(variables: dict[str, str]) -> DSecClient:
    address, token, ca_file = variables.values()
    return DSecClient(address, token=token, ca_file=ca_file)


@dataclass
class Local:
    variables: dict[str, str]
    processes: dict[str, subprocess.Popen[bytes]]
    top: Path

    def start(self, name: str, command: Sequence[str], cwd: Path | None = None) -> None:
        tied = ["setpriv", "--pdeathsig", "TERM", *command]
        with (self.top / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                tied, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    def start_control(self, etcd: Path, coordinator: Path, workers: int) -> None:
        self.start("etcd", etcd_command(etcd, self.top / "etcd"), etcd)
        options = (f"--workers={workers}", str(coordinator))
        self.start("coordinator", [*DSECCTL, "cluster", "serve", *options])

    def close(self) -> None:
        """The nodes go first."""
        for group in ([*self.processes.values()][2:], [*self.processes.values()][:2]):
            for process in group:
                process.terminate()
            for process in group:
                process.wait()

    def check(self) -> None:
        for name, process in self.processes.items():
            if process.poll() is not None:
                said = (self.top / f"{name}.log").read_text(errors="replace")[-600:]
                raise Unavailable(f"{name} has ended with {process.returncode}: {said.strip()}")

    def _count_nodes(self) -> int:
        try:
            with client_of(self.variables) as client:
                return sum(each.state != "down" for each in client.list_nodes())
        except Unauthorized:  # The token of an earlier run has expired, or has been revoked.
            token = authority.issue_admin_token(self.top / "authority")
            assert token.secret
            self.variables["DSEC_TOKEN"] = token.secret
            raise

    def await_nodes(self, count: int) -> None:
        give_up = time.monotonic() + _TIMEOUT_S
        while time.monotonic() < give_up:
            self.check()
            with contextlib.suppress(DSecError):
                if self._count_nodes() >= count:
                    return
            time.sleep(0.1)
        raise Unavailable(
            f"the cluster was not ready in {_TIMEOUT_S} s; its logs are in {self.top}"
        )


def _founded(top: Path, count: int) -> tuple[list[Path], dict[str, str]]:
    """Or as it was the last time, with its projects and tokens."""
    if not (note := top / "local.json").exists():
        etcd, coordinator, *nodes = free_addresses(2 + count)
        folders, variables = bootstrap.found(top / "authority", [coordinator], nodes, [etcd])
        note.touch(0o600)
        note.write_text(json.dumps({"format": 1, "folders": [*map(str, folders)], **variables}))
    _, names, *values = (stored := json.loads(note.read_text())).values()
    if len(names) != 2 + count:
        raise InvalidArgument(
            f"{top} has a cluster of {len(names) - 2} nodes; choose another folder"
        )
    return [*map(Path, names)], dict(zip([*stored][2:], values, strict=True))


@contextlib.contextmanager
def running(top: Path, count: int, workers: int, settings: dict[str, object]) -> Iterator[Local]:
    """`settings` are each node's. Sandboxes end with it."""
    (top := top.absolute()).mkdir(mode=0o700, parents=True, exist_ok=True)
    (etcd, coordinator, *nodes), variables = _founded(top, count)
    with contextlib.closing(Local(variables, {}, top)) as local:
        local.start_control(etcd, coordinator, workers)
        for number, folder in enumerate(nodes):
            (state := top / f"node-{number}").mkdir(mode=0o700, exist_ok=True)
            own = {"state_dir": state, "socket": state / "socket", "cluster": folder}
            shared = {
                "store": top / "store",
                "cache_dir": top / "cache",
                "stop_sandboxes_on_exit": True,
            }
            file = write_config(state, {**shared, **settings, **own})
            local.start(
                state.name, [sys.executable, "-Pm", "dsec.dsecd", "--config", os.fspath(file)]
            )
        local.await_nodes(count)
        yield local
