"""Daemons with settings of their own, on the images of the benchmark's."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsec.dsecd import config
from libdsec import Unavailable
from libdsec.sync import DSecClient

_START_PATIENCE_S = 120


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {_toml(each)}' for key, each in value.items()) + "}"
    return json.dumps(value, default=str)


def write_config(folder: Path, settings: dict[str, object]) -> Path:
    lines = (f"{key} = {_toml(value)}\n" for key, value in settings.items())
    (path := folder / "dsecd.toml").write_text("".join(lines))
    return path


class Daemon:
    """Unlike an embedded one, it can be restarted."""

    def __init__(self, folder: Path, settings: dict[str, object], prefix: Sequence[str]) -> None:
        self._prefix = prefix
        host = config.with_storage(config.load(None), None)
        own = {"state_dir": folder, "socket": folder / "socket", "stop_sandboxes_on_exit": True}
        storage = {"store": host.store, "cache_dir": host.cache_dir, "lazy_load": host.lazy_load}
        self._config = write_config(folder, {**own, **storage, "log_level": "error", **settings})
        self.client = DSecClient(f"unix://{folder}/socket")

    def start(self) -> None:
        command = [sys.executable, "-Pm", "dsec.dsecd", "--config", str(self._config)]
        self.process = subprocess.Popen([*self._prefix, *command])
        give_up = time.monotonic() + _START_PATIENCE_S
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
