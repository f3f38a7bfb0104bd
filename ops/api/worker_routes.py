"""A worker's query server. It runs in the worker's event loop, between event batches, so it needs no lock."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from trailcast.errors import TrailcastError
from trailcast.ops.api import auth, queries, server
from trailcast.ops.api.responses import ApiError, build_json_response
from trailcast.ops.api.uploads import UploadLimiter
from trailcast.stream.kafka.client.connection import LOCAL_BROKER
from trailcast.stream.serving.queries import QueryService, QueryUnavailableError
from trailcast.stream.serving.query_options import InvalidQueryError
from trailcast.stream.settings import Settings


@asynccontextmanager
async def serve_queries(settings: Settings, query_service: QueryService) -> AsyncIterator[str]:
    """Listen on `worker_port` of the `--http` host, and yield the URL at which other instances reach it."""
    host, _ = auth.parse_listen_address(settings.service)
    handlers = QueryRoutes(query_service, settings.recommendations.score)
    routes = [
        web.get(server.RECOMMENDATIONS_ROUTE, handlers.get_recommendations),
        web.get(server.USER_ROUTE, handlers.get_user),
        web.post(server.SESSION_ROUTE, handlers.post_recommendations),
        web.post(server.RANK_ROUTE, handlers.rank_pois),
        web.get(server.POI_ROUTE, handlers.get_poi_status),
        web.get(server.SIMILAR_POIS_ROUTE, handlers.get_similar_pois),
    ]
    async with server.serve_routes(
        routes,
        host,
        settings.service.worker_port,
        settings.service,
        port_flag="--worker-port",
        inner_middlewares=[_convert_query_errors],
    ) as (bound_host, port):
        yield server.format_url(_resolve_advertised_host(bound_host, settings), port)


class QueryRoutes:
    """Request handlers that read the worker's state through `query_service`."""

    def __init__(self, query_service: QueryService, is_scoring_enabled: bool) -> None:
        self._query_service, self._is_scoring_enabled = query_service, is_scoring_enabled
        self._uploads = UploadLimiter()

    async def get_recommendations(self, request: web.Request) -> web.Response:
        self._require_scoring()
        user = _get_merged_user(request) or queries.parse_path_id(request, "user")
        query = queries.parse_query(request, queries.RecommendationQuery)
        return self._build_response(self._query_service.get_recommendation(user, query.build_options()), query, user)

    async def post_recommendations(self, request: web.Request) -> web.Response:
        query = await self._read_query(request, queries.RecommendationRequest)
        user, history = (
            _get_merged_user(request) or query.parse_user(),
            self._query_service.parse_history(query.history),
        )
        return self._build_response(
            self._query_service.get_recommendation(user, query.build_options(), history), query, user
        )

    async def rank_pois(self, request: web.Request) -> web.Response:
        query = await self._read_query(request, queries.RankRequest)
        user, history = (
            _get_merged_user(request) or query.parse_user(),
            self._query_service.parse_history(query.history),
        )
        pois = [queries.parse_request_id(poi, "pois") for poi in query.pois]
        return self._build_response(
            self._query_service.rank_pois(user, pois, query.build_options(), history), query, user
        )

    async def get_poi_status(self, request: web.Request) -> web.Response:
        self._require_scoring()
        queries.parse_query(request, queries.EmptyQuery)
        if (poi_status := self._query_service.get_poi_status(queries.parse_path_id(request, "poi"))) is None:
            raise ApiError(404, "unknown POI")
        return build_json_response(poi_status)

    async def get_user(self, request: web.Request) -> web.Response:
        queries.parse_query(request, queries.EmptyQuery)
        user = _get_merged_user(request) or queries.parse_path_id(request, "user")
        if (user_state := self._query_service.get_user(user)) is None:
            raise ApiError(404, "no data is stored for this user")
        return build_json_response(user_state)

    async def get_similar_pois(self, request: web.Request) -> web.Response:
        self._require_scoring()
        poi, query = queries.parse_path_id(request, "poi"), queries.parse_query(request, queries.SimilarQuery)
        if (similar_pois := self._query_service.find_similar_pois(poi, query.top)) is None:
            raise ApiError(404, "unknown POI")
        return build_json_response({"poi": poi, "pois": similar_pois})

    async def _read_query(self, request: web.Request, body_type: type[queries.Query]) -> queries.Query:
        self._require_scoring()
        async with self._uploads.read_body(request) as body:
            return queries.parse_body(body, body_type)

    def _build_response(
        self, recommendation: dict[str, Any], query: queries.RecommendationQuery, user: str | None
    ) -> web.Response:
        if query.details:
            for scored_poi in recommendation["pois"]:
                scored_poi |= self._query_service.get_poi(scored_poi["poi"], user) or {}
        return build_json_response(recommendation)

    def _require_scoring(self) -> None:
        if not self._is_scoring_enabled:
            raise ApiError(404, "the service runs with --no-score and produces only trails")


@web.middleware
async def _convert_query_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InvalidQueryError as error:
        raise ApiError(400, str(error)) from None
    except QueryUnavailableError as error:
        headers = {"Retry-After": "1", server.MERGED_USER_HEADER: quote(error.user_id, safe="")}
        raise ApiError(503, "this worker does not currently own the user's partition", headers) from None


def _get_merged_user(request: web.Request) -> str:
    return unquote(request.headers.get(server.MERGED_USER_HEADER, ""))


def _resolve_advertised_host(bound_host: str, settings: Settings) -> str:
    """Return the host at which other instances can reach this worker.

    For a wildcard address, use the interface that routes to Kafka: the hostname often resolves to loopback.
    """
    if settings.service.advertise and not auth.is_loopback(bound_host):
        return settings.service.advertise.strip("[]")
    if bound_host not in ("0.0.0.0", "::"):
        return bound_host
    broker = urlsplit("//" + (settings.kafka.broker or LOCAL_BROKER).split(",")[0].strip())
    try:
        with socket.socket(socket.AF_INET6 if ":" in bound_host else socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
            udp_socket.connect((broker.hostname, broker.port or 9092))  # Selects a route; sends no packet.
            return str(udp_socket.getsockname()[0])
    except OSError as error:
        raise TrailcastError(f"cannot determine this machine's address ({error.strerror}); set --advertise") from None
