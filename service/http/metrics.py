"""What /metrics tells Prometheus."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from partita.service.jobs.backend import Backend
from partita.service.jobs.job_queue import Jobs

_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class Metrics(Collector):
    def __init__(self, backend: Backend, jobs: Jobs) -> None:
        self._backend = backend
        self._jobs = jobs
        self.registry = CollectorRegistry()
        self._requests = Counter(
            "partita_http_requests", "Requests answered.", ("method", "route", "status"), registry=self.registry
        )
        self._seconds = Histogram(
            "partita_http_request_seconds",
            "From a request's first byte to its reply's last.",
            ("method", "route"),
            buckets=_BUCKETS_S,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._seconds.labels(method, route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        store, pools = self._backend.store, self._backend.pools
        yield GaugeMetricFamily("partita_store_bytes", "The size of all that is stored.", store.total_bytes)
        yield GaugeMetricFamily("partita_store_limit_bytes", "The size that eviction keeps to.", store.max_bytes)
        yield CounterMetricFamily("partita_evictions", "Plans, zips and models evicted.", store.evictions)
        yield GaugeMetricFamily("partita_jobs", "Jobs that have not ended.", len(self._jobs.unfinished()))
        yield _by_pool("partita_queue_length", "Calls that wait for a worker.", {p.name: p.waiting for p in pools})
        yield _by_pool("partita_busy_workers", "Workers at work.", {pool.name: pool.running for pool in pools})
        plans = CounterMetricFamily("partita_plans", "Plans computed, and found stored.", labels=["source"])
        for source in ("computed", "stored"):
            plans.add_metric([source], self._backend.plans_served[source])
        yield plans
        losses = CounterMetricFamily("partita_workers_replaced", "Workers replaced.", labels=["pool", "cause"])
        for pool in pools:
            for cause, count in pool.losses.items():
                losses.add_metric([pool.name, cause], count)
        yield losses


def _by_pool(name: str, meaning: str, values: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=["pool"])
    for pool, value in values.items():
        family.add_metric([pool], value)
    return family
