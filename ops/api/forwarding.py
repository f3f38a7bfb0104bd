"""Forwards a request to the worker that owns its state. Workers never forward, but may name another user."""

import asyncio
import random
import time
from functools import partial
from urllib.parse import quote, unquote

import aiohttp
from aiohttp import web
from yarl import URL

from trailcast.ops.api.background_fetch import BackgroundFetch
from trailcast.ops.api.responses import ServiceUnavailableError
from trailcast.ops.api.server import MERGED_USER_HEADER, REQUEST_TIMEOUT_SECONDS
from trailcast.stream.kafka.admin.partition_owners import fetch_worker_assignment
from trailcast.stream.kafka.client.errors import UnreachableError
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.settings import Settings

MAX_WAITING_REQUESTS = 1000
_WORKER_TIMEOUT = aiohttp.ClientTimeout(total=5, sock_connect=1)
"""A deleted pod's address drops packets, so connecting has a short timeout of its own."""
_RETRY_INTERVAL_SECONDS = 0.2
_MAX_RETRY_INTERVAL_SECONDS = 1
_ASSIGNMENT_MAX_AGE_SECONDS = 30
"""Requests that any worker can serve do not fail when a worker joins, so they need a periodic refresh to find it."""


class Forwarder:
    """An HTTP client for the workers' query servers. All forwarded requests are reads, so they can be repeated."""

    def __init__(self, settings: Settings) -> None:
        token = settings.service.api_token
        self._partition_count = settings.windows.partitions
        self._assignment = BackgroundFetch(partial(fetch_worker_assignment, settings.kafka), _RETRY_INTERVAL_SECONDS)
        self._waiting_count = 0
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=100),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            timeout=_WORKER_TIMEOUT,
        )

    async def aclose(self) -> None:
        self._assignment.close()
        await self._session.close()

    async def forward_request(self, relative_url: URL, user: str | None, body: bytes | None = None) -> web.Response:
        """Return the response of the worker that owns `user`, or of any worker if `user` is None.

        The method is POST if there is a `body`. While the partition moves between workers, retry for up to
        `REQUEST_TIMEOUT_SECONDS`. If `user` was merged, follow the merge to the worker of the other user.
        """
        headers: dict[str, str] = {}
        queried_users = {user}
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                while True:
                    worker_url = self._select_worker_url(user)
                    result = await self._query_worker(worker_url, relative_url, body, headers) if worker_url else None
                    if isinstance(result, web.Response):
                        return result
                    if result:
                        user, headers = result, {MERGED_USER_HEADER: quote(result, safe="")}
                    if user in queried_users:
                        await self._wait_for_assignment()
                    queried_users.add(user)
        except TimeoutError:
            raise ServiceUnavailableError(
                f"no worker served the request within {REQUEST_TIMEOUT_SECONDS} s: "
                "its owner is starting, recovering or unreachable"
            ) from None

    async def _query_worker(
        self, worker_url: str, relative_url: URL, body: bytes | None, headers: dict[str, str]
    ) -> web.Response | str | None:
        """Return the worker's response. After a 503, return the user whose partition it lacks, if it names one."""
        try:
            method, url = "GET" if body is None else "POST", URL(worker_url + relative_url.raw_path_qs, encoded=True)
            async with self._session.request(
                method, url, data=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status == 503:
                    return unquote(response.headers.get(MERGED_USER_HEADER, ""))
                return web.Response(body=await response.read(), status=response.status, content_type="application/json")
        except (aiohttp.ClientError, TimeoutError):
            return None

    def _select_worker_url(self, user: str | None) -> str | None:
        if time.monotonic() > self._assignment.end_time + _ASSIGNMENT_MAX_AGE_SECONDS:
            self._assignment.start_refresh()
        if not (assignment := self._assignment.value) or not assignment.worker_urls:
            return None
        if user is None:
            return random.choice(assignment.worker_urls)
        return assignment.urls_by_partition.get(get_partition_index(user, self._partition_count))

    async def _wait_for_assignment(self) -> None:
        """Wait for the next refresh of the assignment, which all waiting requests share."""
        if self._waiting_count >= MAX_WAITING_REQUESTS:
            raise ServiceUnavailableError(f"{MAX_WAITING_REQUESTS} requests are already waiting for a worker")
        self._waiting_count += 1
        try:
            completed, _ = await asyncio.wait([self._assignment.start_refresh()], timeout=_MAX_RETRY_INTERVAL_SECONDS)
        finally:
            self._waiting_count -= 1
        if completed and isinstance(self._assignment.error, UnreachableError):
            raise ServiceUnavailableError("Kafka is unreachable, so the worker cannot be found")
