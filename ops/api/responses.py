"""JSON responses, and the conversion of exceptions to them."""

import logging
from collections.abc import Mapping

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)


class ApiError(Exception):
    """An HTTP error response. Its JSON body has `message` under `error`, plus `extra_fields`."""

    def __init__(
        self, status: int, message: str, headers: Mapping[str, str] | None = None, **extra_fields: object
    ) -> None:
        super().__init__(message)
        self.status, self.headers, self.extra_fields = status, headers, extra_fields


class ServiceUnavailableError(ApiError):
    """A 503 response with a Retry-After header."""

    def __init__(self, reason: str) -> None:
        super().__init__(503, f"{reason}; try again shortly", {"Retry-After": "1"})


def build_json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


@web.middleware
async def convert_errors_to_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return build_json_response({"error": str(error), **error.extra_fields}, error.status, error.headers)
    except web.HTTPException as error:
        allow_header = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return build_json_response(
            {"error": f"{error.reason.lower()}; /openapi.json lists the routes"}, error.status, allow_header
        )
    except Exception:
        log.exception("%s %s failed", request.method, get_route_pattern(request))
        return build_json_response({"error": "internal error; see the service log"}, 500)


def get_route_pattern(request: web.Request) -> str:
    """Return the matched route's pattern, which unlike the path contains no user id."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else "unknown"
