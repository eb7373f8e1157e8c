"""Daemons with settings of their own, on the images of the benchmark's."""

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


def write_config(folder: Path, settings: dict[str, object]) -> Path:
    lines = (f"{key} = {_toml(value)}\n" for key, value in settings.items())
    (path := folder / "dsecd.toml").write_text("".join(lines))
    return path


def memory_mb() -> int:
    """For each daemon of a benchmark: what the run can spare, or the host's setting if lower."""
    spare = bounded_run.node_memory_mb()
    return min(spare, node_config.load(None).memory_mb or spare)


def write_hosts_config(folder: Path) -> Path:
    """Copy the host's configuration, with the benchmark's `memory_mb` in it."""
    file = Path(os.environ.get("DSEC_CONFIG") or node_config.DEFAULT_FILE)
    data = file.read_bytes() if file.exists() else b""
    settings = tomllib.loads(data.decode(json.detect_encoding(data)))  # it may be UTF-16
    return write_config(folder, settings | {"memory_mb": memory_mb()})


class Daemon:
    """Unlike an embedded one, it can be restarted."""

    def __init__(self, folder: Path, settings: dict[str, object], prefix: Sequence[str]) -> None:
        self._prefix = prefix
        host = node_config.with_storage(node_config.load(None), None)
        own = {"state_dir": folder, "socket": folder / "socket", "stop_sandboxes_on_exit": True}
        own["memory_mb"] = memory_mb()
        storage = {"store": host.store, "cache_dir": host.cache_dir, "lazy_load": host.lazy_load}
        self._config = write_config(folder, {**own, **storage, "log_level": "error", **settings})
        self.client = DSecClient(f"unix://{folder}/socket")

    def start(self) -> None:
        command = [sys.executable, "-Pm", "dsec.dsecd", "--config", str(self._config)]
        self.process = subprocess.Popen([*self._prefix, *command])
        give_up = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < give_up:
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
    started = Daemon(Path(tempfile.mkdtemp(dir=scratch)), settings, prefix)
    try:
        started.start()
        yield started
    finally:
        started.client.close()
        started.process.terminate()
        started.process.wait()
