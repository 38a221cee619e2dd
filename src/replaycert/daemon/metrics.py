"""Prometheus metrics. No label takes its value from a request's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from replaycert.audit.stored_run import StoredRun
from replaycert.daemon.causes import why_steered, why_withheld

SECONDS = 0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 120, 600
OUTER_REASONS = "cancelled", "deadline", "memory"
"""Abstentions that no entry of a rule caused."""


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
        self.outcomes = counter(
            "outcomes",
            "Outcomes logged. A committed run also counts as certified.",
            "status",
            "reason",
            "tier",
        )
        self._steered = counter("replies_steered", "Certified with a write.", "policy", "kind")
        self._withheld = counter("replies_withheld", "Abstained for an entry.", "policy", "kind")
        self.reloads = counter("reloads", "Times that an integrity failure forced a reload.")
        self.config_reloads = counter("config_reloads", "SIGHUPs, applied or refused.", "result")
        self.config_ok = gauge("config_ok", "0 while the last SIGHUP's files stand refused.")
        self.config_ok.set(1)
        self.queued = gauge("queued", "Requests running or waiting.")
        self.throughput = gauge("rows_per_second", "The throughput that admission counts on.")
        self.ready = gauge("ready", "1 while requests are taken.")
        self.cached = gauge("snapshot_bytes", "Snapshots and frames in the cache.")

    def count_reply(self, run: StoredRun) -> None:
        """As it was decided. A policy's name is public, and a kind is one of a few fixed words."""
        verdict, policy = run.verdict, run.terms.policy.name if run.terms.policy else ""
        if verdict and verdict.status == "certified":
            for kind in why_steered(run):
                self._steered.labels(policy, kind).inc()
        elif verdict and verdict.status == "abstained" and verdict.reason not in OUTER_REASONS:
            self._withheld.labels(policy, why_withheld(run)).inc()
