"""Starts private daemons that have settings of their own, and share the host's images."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsec.dsecd.config import node_config
from dsec.tools.harness import bounded_run
from libdsec import Unavailable
from libdsec.sync import DSecClient

_START_TIMEOUT_S = 120


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {_toml(each)}' for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)


def write_config(directory: Path, settings: dict[str, object]) -> Path:
    """Write `settings` as `dsecd.toml` in a directory, and return the file's path."""
    lines = (f"{key} = {_toml(value)}\n" for key, value in settings.items())
    path = directory / "dsecd.toml"
    path.write_text("".join(lines))
    return path


def memory_mb() -> int:
    """Return a benchmark daemon's `memory_mb`: what the run can spare, or the host's if lower."""
    spare = bounded_run.node_memory_mb()
    return min(spare, node_config.load(None).memory_mb or spare)


def write_hosts_config(directory: Path) -> Path:
    """Copy the host's configuration, with the benchmark's `memory_mb` in it."""
    file = Path(os.environ.get("DSEC_CONFIG") or node_config.DEFAULT_FILE)
    data = file.read_bytes() if file.exists() else b""
    settings = tomllib.loads(data.decode(json.detect_encoding(data)))  # it may be UTF-16
    return write_config(directory, settings | {"memory_mb": memory_mb()})


class Daemon:
    """A private `dsecd` and a client of it. Unlike an embedded daemon, it can be restarted."""

    def __init__(self, directory: Path, settings: dict[str, object], prefix: Sequence[str]) -> None:
        self._prefix = prefix
        host = node_config.with_storage(node_config.load(None), None)
        defaults = {
            "state_dir": directory,
            "socket": directory / "socket",
            "stop_sandboxes_on_exit": True,
            "memory_mb": memory_mb(),
            "store": host.store,
            "cache_dir": host.cache_dir,
            "lazy_load": host.lazy_load,
            "registries": [],
            "log_level": "error",
        }
        self._config = write_config(directory, {**defaults, **settings})
        self.client = DSecClient(f"unix://{directory}/socket")

    def start(self) -> None:
        """Start the daemon, and wait until the client has connected to it."""
        command = [sys.executable, "-Pm", "dsec.dsecd", "--config", str(self._config)]
        self.process = subprocess.Popen([*self._prefix, *command])
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(Unavailable):
                self.client.open()
                return
            time.sleep(0.02)
        raise Unavailable("the benchmark's daemon did not start")

    def kill(self) -> None:
        self.client.close()
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def daemon(scratch: Path, prefix: Sequence[str] = (), /, **settings: object) -> Iterator[Daemon]:
    """Run a daemon in a new directory under `scratch`. `prefix` goes before its command line."""
    started = Daemon(Path(tempfile.mkdtemp(dir=scratch)), settings, prefix)
    try:
        started.start()
        yield started
    finally:
        started.client.close()
        started.process.terminate()
        started.process.wait()
