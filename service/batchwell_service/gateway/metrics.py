"""The gateway's Prometheus metrics. Labels hold pipeline names only, never a client's text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.batches = self._counter("batches", "Batches sent to trainers.")
        self.samples = self._counter("samples", "Samples sent to trainers.")
        self.sent_bytes = self._counter("sent_bytes", "Bytes of batches sent to trainers.")
        self.bad_samples = self._counter("bad_samples", "Samples replaced by a stand-in.")
        self.waiting = self._counter(
            "waiting_seconds", "Time that streams waited for workers. If it grows, add workers."
        )
        self.retries = self._counter(
            "retries", "Tasks asked for again. A steady rise means a sick part.", "cause"
        )
        self.streams = self._gauge("streams", "Open streams.")
        self.backlog = self._gauge("backlog_tasks", "Tasks that are queued or being made.")
        self.held_bytes = self._gauge("held_bytes", "Bytes stored or reserved in the broker.")
        self.budget_bytes = self._gauge("budget_bytes", "The current limit on held bytes.")
        self.workers = self._gauge("workers", "Worker processes that serve a pipeline here.")

    def _counter(self, name: str, meaning: str, label: str = "pipeline") -> Counter:
        return Counter(f"batchwell_{name}", meaning, [label], registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"batchwell_{name}", meaning, registry=self.registry)
