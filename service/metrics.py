"""The metrics that /metrics serves, beside prometheus_client's own figures about the process."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("partita_http_requests", "Requests answered.", ("method", "route", "status"))
REQUEST_SECONDS = Histogram(
    "partita_http_request_seconds",
    "From a request's first byte to its reply's last.",
    ("method", "route"),
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300),
)
_PLANS = Counter("partita_plans", "Plans computed, and found stored.", ["source"])
PLANS_COMPUTED, PLANS_FOUND = _PLANS.labels("computed"), _PLANS.labels("stored")
JOBS = Gauge("partita_jobs", "Jobs that have not ended.")
STORE_BYTES = Gauge("partita_store_bytes", "The size of all that is stored.")
STORE_LIMIT_BYTES = Gauge("partita_store_limit_bytes", "The size that eviction keeps to.")
EVICTIONS = Counter("partita_evictions", "Plans and models evicted.")
QUEUE_LENGTH = Gauge("partita_queue_length", "Calls that wait for a worker.", ["pool"])
BUSY_WORKERS = Gauge("partita_busy_workers", "Workers at work.", ["pool"])
WORKERS_REPLACED = Counter("partita_workers_replaced", "Workers replaced.", ["pool", "cause"])
