"""The content of `/status.json`: the last hour of this instance's metrics, and the deployment's state in Kafka."""

import asyncio
import math
import shlex
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec import Struct, field
from prometheus_client.registry import CollectorRegistry

from trailcast.ops.api.background_fetch import BackgroundFetch
from trailcast.ops.api.metrics import InstanceHealth
from trailcast.stream.kafka.admin.service_status import (
    MAX_REJECTION_COUNT,
    ServiceStatus,
    TimedRejection,
    fetch_service_status,
)
from trailcast.stream.kafka.client.connection import LOCAL_BROKER
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings

SAMPLE_INTERVAL_SECONDS = 2
RETENTION_SECONDS = 3600
MAX_POINT_COUNT = 240
_FETCH_WAIT_SECONDS = 2
_FETCH_MAX_AGE_SECONDS = 10

Series = dict[str, dict[str, float]]
"""Values by metric name, and then by the label values in the order of the label names, joined with "/"."""

_CURRENT_METRICS = (
    "input_records",
    "http_rejected_events_total",
    "models_total",
    "drift_alarms_total",
    "accuracy_window_predictions",
    "accuracy_timestamp_seconds",
    "accuracy_model_number",
    "time_loss",
    "time_coverage_ratio",
    "discovery_accuracy_ratio",
)
"""The metrics of which the page shows only the current values."""


class StatusSample(Struct):
    """The charted counters and gauges at one time. `accuracy` is keyed by `K/RANKER`."""

    time: float
    event_count: float = field(name="events")
    recommendation_count: float = field(name="answers")
    trail_count: float = field(name="trails")
    model_version: float | None = field(name="model")
    model_time: float | None
    lag: dict[str, float]
    accuracy: dict[str, float]


class StatusSource:
    """Samples `registry` periodically until it is closed. It reads Kafka only while a status page is open."""

    def __init__(
        self,
        settings: Settings,
        health: InstanceHealth,
        registry: CollectorRegistry,
        http_rejections: Sequence[TimedRejection],
    ) -> None:
        self._settings, self._health, self._registry = settings, health, registry
        self._http_rejections = http_rejections
        self._samples: deque[StatusSample] = deque(maxlen=RETENTION_SECONDS // SAMPLE_INTERVAL_SECONDS)
        self._series: Series = {}
        self._service_status = BackgroundFetch(partial(fetch_service_status, settings.kafka), SAMPLE_INTERVAL_SECONDS)
        self._sampling_task = asyncio.create_task(self._collect_samples())

    def close(self) -> None:
        self._sampling_task.cancel()
        self._service_status.close()

    async def build_document(self) -> dict[str, Any]:
        status, kafka = await self._fetch_recent_status(), self._settings.kafka
        problems = self._health.get_problems()
        if not status and "kafka" not in problems:
            problems["kafka"] = f"the backlog could not be read: {self._service_status.error or 'no response yet'}"
        rejections = [*self._http_rejections, *(status.rejections if status else ())]
        return {
            "roles": self._health.get_readiness(),
            "problems": problems,
            "requires_token": bool(self._settings.service.api_token),
            "is_scoring": self._settings.recommendations.score,
            "broker": kafka.broker,
            "topic": kafka.topic_names.events,
            "publish_command": _format_publish_command(kafka),
            "has_input": status and status.has_input,
            "backlog": status and status.backlog,
            "rejections": sorted(rejections, key=lambda rejection: -rejection.time)[:MAX_REJECTION_COUNT],
            "metrics": {name: self._series.get(name, {}) for name in _CURRENT_METRICS},
            "samples": self._downsample_history(),
        }

    async def _fetch_recent_status(self) -> ServiceStatus | None:
        """Start a refresh, and return the latest result unless it is outdated."""
        fetch = self._service_status

        def is_recent() -> bool:
            return time.monotonic() < fetch.end_time + _FETCH_MAX_AGE_SECONDS

        await asyncio.wait([fetch.start_refresh()], timeout=0 if is_recent() else _FETCH_WAIT_SECONDS)
        return fetch.value if is_recent() and not fetch.error else None

    async def _collect_samples(self) -> None:
        while True:
            series = _read_series(self._registry)
            if _find_unready_roles(series) & {"intake", "worker"}:  # The totals lack that role's share.
                series["input_records"] = self._series.get("input_records", {})
            self._series = series
            self._samples.append(_build_sample(series))
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)

    def _downsample_history(self) -> list[StatusSample]:
        """Return evenly spaced samples. They end with the two newest ones, which give the current rates."""
        samples = list(self._samples)
        stride = math.ceil(len(samples) / MAX_POINT_COUNT) or 1
        return samples[-2::-stride][::-1] + samples[-1:]


def _read_series(registry: CollectorRegistry) -> Series:
    series: Series = defaultdict(dict)
    for family in registry.collect():
        for name, labels, value, *_ in family.samples:
            series[name.removeprefix("trailcast_")]["/".join(labels[key] for key in sorted(labels))] = value
    return series


def _find_unready_roles(series: Series) -> set[str]:
    return {name.partition("-")[0] for name, is_ready in series["role_ready"].items() if not is_ready}


def _build_sample(series: Series) -> StatusSample:
    model_versions = series["model_number"]
    # A role reports its own lag, so the value is outdated while the role is not ready.
    unready_roles = _find_unready_roles(series)
    return StatusSample(
        time=round(time.time(), 2),
        event_count=sum(series["events_total"].values()),
        recommendation_count=sum(series["recommendations_total"].values()),
        trail_count=sum(series["trails_total"].values()),
        model_version=model_versions.get("worker", max(model_versions.values(), default=None)),
        model_time=series["model_timestamp_seconds"].get("") or series["round_timestamp_seconds"].get("") or None,
        lag={role: lag for role, lag in series["lag_records"].items() if role not in unready_roles},
        accuracy={key: round(value, 4) for key, value in series["accuracy_ratio"].items()},
    )


def _format_publish_command(kafka: KafkaSettings) -> str:
    """Return the command that publishes a file to this deployment, without flags that have their default values."""
    arguments = ["trailcast", "publish", "FILE"]
    if kafka.broker != LOCAL_BROKER:
        arguments += ["--broker", kafka.broker]
    if kafka.prefix != KafkaSettings().prefix:
        arguments += ["--prefix", kafka.prefix]
    return shlex.join(arguments)
