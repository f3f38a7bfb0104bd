"""The gateway's Prometheus metrics."""

import time
from collections.abc import Iterator
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trailcast.ops.api.responses import get_route_pattern

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10)

REQUESTS = Counter("trailcast_http_requests", "Requests to the API.", ["route", "code"])
REQUEST_TIME = Histogram(
    "trailcast_http_request_seconds", "Request latency.", ["route"], buckets=_LATENCY_BUCKETS_SECONDS
)
REJECTED_EVENTS = Counter("trailcast_http_rejected_events", "Invalid events in requests to the API.", ["reason"])


class InstanceHealth(Protocol):
    """The state of this instance's role processes."""

    def get_readiness(self) -> dict[str, bool]:
        """Return each process's readiness by name."""

    def get_problems(self) -> dict[str, str]:
        """Return why the instance is not ready, by process name or under the key "kafka"."""


class ReadinessCollector(Collector):
    """Reports each role's readiness at scrape time."""

    def __init__(self, health: InstanceHealth) -> None:
        self._health = health

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("trailcast_role_ready", "Whether a role of this instance is ready.", labels=["role"])
        for role, is_ready in self._health.get_readiness().items():
            family.add_metric([role], is_ready)
        yield family


@web.middleware
async def record_request_metrics(request: web.Request, handler: Handler) -> web.StreamResponse:
    start_time = time.perf_counter()
    response = await handler(request)
    if (route := get_route_pattern(request)).startswith("/v1/"):
        REQUESTS.labels(route, response.status).inc()
        REQUEST_TIME.labels(route).observe(time.perf_counter() - start_time)
    return response
