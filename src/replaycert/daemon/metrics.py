"""Prometheus metrics. No label takes its value from a request's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = 0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 120, 600


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"replaycert_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"replaycert_{name}", meaning, registry=registry)

        self.requests = counter("requests", "HTTP requests answered.", "route", "code")
        self.seconds = Histogram(
            "replaycert_request_seconds",
            "Time to answer.",
            ["route"],
            registry=registry,
            buckets=SECONDS,
        )
        self.outcomes = counter("outcomes", "Outcomes logged.", "status", "reason", "tier")
        self.reloads = counter("reloads", "Times that an integrity failure forced a reload.")
        self.queued = gauge("queued", "Requests running or waiting.")
        self.throughput = gauge("rows_per_second", "The throughput that admission counts on.")
        self.ready = gauge("ready", "1 while requests are taken.")
        self.cached = gauge("snapshot_bytes", "Snapshots and frames in the cache.")
