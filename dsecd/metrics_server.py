"""Serves the node's Prometheus metrics. `docs/operations.md` lists them.

The daemon imports this module only if it has a `metrics_address`.
"""

import itertools
from collections.abc import Iterator

import prometheus_client
import trio
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from dsec.dsecd.common.board import Figure
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core import certificates
from dsec.dsecd.host.metrics import BUCKETS_S, Counts
from dsec.dsecd.node import Node
from dsec.lazyfs.serving.counters import LATENCY_BUCKETS_S, Counter
from libdsec.errors import Unavailable

_LAYER_COUNTERS = {
    Counter.HITS: ("dsec_layer_hits", "Reads of a chunk that the node had"),
    Counter.MISSES: ("dsec_layer_misses", "Reads of a chunk that waited for the store"),
    Counter.FAILED_READS: ("dsec_layer_failed_reads", "Reads that passed their deadline"),
    Counter.FETCHED_BYTES: ("dsec_layer_fetched_bytes", "Of chunks, as they are stored"),
    Counter.FETCH_ERRORS: ("dsec_layer_fetch_errors", "Fetches that failed"),
    Counter.CORRUPT_CHUNKS: ("dsec_layer_corrupt_chunks", "Fetched, and found wrong"),
}


class _NodeCollector(Collector):
    """Asks the node's shards for their figures at each scrape."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._totals = Counts()
        self._event_loop = trio.lowlevel.current_trio_token()

    def describe(self) -> list[Metric]:
        """Keep the registry from calling `collect` in the event loop, to learn the names."""
        return []

    def collect(self) -> list[Metric]:
        cache = self._node.host.images.layers.cache
        return [
            *trio.from_thread.run(self._gather, trio_token=self._event_loop),
            GaugeMetricFamily("dsec_layer_cache_bytes", "What the cache takes", cache.used_bytes()),
        ]

    async def _gather(self) -> list[Metric]:
        node = self._node
        self._totals.add(node.host.metrics.take())
        for shard in node.shards:
            self._totals.add(await shard.take_counts())
        gauges = (await self._gauges()).items()
        return [
            *self._counters(),
            *self._layer_counters(),
            *(GaugeMetricFamily(name, text, value) for name, (text, value) in gauges),
        ]

    async def _gauges(self) -> dict[str, tuple[str, float]]:
        """Return each gauge's help text and value, by its name."""
        node, host = self._node, self._node.host
        report = await node.report()
        load = node.load(report)
        return {
            "dsec_sandboxes": ("Sandboxes on the node", report.sandboxes),
            "dsec_creates_in_flight": ("Creates under way or waiting", report.creating),
            "dsec_sandboxes_cleaning": ("Ended, and not yet removed", report.cleaning),
            "dsec_connections": ("Clients' connections", host.board[Figure.CONNECTIONS].total()),
            "dsec_disk_free_bytes": ("On the state directory's disk", host.disk.gauge.free[0]),
            "dsec_draining": ("1 while creates are refused", host.admission.draining),
            "dsec_sandboxes_paused": ("Of those on the node", report.paused),
            "dsec_creates_waiting": ("In the queue for room", report.waiting),
            "dsec_memory_available_bytes": ("For sandboxes", load.available_bytes),
            "dsec_memory_pressure": ("Share of time with a wait for memory", load.memory_pressure),
            "dsec_memory_swapped_bytes": ("Of sandboxes", load.swapped_bytes),
            "dsec_memory_merged_bytes": ("Saved by KSM", load.merged_bytes),
            "dsec_memory_reclaimed_bytes": ("Since the daemon's start", report.reclaimed_bytes),
            "dsec_trajectory_bytes": ("What the logs take", node.trajectories.budget.used),
            "dsec_sandboxes_linked": ("Those with a network", report.linked),
            "dsec_fncalls_waiting": ("In the queue for a slot", report.calls_waiting),
            "dsec_fncall_lanes": ("Warm or in use", report.executors),
            "dsec_rollouts": ("Running, or not yet collected", report.rollouts),
            "dsec_layers_mounted": ("Lazily or whole", len(host.images.layers.mounts.by_digest)),
        }

    def _counters(self) -> Iterator[Metric]:
        totals = self._totals
        requests = CounterMetricFamily(
            "dsec_requests",
            "Requests, by their error's type or ok",
            labels=["operation", "outcome"],
        )
        for labels, count in totals.requests.items():
            requests.add_metric(labels, count)
        yield requests

        durations = HistogramMetricFamily(
            "dsec_request_seconds", "How long requests took", labels=["operation"]
        )
        bounds = [*(str(float(each)) for each in BUCKETS_S), "+Inf"]
        for operation, seconds in totals.seconds.items():
            counts = (totals.durations[operation, index] for index in range(len(bounds)))
            buckets = zip(bounds, itertools.accumulate(counts), strict=True)
            durations.add_metric([operation], [*buckets], seconds)
        yield durations

        endings = CounterMetricFamily(
            "dsec_sandboxes_ended", "Sandboxes that have ended", labels=["reason", "fault"]
        )
        for labels, count in totals.endings.items():
            endings.add_metric(labels, count)
        yield endings

    def _layer_counters(self) -> Iterator[Metric]:
        """Yield the layer server's counters, which are zeros while no server runs."""
        bounds = [*map(str, LATENCY_BUCKETS_S), "+Inf"]
        count = Counter.FIRST_BUCKET + len(bounds)
        server = self._node.host.images.layers.server_client.running
        values: list[float] = list(server.counters.values[:count]) if server else [0] * count
        if server:
            values[Counter.HITS] += server.counters.values[Counter.DIRECT_HITS]
        for counter, (name, description) in _LAYER_COUNTERS.items():
            yield CounterMetricFamily(name, description, values[counter])
        buckets = zip(bounds, itertools.accumulate(values[Counter.FIRST_BUCKET :]), strict=True)
        yield HistogramMetricFamily(
            "dsec_layer_fetch_seconds",
            "How long fetches took",
            [*buckets],
            values[Counter.FETCH_SECONDS],
        )


def listen(config: Config) -> None:
    """Begin to answer scrapes from threads of their own, over HTTPS if there is a certificate."""
    assert config.metrics_address
    host, port = config.metrics_address
    cert_file, key_file = config.metrics_cert_file, config.metrics_key_file
    certificates.server_context("metrics_", cert_file, key_file)  # for a clear error
    try:
        server, _ = prometheus_client.start_http_server(
            port, host, certfile=cert_file, keyfile=key_file
        )
    except OSError as error:
        raise Unavailable(f"metrics_address: cannot listen on {host}:{port}: {error}") from None
    if cert_file:
        # Each connection's own thread does its handshake, so a silent client holds up no other.
        server.socket.do_handshake_on_connect = False  # type: ignore[attr-defined]
        # A client whose handshake fails is no reason for a traceback in the daemon's log.
        server.handle_error = lambda *_: None  # type: ignore[method-assign]


def publish(node: Node) -> None:
    """Add the node's figures to what scrapes get."""
    prometheus_client.REGISTRY.register(_NodeCollector(node))
