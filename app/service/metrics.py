"""Prometheus metrics. Labels are route templates and the names of models that exist."""

import os
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, multiprocess
from prometheus_client.exposition import generate_latest

from .gate_metrics import GateMetrics
from .model_metrics import SECONDS, ModelMetrics
from .queue_metrics import QueueMetrics, forget_dead_workers
from .store_metrics import StoreState

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
"""Names the folder through which several workers add up their counts."""
NO_ROUTE = "(none)"
"""What a request is counted under if it is refused before it reaches a route."""

_ROWS = tuple(1 << power for power in range(11))


class Metrics:
    """The counts of one service, which any thread may add to."""

    def __init__(self, *, serving_names: bool = False) -> None:
        registry = self._registry = CollectorRegistry()
        self.by_model = ModelMetrics(registry, serving_names=serving_names)
        self.queues = QueueMetrics(registry)
        self.gates = GateMetrics(registry)
        self._requests = Counter(
            "varhouse_requests", "Answered requests", ["route", "status"], registry=registry
        )
        self._latency = Histogram(
            "varhouse_request_seconds", "Latency", ["route"], registry=registry, buckets=SECONDS
        )
        commits = Counter("varhouse_commits", "Commits", ["model"], registry=registry)
        self._commits_to = cache(commits.labels)
        self._batches = Histogram(
            "varhouse_batch_rows", "Rows in a batch", ["model"], registry=registry, buckets=_ROWS
        )
        reads = Counter(
            "varhouse_cache_reads",
            "Reads by whether memory had them",
            ["result"],
            registry=registry,
        )
        self._hits, self._misses = reads.labels("hit"), reads.labels("miss")
        counter = partial(Counter, registry=registry)
        clean_ups = counter("varhouse_cleanups", "Rounds of clean-up", ["result"])
        self._cleaned, self._not_cleaned = clean_ups.labels("ok"), clean_ups.labels("failed")
        self._logged = counter("varhouse_prediction_log_lines", "Written or dropped", ["result"])
        by_table = ["model", "table"]
        self._keys = counter("varhouse_sampled_keys", "Keys in a sample of lookups", by_table)
        self._unknown = counter("varhouse_unknown_keys", "Those that the table lacked", by_table)
        self._of_route = cache(self._series_of)
        if SHARED_FOLDER in os.environ:
            self._registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(self._registry)
        else:
            ProcessCollector(registry=registry)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        requests, latency = self._of_route(route, status)
        requests.inc()
        latency.observe(seconds)

    def count_commit(self, model: str) -> None:
        self._commits_to(model).inc()

    def count_batch(self, model: str, rows: int) -> None:
        self._batches.labels(model).observe(rows)

    def count_read(self, *, was_in_memory: bool) -> None:
        counter = self._hits if was_in_memory else self._misses
        counter.inc()

    def count_clean_up(self, has_failed: bool) -> None:
        (self._not_cleaned if has_failed else self._cleaned).inc()

    def count_logged(self, result: str, lines: int) -> None:
        self._logged.labels(result).inc(lines)

    def count_keys(self, model: str, table: str, keys: int, unknown: int) -> None:
        self._keys.labels(model, table).inc(keys)
        self._unknown.labels(model, table).inc(unknown)

    def _series_of(self, route: str, status: int) -> tuple[Counter, Histogram]:
        return self._requests.labels(route, status), self._latency.labels(route)

    def render(self, store: StoreState) -> bytes:
        if SHARED_FOLDER in os.environ:
            forget_dead_workers(os.environ[SHARED_FOLDER])
        return generate_latest(self._registry) + generate_latest(store)
