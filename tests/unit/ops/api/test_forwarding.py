"""Retries of forwarded requests, with a worker server in this process and a scripted assignment."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing

import pytest
from aiohttp import web
from yarl import URL

from tests.support.partition import NOW_MS, make_visit
from tests.support.partition_group import PartitionGroup
from trailcast.ops.api import forwarding, server
from trailcast.ops.api.responses import ServiceUnavailableError
from trailcast.ops.api.worker_routes import serve_queries
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin.partition_owners import WorkerAssignment
from trailcast.stream.kafka.client.errors import UnreachableError
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.schema.events import UserMerge
from trailcast.stream.serving.queries import QueryService

SETTINGS = build_settings({"partitions": 1})


def forward_requests(monkeypatch, owners, request_count=1):
    """Return each request's response or exception.

    Each fetch of the assignment takes the next of `owners`, and the last one repeats. An owner is "ready",
    "recovering", None during a rebalance, or an exception.
    """
    owners = list(owners)

    async def serve_query(request):
        if request.match_info["state"] == "recovering":
            raise ServiceUnavailableError("recovering")
        return web.Response(body=await request.read())

    async def run_scenario():
        routes = [web.post("/{state}/query", serve_query)]
        async with server.serve_routes(routes, "127.0.0.1", 0, SETTINGS.service, port_flag="--http") as address:

            def fetch_assignment(settings):
                if isinstance(owner := owners.pop(0) if len(owners) > 1 else owners[0], Exception):
                    raise owner
                url = f"{server.format_url(*address)}/{owner}"
                return WorkerAssignment([url], {0: url} if owner else {})

            monkeypatch.setattr(forwarding, "fetch_worker_assignment", fetch_assignment)
            async with aclosing(forwarding.Forwarder(SETTINGS)) as forwarder:
                calls = [forwarder.forward_request(URL("/query"), "u", b"%d" % index) for index in range(request_count)]
                return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(run_scenario())


def test_requests_are_retried_until_the_new_owner_is_ready(monkeypatch):
    responses = forward_requests(monkeypatch, ["recovering", None, "recovering", "ready"], request_count=20)
    assert [(response.status, int(response.body)) for response in responses] == [(200, index) for index in range(20)]


def test_query_follows_merges_across_workers(monkeypatch):
    first, second, last = "u1", "u2 / é", "u4"
    group = PartitionGroup(8).send_events(make_visit("v", NOW_MS, first), UserMerge(first, second))
    group.send_events(UserMerge(second, last))
    assert len({get_partition_index(user, 8) for user in (first, second, last)}) == 3

    async def run_scenario():
        async with AsyncExitStack() as stack:
            urls = {}
            for partition in group.partitions:
                query_service = QueryService(group.settings, {partition.index: partition}.get, None)
                urls[partition.index] = await stack.enter_async_context(serve_queries(group.settings, query_service))
            assignment = WorkerAssignment(list(urls.values()), urls)
            monkeypatch.setattr(forwarding, "fetch_worker_assignment", lambda settings: assignment)
            forwarder = await stack.enter_async_context(aclosing(forwarding.Forwarder(group.settings)))
            return await forwarder.forward_request(URL(f"/v1/users/{first}"), first)

    body = json.loads(asyncio.run(run_scenario()).body)
    assert (body["user"], body["latest"]["id"]) == (last, "v")
    assert QueryService(group.settings, group.partitions.__getitem__, None).get_user(first)["user"] == last


def test_requests_beyond_the_waiting_limit_are_rejected(monkeypatch):
    monkeypatch.setattr(forwarding, "MAX_WAITING_REQUESTS", 3)
    responses = forward_requests(monkeypatch, [None, "ready"], request_count=5)
    assert [response.status for response in responses] == [200, 200, 200, 503, 503]


@pytest.mark.parametrize(
    ("owner", "expected_cause"),
    [("recovering", "within 0.5 s"), (UnreachableError("no broker"), "Kafka is unreachable")],
)
def test_unavailable_owner_gives_503_with_the_cause(monkeypatch, owner, expected_cause):
    monkeypatch.setattr(forwarding, "REQUEST_TIMEOUT_SECONDS", 0.5)
    [error] = forward_requests(monkeypatch, [owner])
    assert (error.status, error.headers) == (503, {"Retry-After": "1"})
    assert expected_cause in str(error)
