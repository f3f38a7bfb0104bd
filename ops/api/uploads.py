"""Request bodies, with limits on their size, their upload time and the memory that concurrent ones occupy."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from trailcast.ops.api.responses import ApiError, ServiceUnavailableError
from trailcast.ops.api.server import MAX_BODY_BYTES

UPLOAD_TIMEOUT_SECONDS = 10
MAX_RESERVED_BYTES = 64 * MAX_BODY_BYTES
MIN_RESERVED_BYTES = 2**16
"""Covers a connection's buffers, so that the number of small concurrent requests is bounded too."""


class UploadLimiter:
    """Admits requests while their bodies fit in `MAX_RESERVED_BYTES`."""

    def __init__(self) -> None:
        self._reserved_bytes = 0

    @asynccontextmanager
    async def read_body(self, request: web.Request) -> AsyncIterator[bytes]:
        """Yield the decompressed body without a byte order mark. Its memory is reserved until the block ends."""
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise _build_size_error()
        if request.content_length is None or "Content-Encoding" in request.headers:
            byte_count = MAX_BODY_BYTES
        else:
            byte_count = max(request.content_length, MIN_RESERVED_BYTES)
        if self._reserved_bytes + byte_count > MAX_RESERVED_BYTES:
            raise ServiceUnavailableError(f"concurrent uploads have reached the limit of {MAX_RESERVED_BYTES} bytes")
        self._reserved_bytes += byte_count
        try:
            yield (await _receive_body(request)).removeprefix(codecs.BOM_UTF8)
        finally:
            self._reserved_bytes -= byte_count


async def _receive_body(request: web.Request) -> bytes:
    # `request.read` would keep the body for as long as the connection is idle.
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _build_size_error()
    except TimeoutError:
        raise ApiError(408, f"the body was not received within {UPLOAD_TIMEOUT_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise ApiError(400, "the body is truncated or does not match its Content-Encoding") from None
    return bytes(body)


def _build_size_error() -> ApiError:
    return ApiError(413, f"the body exceeds {MAX_BODY_BYTES} bytes; send fewer events per request")
