"""The limits on request bodies, on a server in this process."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web

from trailcast.ops.api import server, uploads
from trailcast.stream.settings import ServiceSettings


@asynccontextmanager
async def serve_uploads():
    """Yield a function that starts an upload of `declared_bytes`, sends `body`, and returns the connection's reader."""
    limiter, writers = uploads.UploadLimiter(), []

    async def count_bytes(request):
        async with limiter.read_body(request) as body:
            return web.Response(text=str(len(body)))

    async def start_upload(declared_bytes, body=b"", header_end=b"\r\n"):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        writer.write(
            b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % declared_bytes + header_end + body
        )
        return reader

    routes = [web.post("/", count_bytes)]
    async with server.serve_routes(routes, "127.0.0.1", 0, ServiceSettings(), port_flag="--http") as address:
        yield start_upload
        for writer in writers:
            writer.close()


async def read_status(reader):
    return int((await reader.readline()).split()[1])


def test_held_uploads_are_capped_and_time_out(monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 2)

    async def hold_uploads():
        async with serve_uploads() as start_upload:
            readers = [await start_upload(server.MAX_BODY_BYTES, b"[") for _ in range(100)]
            statuses = Counter([await read_status(reader) for reader in readers])
            return statuses, await read_status(await start_upload(2, b"[]"))

    assert asyncio.run(hold_uploads()) == ({408: 64, 503: 36}, 200)


def test_small_uploads_have_a_higher_cap():
    async def send_uploads():
        async with serve_uploads() as start_upload:
            for _ in range(100):
                await start_upload(200, b"[")
            return await read_status(await start_upload(2, b"[]"))

    assert asyncio.run(send_uploads()) == 200


def test_oversized_upload_is_rejected_before_its_body_is_sent():
    async def declare_upload():
        async with serve_uploads() as start_upload:
            return await (await start_upload(5 * 10**9)).readuntil(b"}")

    response = asyncio.run(declare_upload())
    assert response.startswith(b"HTTP/1.1 413")
    assert b"%d bytes" % server.MAX_BODY_BYTES in response


def test_connection_with_incomplete_headers_is_closed(monkeypatch):
    monkeypatch.setattr(server, "_IDLE_TIMEOUT_SECONDS", 0.1)

    async def hold_headers():
        async with serve_uploads() as start_upload, asyncio.timeout(30):
            return await (await start_upload(2, header_end=b"")).read()

    assert asyncio.run(hold_headers()) == b""
