"""Runs a real S3 server (SeaweedFS) and a real image registry, on loopback."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec.lazyfs.store.urls import open_objects
from dsec.tools.harness.ports import reserve_ports
from libdsec import Unavailable, Unsupported

BUCKET = "dsec"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "local", "AWS_SECRET_ACCESS_KEY": "only-on-loopback"}
_START_TIMEOUT_S = 120


def find_weed() -> str | None:
    """Return the path of SeaweedFS's program, if any. `tools/dev` installs it beside Python."""
    return shutil.which("weed") or shutil.which("weed", path=Path(sys.executable).parent)


def s3_url(port: int, prefix: str) -> str:
    """Return the URL of a store under `prefix`, in the S3 server at `port`."""
    return f"s3://{BUCKET}/{prefix}?endpoint=http://127.0.0.1:{port}"


@contextlib.contextmanager
def _running(command: list[str], directory: Path, probe: Callable[[], object]) -> Iterator[None]:
    """Run a server for the length of the block, which begins once `probe` no longer raises."""
    with (
        (directory / "log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while True:
                with contextlib.suppress(OSError):
                    probe()
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log_tail = (directory / "log").read_text(errors="replace")[-1000:]
                    raise Unavailable(f"the server in {directory} did not start: {log_tail}")
                time.sleep(0.05)
            yield
        finally:
            server.kill()


@contextlib.contextmanager
def seaweedfs(directory: Path) -> Iterator[int]:
    """Run an S3 server, and yield its port. `CREDENTIALS` must be in the environment."""
    if (program := find_weed()) is None:
        raise Unsupported("this needs SeaweedFS's `weed`; conda-forge has it, as `seaweedfs`")
    (directory / "data").mkdir(parents=True)
    keys = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
    identity = {"name": "dsec", "credentials": [keys], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = [reserve_ports() for _ in names]
    command = [program, "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=data"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    command += ["-master.peers=none", "-master.telemetry=false", "-master.volumeSizeLimitMB=4096"]
    command += ["-volume.max=32", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"]

    def probe() -> None:  # an administrator's first write makes the bucket
        for name in "ab":
            open_objects(s3_url(ports[0], "probe")).write(name, bytes(9999))

    try:
        with _running(command, directory, probe):
            yield ports[0]
    finally:
        for port in ports:  # it has no option for where these go
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()


@contextlib.contextmanager
def registry(directory: Path) -> Iterator[int]:
    """Run an image registry, and yield its port."""
    if (program := shutil.which("docker-registry")) is None:
        raise Unsupported("this needs a registry: install `docker-registry`")
    directory.mkdir(exist_ok=True)
    port = reserve_ports()
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "data")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    (directory / "registry.yml").write_text(json.dumps(settings))
    command = [program, "serve", "registry.yml"]
    with _running(
        command, directory, lambda: socket.create_connection(("127.0.0.1", port)).close()
    ):
        yield port
