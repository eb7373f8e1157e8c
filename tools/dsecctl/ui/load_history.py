"""Samples the nodes' load for as long as the web view runs."""

import contextlib
import threading
import time
from collections import deque
from typing import NamedTuple

from libdsec import DSecError, Unauthorized
from libdsec.sync import DSecClient

_INTERVAL_S = 2
_KEPT_S = 1800


class Sample(NamedTuple):
    """How busy a node was at one time. A load of 1 means full."""

    time: float
    sandboxes: int
    load: float


class LoadHistory:
    """The last half hour of each node's load."""

    def __init__(self, client: DSecClient) -> None:
        self._client = client
        self._samples: dict[str, deque[Sample]] = {}
        self._lock = threading.Lock()
        self._is_stopped = threading.Event()

    def start(self) -> None:
        self._sample()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._is_stopped.set()

    def _run(self) -> None:
        while not self._is_stopped.wait(_INTERVAL_S):
            self._sample()

    def _read(self) -> dict[str, Sample]:
        """Ask for each node's load. Only an admin sees a cluster's nodes one by one."""
        now = time.time()
        info = self._client.node_info()
        if info.node_id == "cluster":
            with contextlib.suppress(Unauthorized):
                nodes = (each for each in self._client.list_nodes() if each.state != "down")
                return {each.name: Sample(now, each.sandboxes, each.load) for each in nodes}
        load = self._client.node_load()
        used = 1 - load.available_bytes / load.memory_bytes
        return {info.node_id: Sample(now, info.sandboxes, max(0, used))}

    def _sample(self) -> None:
        with contextlib.suppress(DSecError):  # The plot then has a gap.
            found = self._read()
            with self._lock:
                for name, sample in found.items():
                    kept = self._samples.setdefault(name, deque(maxlen=_KEPT_S // _INTERVAL_S))
                    kept.append(sample)

    def by_node(self) -> dict[str, list[Sample]]:
        with self._lock:
            return {name: [*samples] for name, samples in sorted(self._samples.items())}
