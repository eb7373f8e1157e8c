"""Counts and serves the daemon's Prometheus metrics. `docs/operations.md` lists them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dsec.dsecd.core import certificates
from dsec.lazyfs.serving.counters import LATENCY_BUCKETS_S, Counter, Counters
from libdsec.errors import Unavailable
from libdsec.results import SandboxInfo

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300, 3600)
_LAYER_COUNTERS = {
    Counter.HITS: ("dsec_layer_hits", "Reads of a chunk that the node had"),
    Counter.MISSES: ("dsec_layer_misses", "Reads of a chunk that waited for the store"),
    Counter.FAILED_READS: ("dsec_layer_failed_reads", "Reads that passed their deadline"),
    Counter.FETCHED_BYTES: ("dsec_layer_fetched_bytes", "Of chunks, as they are stored"),
    Counter.FETCH_ERRORS: ("dsec_layer_fetch_errors", "Fetches that failed"),
    Counter.CORRUPT_CHUNKS: ("dsec_layer_corrupt_chunks", "Fetched, and found wrong"),
}


class _LayerCollector:
    """Presents the layer server's counters to Prometheus, or zeros while no server runs."""

    def __init__(self, current: Callable[[], Counters | None]) -> None:
        self._current = current

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        bounds = [*map(str, LATENCY_BUCKETS_S), "+Inf"]
        count = Counter.FIRST_BUCKET + len(bounds)
        counters = self._current()
        values = list(counters.values[:count]) if counters else [0] * count
        for counter, (name, description) in _LAYER_COUNTERS.items():
            yield CounterMetricFamily(name, description, values[counter])
        buckets = zip(bounds, itertools.accumulate(values[Counter.FIRST_BUCKET :]), strict=True)
        yield HistogramMetricFamily(
            "dsec_layer_fetch_seconds",
            "How long fetches took",
            [*buckets],
            values[Counter.FETCH_SECONDS],
        )


class Metrics:
    """The interface through which the daemon reports metrics. This base class discards them."""

    def request(self, operation: str, outcome: str, seconds: float) -> None:
        """Count a finished request. `outcome` is "ok" or its error's type."""

    def ended(self, info: SandboxInfo) -> None:
        """Count a sandbox that has ended."""

    def gauges(self, gauges: Mapping[str, tuple[str, Callable[[], float]]]) -> None:
        """Add gauges, by name, each with a description and a function that another thread calls."""

    def layer_counters(self, current: Callable[[], Counters | None]) -> None:
        """Add the layer server's counters. `current` returns them while a server runs."""


class ServedMetrics(Metrics):
    """Counts, and serves the counts from threads of its own; over HTTPS if it has a certificate."""

    def __init__(self, host: str, port: int, cert_file: str | None, key_file: str | None) -> None:
        import prometheus_client as prometheus  # late: most daemons never need it

        self._requests = prometheus.Counter(
            "dsec_requests", "Requests, by their error's type or ok", ["operation", "outcome"]
        )
        self._seconds = prometheus.Histogram(
            "dsec_request_seconds", "How long requests took", ["operation"], buckets=_SECONDS
        )
        self._ended = prometheus.Counter(
            "dsec_sandboxes_ended", "Sandboxes that have ended", ["reason", "fault"]
        )
        self._gauge = prometheus.Gauge
        self._registry = prometheus.REGISTRY
        certificates.server_context("metrics_", cert_file, key_file)  # for a clear error
        try:
            server, _ = prometheus.start_http_server(
                port, host, certfile=cert_file, keyfile=key_file
            )
        except OSError as error:
            raise Unavailable(f"metrics_address: cannot listen on {host}:{port}: {error}") from None
        if cert_file:
            # Each connection's own thread does its handshake, so a silent client holds up no other.
            server.socket.do_handshake_on_connect = False  # type: ignore[attr-defined]
            # A client whose handshake fails is no reason for a traceback in the daemon's log.
            server.handle_error = lambda *_: None  # type: ignore[method-assign]

    def request(self, operation: str, outcome: str, seconds: float) -> None:
        self._requests.labels(operation, outcome).inc()
        self._seconds.labels(operation).observe(seconds)

    def ended(self, info: SandboxInfo) -> None:
        self._ended.labels(info.reason, info.fault).inc()

    def gauges(self, gauges: Mapping[str, tuple[str, Callable[[], float]]]) -> None:
        for name, (description, read) in gauges.items():
            self._gauge(name, description).set_function(read)

    def layer_counters(self, current: Callable[[], Counters | None]) -> None:
        self._registry.register(_LayerCollector(current))
