"""Validation of the listen address, and authorization of requests for user data."""

import hmac
import ipaddress
import re
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from trailcast.errors import UsageError
from trailcast.ops.api.responses import ApiError, get_route_pattern
from trailcast.stream.settings import ServiceSettings

_ADDRESS_PATTERN = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:/]*)):(?P<port>\d{1,5})")
_READ_TOKEN_ROUTES = {"/v1/users/{user}/recommendations", "/v1/recommendations", "/v1/rank", "/v1/pois/{poi}/similar"}


def parse_listen_address(service: ServiceSettings) -> tuple[str, int]:
    """Return the host and port of `--http`. A non-loopback host requires an API token.

    >>> parse_listen_address(ServiceSettings(http="[::1]:80"))
    ('::1', 80)
    """
    match = _ADDRESS_PATTERN.fullmatch(service.http)
    if not match or int(match["port"]) > 65535:
        raise UsageError(f"--http must be HOST:PORT, such as 127.0.0.1:8080, got {service.http!r}")
    host = match["v6"] or match["name"] or "0.0.0.0"
    if not re.fullmatch(r"[!-~]*", service.api_token + service.api_read_token):
        raise UsageError("an API token must consist of ASCII letters, digits and punctuation, with no whitespace")
    if service.api_read_token and service.api_token in ("", service.api_read_token):
        raise UsageError("TRAILCAST_API_READ_TOKEN requires TRAILCAST_API_TOKEN, with a different value")
    if not service.api_token and not is_loopback(host):
        raise UsageError(
            f"--http {service.http} is not a loopback address, so the API requires a token: "
            "set TRAILCAST_API_TOKEN, for example to the output of `openssl rand -hex 32`"
        )
    return host, int(match["port"])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def create_auth_middleware(service: ServiceSettings) -> Middleware:
    """Require a token for `/v1/` routes. If none is set, allow only local clients and same-origin pages."""

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if get_route_pattern(request).startswith("/v1/"):
            _check_access(request, service)
        return await handler(request)

    return authorize_request


def is_authorized(request: web.Request, service: ServiceSettings) -> bool:
    """Return whether `request` would be allowed on the operator's routes under `/v1/`."""
    try:
        _check_access(request, service)
    except ApiError:
        return False
    return True


def _check_access(request: web.Request, service: ServiceSettings) -> None:
    if service.api_token:
        _check_token(request, service)
    else:
        _check_local_origin(request)


def _check_token(request: web.Request, service: ServiceSettings) -> None:
    scheme, _, provided_token = request.headers.get("Authorization", "").partition(" ")

    def is_provided(token: str) -> bool:
        is_equal = hmac.compare_digest(provided_token.strip().encode(errors="replace"), token.encode())
        return is_equal and bool(token) and scheme.lower() == "bearer"

    if is_provided(service.api_token):
        return
    if not is_provided(service.api_read_token):
        raise ApiError(401, "send the API token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})
    if get_route_pattern(request) not in _READ_TOKEN_ROUTES:
        raise ApiError(403, "the read-only token allows only recommendations, ranking and similar POIs")


def _check_local_origin(request: web.Request) -> None:
    """Reject browser requests that reach loopback by DNS rebinding (Host) or cross-origin (Origin, Sec-Fetch-Site)."""
    try:
        host = urlsplit(f"//{request.host}").hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise ApiError(403, "without an API token, the Host header must be localhost or a loopback address")
    origin = request.headers.get("Origin")
    fetch_site = request.headers.get("Sec-Fetch-Site")
    if origin not in (None, f"http://{request.host}") or fetch_site in ("cross-site", "same-site"):
        raise ApiError(403, "without an API token, cross-origin requests are rejected")
