"""Authorization of the API, and its responses while user data is unavailable."""

import socket
import subprocess
import sys
from http.client import HTTPConnection

import psutil
import pytest

from tests.support.http import (
    AUTH_HEADERS,
    READ_TOKEN,
    TOKEN,
    USER,
    build_user_path,
    get_http_port,
    make_visit,
    post_events_and_wait,
    send_request,
)
from tests.support.service import create_service
from trailcast.errors import UsageError
from trailcast.ops.api import auth
from trailcast.ops.broker import find_free_port
from trailcast.stream.kafka.admin.partition_owners import fetch_worker_assignment
from trailcast.stream.settings import ServiceSettings

READ_ROUTES = [
    ("GET", "/v1/users/u/recommendations"),
    ("GET", "/v1/pois/p/similar"),
    ("POST", "/v1/recommendations"),
    ("POST", "/v1/rank"),
]
OPERATOR_ROUTES = [("GET", "/v1/users/u"), ("DELETE", "/v1/users/u"), ("GET", "/v1/pois/p"), ("POST", "/v1/events")]
PROTECTED_ROUTES = READ_ROUTES + OPERATOR_ROUTES


def test_non_loopback_address_requires_token(broker, tmp_path):
    command = [
        sys.executable,
        "-m",
        "trailcast.ops",
        "run",
        f"--broker={broker.address}",
        f"--http=0.0.0.0:{find_free_port()}",
    ]
    result = subprocess.run([*command, f"--data-dir={tmp_path}"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "TRAILCAST_API_TOKEN" in result.stderr


@pytest.mark.parametrize("http", [":80", "[::]:80", "localhost.example:80", "8080", "127.0.0.1", "127.0.0.1:99999"])
def test_unsafe_or_malformed_address_is_rejected(http):
    with pytest.raises(UsageError, match="--http"):
        auth.parse_listen_address(ServiceSettings(http=http))


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"]
)
def test_invalid_token_returns_401(site, authorization):
    for method, path in PROTECTED_ROUTES:
        assert send_request(site, path, method, Authorization=authorization).status == 401


def test_read_token_allows_only_recommendations_ranking_and_similar_pois(site):
    bodies = {"/v1/recommendations": {}, "/v1/rank": {"user": "u", "pois": ["p"]}, "/v1/events": make_visit("u", "p")}
    statuses = [
        send_request(site, path, method, bodies.get(path), Authorization=f"Bearer {READ_TOKEN}").status
        for method, path in PROTECTED_ROUTES
    ]
    assert statuses == [200, 404, 200, 200] + [403] * len(OPERATOR_ROUTES)


@pytest.mark.parametrize("api_token", ["", READ_TOKEN])
def test_read_token_requires_a_different_api_token(api_token):
    with pytest.raises(UsageError, match="TRAILCAST_API_READ_TOKEN"):
        auth.parse_listen_address(ServiceSettings(api_token=api_token, api_read_token=READ_TOKEN))


def test_token_is_required_only_for_data_routes(site):
    assert (
        post_events_and_wait(site, [make_visit("protected-user", "cafe")], **AUTH_HEADERS)["user"] == "protected-user"
    )
    for path in ("/", "/status.json", "/metrics", "/healthz", "/readyz", "/openapi.json"):
        response = send_request(site, path)
        assert response.status == 200
        assert "protected-user" not in str(response.body)
        assert TOKEN not in str(response.body)
        assert READ_TOKEN not in str(response.body)


def test_status_has_addresses_and_rejections_only_for_authorized_requests(site, service):
    for instance, headers in ((site, AUTH_HEADERS), (service, {})):
        assert send_request(instance, "/v1/events", "POST", {"user": "u"}, **headers).status == 400
        status = send_request(instance, "/status.json", **headers).body
        assert status["broker"] == instance.settings.kafka.broker and status["rejections"]
    for instance, headers in (
        (site, {}),
        (site, {"Authorization": f"Bearer {READ_TOKEN}"}),
        (service, {"Host": "rebound.example"}),
    ):
        status = send_request(instance, "/status.json", **headers).body
        assert instance.settings.kafka.broker not in str(status) and status["rejections"] == []


def test_worker_port_enforces_authorization(site, service):
    for instance, headers, status in (
        (site, {}, 401),
        (site, {"Authorization": f"Bearer {READ_TOKEN}"}, 403),
        (service, {"Host": "rebound.example"}, 403),
    ):
        worker = HTTPConnection(fetch_worker_assignment(instance.settings.kafka).worker_urls[0].removeprefix("http://"))
        worker.request("GET", "/v1/users/u", headers=headers)
        assert worker.getresponse().status == status
        worker.close()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
    ],
    ids=str,
)
def test_cross_origin_request_without_token_returns_403(service, headers):
    for method, path in PROTECTED_ROUTES:
        assert send_request(service, path, method, **headers).status == 403


def test_same_origin_request_needs_no_token(service):
    host = f"localhost:{get_http_port(service)}"
    assert send_request(service, build_user_path(USER), Host=host, Origin=f"http://{host}").status == 200


def test_request_waits_for_recovering_worker(site):
    visit = make_visit("recovered-user", "cafe")
    post_events_and_wait(site, [visit], **AUTH_HEADERS)
    [worker] = [child for child in psutil.Process(site.process.pid).children() if "worker" in child.cmdline()]
    worker.kill()

    def get_available_response():
        response = send_request(site, "/v1/users/recovered-user/recommendations", **AUTH_HEADERS)
        if response.status == 503:  # The restart took longer than the request's timeout.
            assert response.headers["Retry-After"] == "1"
        return response.status != 503 and response

    assert site.wait_until(get_available_response, "the worker to recover").body["time"] == visit["time"]
    site.wait_until(site.is_ready, "the service to be ready")


def test_instance_is_alive_but_not_ready_without_kafka(tmp_path):
    with socket.socket() as unreachable_broker:
        unreachable_broker.bind(("127.0.0.1", 0))
        instance = create_service(f"127.0.0.1:{unreachable_broker.getsockname()[1]}", "away.", tmp_path).start(
            wait=False
        )
        try:
            instance.wait_until(lambda: instance.get("/healthz")[0] == 200, "the server")
            readiness = send_request(instance, "/readyz")
            assert (readiness.status, list(readiness.body["problems"])) == (503, ["kafka"])
            for path in ("/readyz", "/status.json"):
                body = send_request(instance, path, Host="rebound.example").body
                assert instance.settings.kafka.broker not in str(body)
            assert send_request(instance, "/v1/events", "POST", make_visit("u", "p")).status == 503
            assert send_request(instance, "/v1/users/u").status == 503
        finally:
            instance.kill()
