"""The aiohttp server setup and route patterns shared by the gateway and the workers."""

import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Middleware

from trailcast.errors import TrailcastError
from trailcast.ops.api import auth
from trailcast.ops.api.responses import convert_errors_to_json
from trailcast.stream.settings import ServiceSettings

MAX_BODY_BYTES = 1 << 20
MAX_URL_BYTES = 32_768
REQUEST_TIMEOUT_SECONDS = 15
"""How long a request waits for a worker. A server that stops waits as long for its pending requests."""
_IDLE_TIMEOUT_SECONDS = 75
"""Closes a connection that has no complete request headers. It exceeds the 60 s that is usual in load balancers."""
_LINGER_SECONDS = 2
"""How long the rest of a rejected upload is discarded, so that its sender can read the response."""

# aiohttp's default pattern for a path variable does not match braces.
USER_ROUTE = "/v1/users/{user:[^/]+}"
RECOMMENDATIONS_ROUTE = USER_ROUTE + "/recommendations"
POI_ROUTE = "/v1/pois/{poi:[^/]+}"
SIMILAR_POIS_ROUTE = POI_ROUTE + "/similar"
SESSION_ROUTE = "/v1/recommendations"
RANK_ROUTE = "/v1/rank"
MERGED_USER_HEADER = "Trailcast-Merged-User"
"""Between a gateway and a worker: the percent-encoded id of the user that the request's user was merged into."""

# aiohttp logs malformed requests verbatim, and they may contain a user id or the token.
_PROTOCOL_LOG = logging.getLogger(f"{__name__}.protocol")
_PROTOCOL_LOG.setLevel(logging.CRITICAL)


@asynccontextmanager
async def serve_routes(
    routes: Iterable[web.RouteDef],
    host: str,
    port: int,
    service: ServiceSettings,
    *,
    port_flag: str,
    outer_middlewares: Iterable[Middleware] = (),
    inner_middlewares: Iterable[Middleware] = (),
) -> AsyncIterator[tuple[str, int]]:
    """Serve `routes` and yield the bound host and port. `port_flag` names the setting of `port` in errors.

    `outer_middlewares` wrap error conversion and authorization; `inner_middlewares` run after authorization.
    """
    middlewares = [*outer_middlewares, convert_errors_to_json, auth.create_auth_middleware(service), *inner_middlewares]
    app = web.Application(middlewares=middlewares)
    app.add_routes(routes)
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=_PROTOCOL_LOG,
        max_line_size=MAX_URL_BYTES,
        read_bufsize=2**16,
        keepalive_timeout=_IDLE_TIMEOUT_SECONDS,
        lingering_time=_LINGER_SECONDS,
        shutdown_timeout=REQUEST_TIMEOUT_SECONDS,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise TrailcastError(f"cannot listen on {host}:{port}: {reason}; pass another {port_flag}") from None
        yield runner.addresses[0][:2]
    finally:
        await runner.cleanup()


def format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff", "Server": "trailcast"})
