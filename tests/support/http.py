"""HTTP client helpers and simulated events for the API, page and monitoring tests."""

import itertools
import json
import os
import shutil
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pytest

from trailcast.stream.simulator import City, simulate_events

ROOT = Path(__file__).parents[2]
TOKEN = "a-long-test-token"
READ_TOKEN = "a-long-read-token"
AUTH_HEADERS = {"Authorization": f"Bearer {TOKEN}"}
MARKUP = "</script><img src=x onerror=alert(1)><b id=injected>"
EVENTS = list(itertools.chain.from_iterable(simulate_events(City(users=60, days=16, places=100, app_events=False))))
PUBLISHED_EVENT_COUNT = len(EVENTS) * 3 // 4
USER = EVENTS[0].user


class HttpResponse(NamedTuple):
    status: int
    body: Any
    headers: Any


def require_program(name):
    """Return the path of program `name`. If it is missing, fail in CI and skip elsewhere."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def get_http_port(service):
    return int(service.settings.service.http.rpartition(":")[2])


def send_request(service, path, method="GET", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", get_http_port(service), timeout=30)
    try:
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(method, path, data, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        is_json = response.headers.get_content_type() == "application/json"
        return HttpResponse(response.status, json.load(response) if is_json else response.read(), response.headers)
    finally:
        connection.close()


def build_user_path(user):
    return f"/v1/users/{quote(user, safe='')}"


def make_visit(user, poi, hour=12, **extra_fields):
    return {"user": user, "poi": poi, "time": f"2024-01-10T{hour:02}:00:00+01:00", **extra_fields}


def post_events_and_wait(service, events, **headers):
    """Post `events`, wait until the last one is its user's latest visit, and return that user's state."""
    assert send_request(service, "/v1/events", "POST", events, **headers)[:2] == (202, {"accepted": len(events)})

    def get_updated_user():
        body = send_request(service, build_user_path(events[-1]["user"]), **headers).body
        return (body.get("latest") or {}).get("time") == events[-1]["time"] and body

    return service.wait_until(get_updated_user, "the visit to be applied", 60)
