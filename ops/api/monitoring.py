"""The routes that require no token: health checks, metrics, the status page, OpenAPI and JSON Schemas."""

import asyncio
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from trailcast.ops.api import auth, openapi, schemas
from trailcast.ops.api.metrics import InstanceHealth, ReadinessCollector
from trailcast.ops.api.responses import ApiError, build_json_response
from trailcast.ops.api.status import StatusSource
from trailcast.ops.pages.page import render_page
from trailcast.stream.settings import ServiceSettings

_REDACTED_STATUS: dict[str, object] = {"broker": None, "topic": None, "publish_command": None, "rejections": []}


def create_registry(health: InstanceHealth, metrics_directory: Path) -> CollectorRegistry:
    """Return a registry of the roles' readiness, and of the metrics that they write to `metrics_directory`."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry, str(metrics_directory))
    registry.register(ReadinessCollector(health))
    return registry


class MonitoringRoutes:
    """`/readyz` returns 503 once `draining` is set.

    Only an authorized request gets the broker's address, topic names and the details of rejected records.
    """

    def __init__(
        self,
        service: ServiceSettings,
        health: InstanceHealth,
        registry: CollectorRegistry,
        status: StatusSource,
        draining: asyncio.Event,
    ) -> None:
        self._service = service
        self._health, self._registry, self._status, self._draining = health, registry, status, draining
        self._status_page = render_page("status", "status.js", "user_map.js", "user_lookup.js")

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._get_status_page),
            web.get("/status.json", self._get_status),
            web.get("/metrics", self._get_metrics),
            web.get("/healthz", self._get_health),
            web.get("/readyz", self._get_readiness),
            web.get("/openapi.json", self._get_openapi_document),
            web.get("/schemas/{topic}.json", self._get_topic_schema),
        ]

    async def _get_status_page(self, request: web.Request) -> web.Response:
        return web.Response(text=self._status_page, content_type="text/html", headers={"X-Frame-Options": "DENY"})

    async def _get_status(self, request: web.Request) -> web.Response:
        document = await self._status.build_document()
        if not auth.is_authorized(request, self._service):
            document |= _REDACTED_STATUS | {"problems": _redact_problems(document["problems"])}
        return build_json_response(document)

    async def _get_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _get_health(self, request: web.Request) -> web.Response:
        return build_json_response({"alive": True})

    async def _get_readiness(self, request: web.Request) -> web.Response:
        roles = self._health.get_readiness()
        problems = {"instance": "shutting down"} if self._draining.is_set() else self._health.get_problems()
        problems = problems if auth.is_authorized(request, self._service) else _redact_problems(problems)
        is_ready = all(roles.values()) and not problems
        return build_json_response({"ready": is_ready, "roles": roles, "problems": problems}, 200 if is_ready else 503)

    async def _get_openapi_document(self, request: web.Request) -> web.Response:
        return build_json_response(openapi.build_openapi_document())

    async def _get_topic_schema(self, request: web.Request) -> web.Response:
        if not (schema := schemas.TOPIC_SCHEMAS.get(request.match_info["topic"])):
            raise ApiError(404, f"unknown topic; expected one of {', '.join(schemas.TOPIC_SCHEMAS)}")
        return build_json_response(schema)


def _redact_problems(problems: dict[str, str]) -> dict[str, str]:
    """Replace Kafka's problem, which names the broker or its topics."""
    return problems | ({"kafka": "Kafka is unavailable; send the API token for details"} if "kafka" in problems else {})
