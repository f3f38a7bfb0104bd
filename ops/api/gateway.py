"""The HTTP server on `--http`. Every instance runs it, regardless of its roles."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from trailcast.ops.api import auth, queries, server
from trailcast.ops.api.forwarding import Forwarder
from trailcast.ops.api.ingest import LazyPublisher, RequestParser
from trailcast.ops.api.metrics import InstanceHealth, record_request_metrics
from trailcast.ops.api.monitoring import MonitoringRoutes, create_registry
from trailcast.ops.api.responses import build_json_response
from trailcast.ops.api.status import StatusSource
from trailcast.ops.api.uploads import UploadLimiter
from trailcast.stream.schema.events import ErasureEvent
from trailcast.stream.settings import Settings


@asynccontextmanager
async def serve_gateway(
    settings: Settings, health: InstanceHealth, metrics_directory: Path
) -> AsyncIterator[asyncio.Event]:
    """Serve the API and the monitoring routes. The role processes write their metrics to `metrics_directory`.

    Yields an event that the caller sets before a shutdown. From then on `/readyz` returns 503 and each connection is
    closed after its response, so that clients move to other instances while this one still serves them.
    """
    draining = asyncio.Event()

    @web.middleware
    async def close_while_draining(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if draining.is_set():
            response.force_close()
        return response

    host, port = auth.parse_listen_address(settings.service)
    parser, registry = RequestParser(settings.inputs), create_registry(health, metrics_directory)
    middlewares = [close_while_draining, record_request_metrics]
    with closing(StatusSource(settings, health, registry, parser.latest_rejections)) as status:
        async with aclosing(Forwarder(settings)) as forwarder, aclosing(LazyPublisher(settings)) as publisher:
            routes = MonitoringRoutes(settings.service, health, registry, status, draining).build_routes()
            routes += DataRoutes(parser, forwarder, publisher).build_routes()
            async with server.serve_routes(
                routes, host, port, settings.service, port_flag="--http", outer_middlewares=middlewares
            ):
                yield draining


class DataRoutes:
    """The `/v1/` routes, which read or change user data."""

    def __init__(self, parser: RequestParser, forwarder: Forwarder, publisher: LazyPublisher) -> None:
        self._parser, self._forwarder, self._publisher = parser, forwarder, publisher
        # Separate limits, so that neither kind of request can starve the other.
        self._event_uploads, self._query_uploads = UploadLimiter(), UploadLimiter()

    def build_routes(self) -> list[web.RouteDef]:
        return [
            web.get(server.RECOMMENDATIONS_ROUTE, self._forward_to_owner),
            web.get(server.USER_ROUTE, self._forward_to_owner),
            web.delete(server.USER_ROUTE, self._erase_user),
            web.get(server.POI_ROUTE, self._forward_to_any_worker),
            web.get(server.SIMILAR_POIS_ROUTE, self._forward_to_any_worker),
            web.post(server.SESSION_ROUTE, partial(self._forward_body, queries.RecommendationRequest)),
            web.post(server.RANK_ROUTE, partial(self._forward_body, queries.RankRequest)),
            web.post("/v1/events", self._publish_events),
        ]

    async def _forward_to_owner(self, request: web.Request) -> web.Response:
        return await self._forwarder.forward_request(request.rel_url, queries.parse_path_id(request, "user"))

    async def _forward_to_any_worker(self, request: web.Request) -> web.Response:
        return await self._forwarder.forward_request(request.rel_url, None)

    async def _forward_body(self, body_type: type[queries.RecommendationRequest], request: web.Request) -> web.Response:
        queries.parse_query(request, queries.EmptyQuery)
        async with self._query_uploads.read_body(request) as body:
            user = queries.parse_body(body, body_type).parse_user()
            return await self._forwarder.forward_request(request.rel_url, user, body)

    async def _erase_user(self, request: web.Request) -> web.Response:
        queries.parse_query(request, queries.EmptyQuery)
        await self._publisher.publish_events([ErasureEvent(queries.parse_path_id(request, "user"))])
        return build_json_response({"accepted": 1}, 202)

    async def _publish_events(self, request: web.Request) -> web.Response:
        queries.parse_query(request, queries.EmptyQuery)
        async with self._event_uploads.read_body(request) as body:
            events = self._parser.parse_events(body)
            await self._publisher.publish_events(events)
        return build_json_response({"accepted": len(events)}, 202)
