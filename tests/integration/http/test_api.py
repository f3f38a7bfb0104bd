"""The HTTP API of the running service."""

import gzip
import json
import math
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import jsonschema
import psutil
import pytest

from tests.support.http import (
    AUTH_HEADERS,
    EVENTS,
    PUBLISHED_EVENT_COUNT,
    USER,
    build_user_path,
    make_visit,
    post_events_and_wait,
    send_request,
)
from tests.support.service import create_service, publish_events, read_json_values, read_latest_recommendations
from trailcast.ops.api.server import MAX_BODY_BYTES
from trailcast.stream.schema.events import encode_event

RECOMMENDATIONS_PATH = f"{build_user_path(USER)}/recommendations"
VISITS_BY_POI = {event.poi: event for event in EVENTS}


def get_poi_ids(service, path):
    response = send_request(service, path)
    assert response.status == 200, response.body
    return [scored_poi["poi"] for scored_poi in response.body["pois"]]


def get_public_pois():
    visitors = defaultdict(set)
    for event in EVENTS[:PUBLISHED_EVENT_COUNT]:
        visitors[event.poi].add(event.user)
    return {poi for poi, users in visitors.items() if len(users) >= 5}


def test_recommendation_matches_topic_record(service):
    recommendation, published = (
        send_request(service, RECOMMENDATIONS_PATH).body,
        read_latest_recommendations(service)[USER],
    )
    assert recommendation.keys() == published.keys()
    assert (recommendation["after"], recommendation["time"], len(recommendation["pois"])) == (
        published["after"],
        published["time"],
        10,
    )


def test_unknown_user_gets_public_pois(service):
    assert send_request(service, "/v1/users/nobody").status == 404
    popular = get_poi_ids(service, "/v1/users/nobody/recommendations")
    assert len(popular) == 10
    assert set(popular) <= get_public_pois()


def test_filters_apply_before_top_k(service):
    top_pois = get_poi_ids(service, f"{RECOMMENDATIONS_PATH}?top=6&at=&category=&exclude=&new=&near=&radius=")
    remaining_pois = get_poi_ids(
        service, f"{RECOMMENDATIONS_PATH}?top=6&exclude={top_pois[0]},{top_pois[1]}&exclude={top_pois[2]}"
    )
    assert len(remaining_pois) == 6
    assert not set(remaining_pois) & set(top_pois[:3])

    unvisited_pois = get_poi_ids(service, f"{RECOMMENDATIONS_PATH}?new=true")
    assert len(unvisited_pois) == 10
    assert not set(unvisited_pois) & set(send_request(service, build_user_path(USER)).body["places"])

    [category] = VISITS_BY_POI[unvisited_pois[0]].poi_categories
    category_pois = get_poi_ids(service, f"{RECOMMENDATIONS_PATH}?top=100&category={quote(category.upper())}")
    assert set(category_pois) >= {poi for poi in get_public_pois() if category in VISITS_BY_POI[poi].poi_categories}
    assert {VISITS_BY_POI[poi].poi_categories for poi in category_pois} == {(category,)}

    center = VISITS_BY_POI[unvisited_pois[0]]
    nearby = send_request(
        service, f"{RECOMMENDATIONS_PATH}?near={center.lat},{center.lon}&radius=700&details=true"
    ).body["pois"]
    assert center.poi in [poi["poi"] for poi in nearby]
    for poi in nearby:
        east_degrees = (poi["lon"] - center.lon) * math.cos(math.radians(center.lat))
        assert math.hypot(east_degrees, poi["lat"] - center.lat) * 111_195 < 705


def test_at_sets_prediction_time_and_accepts_unescaped_plus(service):
    def get_recommendations():
        prediction_times = ("2024-01-20T08:00:00%2B02:00", "2024-01-20T08:00:00+02:00", "2024-01-20T22:00:00%2B02:00")
        recommendations = [
            send_request(service, f"{RECOMMENDATIONS_PATH}?at={prediction_time}").body
            for prediction_time in prediction_times
        ]
        return len({recommendation["model"] for recommendation in recommendations}) == 1 and recommendations

    morning, unescaped, night = service.wait_until(get_recommendations, "three recommendations from the same model")
    assert morning == unescaped != night


def test_rank_returns_exactly_the_requested_pois(service):
    top_poi = get_poi_ids(service, RECOMMENDATIONS_PATH)[0]
    response = send_request(
        service, "/v1/rank", "POST", {"user": USER, "pois": ["nowhere", 7, top_poi], "explain": True}
    )
    first, *others = response.body["pois"]
    assert (first["poi"], {poi["poi"] for poi in others}) == (top_poi, {"nowhere", "7"})
    assert sum(poi["score"] for poi in response.body["pois"]) == pytest.approx(1)
    assert first["reasons"]


def test_session_gets_recommendation_and_is_not_stored(service):
    history = [{"poi": "session-only", "time": f"2024-01-1{day}T12:00:00+01:00"} for day in range(3)]
    poi = VISITS_BY_POI[min(get_public_pois())]
    history += [{"poi": poi.poi, "time": f"2024-01-13T{hour}:00:00+01:00"} for hour in range(10, 20)]
    fields = {"history": history, "top": 3, "position": [poi.lat, poi.lon], "details": True}
    recommendation = send_request(service, "/v1/recommendations", "POST", fields).body
    assert (recommendation["time"], len(recommendation["pois"])) == (history[-1]["time"], 3)
    # The order depends on a model that is still training, so filters show that the session's visits are used.
    fields |= {"near": [poi.lat, poi.lon], "radius": 5}
    (nearby,) = send_request(service, "/v1/recommendations", "POST", fields).body["pois"]
    assert (nearby["poi"], nearby["lat"]) == (poi.poi, pytest.approx(poi.lat))
    assert send_request(service, "/v1/recommendations", "POST", fields | {"new": True}).body["pois"] == []
    ranking = send_request(service, "/v1/rank", "POST", {"history": history, "pois": ["nowhere", poi.poi]}).body
    assert (ranking["time"], {scored["poi"] for scored in ranking["pois"]}) == (
        history[-1]["time"],
        {"nowhere", poi.poi},
    )
    assert send_request(service, "/v1/pois/session-only").status == 404


@pytest.mark.parametrize(
    ("path", "fields", "expected_fragment"),
    [
        ("/v1/rank", {"user": "u"}, "pois"),
        ("/v1/rank", {"user": "u", "pois": ["p"] * 1001}, "1000"),
        ("/v1/rank", {"user": "u", "pois": ["p"], "new": True}, "new"),
        ("/v1/recommendations", {"user": "u", "history": [make_visit("u", "p")]}, "not both"),
        ("/v1/recommendations", {"history": [{"poi": "p"}]}, "time"),
        ("/v1/recommendations", {"catgory": "Bar"}, "catgory"),
        ("/v1/recommendations", b"{", "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_field_is_named_in_error(service, path, fields, expected_fragment):
    response = send_request(service, path, "POST", fields)
    assert response.status == 400
    assert expected_fragment in response.body["error"]


def test_declared_pois_have_status_and_match_business_filters(site):
    def get_response(path):
        return send_request(site, path, **AUTH_HEADERS)

    def find_pois(query):
        return {poi["poi"] for poi in get_response(f"/v1/users/nobody/recommendations?{query}").body["pois"]}

    public = {"type": "poi", "visibility": "public", "lat": 48.1, "lon": 11.5}
    events = [
        public | {"poi": "day", "poi_categories": ["Cafe"], "tags": ["wifi", "acme"], "opening_hours": "08:00-18:00"},
        public | {"poi": "night", "poi_categories": ["Bar"], "tags": ["wifi"], "opening_hours": "18:00-24:00"},
        make_visit("resident", "flat", poi_categories=["Condo"]),
    ]
    post_events_and_wait(site, events, **AUTH_HEADERS)
    site.wait_until(lambda: all(get_response(f"/v1/pois/{event['poi']}").status == 200 for event in events), "the POIs")
    statuses = [get_response(f"/v1/pois/{poi}").body for poi in ("day", "flat")]
    assert [(status["visibility"], status["rule"], status["visitors"]) for status in statuses] == [
        ("public", "declared_public", 0),
        ("private", "private_category", 1),
    ]
    assert find_pois("category=cafe&category=bar&category=condo") == {"day", "night"}
    assert find_pois("tag=wifi&tag=acme") == {"day"}
    assert find_pois("tag=wifi&open=true&at=2024-01-10T20:00:00%2B01:00") == {"night"}


def test_similar_pois_are_public(service):
    poi = min(get_public_pois())
    path = f"/v1/pois/{poi}/similar?top=5"
    nearest = service.wait_until(lambda: get_poi_ids(service, path), "a model that has trained on the POI")
    assert len(nearest) == 5
    assert set(nearest) <= get_public_pois() - {poi}
    assert send_request(service, "/v1/pois/nowhere/similar").status == 404


@pytest.mark.parametrize(
    ("path", "expected_fragment"),
    [
        (f"{RECOMMENDATIONS_PATH}?top=0", "top"),
        (f"{RECOMMENDATIONS_PATH}?top=1&top=2", "top"),
        (f"{RECOMMENDATIONS_PATH}?new=perhaps", "new"),
        (f"{RECOMMENDATIONS_PATH}?at=soon", "at"),
        (f"{RECOMMENDATIONS_PATH}?near=nan,3", "near"),
        (f"{RECOMMENDATIONS_PATH}?near=1,2&radius=nan", "radius"),
        (f"{RECOMMENDATIONS_PATH}?position=91,0", "position"),
        (f"{RECOMMENDATIONS_PATH}?radius=50", "near"),
        (f"{RECOMMENDATIONS_PATH}?catgory=Bar", "catgory"),
        ("/v1/users/%ff", "UTF-8"),
        ("/v1/users/" + "u" * 257, "256"),
    ],
    ids=lambda text: text[-20:],
)
def test_invalid_parameter_is_named_in_error(service, path, expected_fragment):
    response = send_request(service, path)
    assert response.status == 400
    assert expected_fragment in response.body["error"]


@pytest.mark.parametrize("user", ["007", "a/b?c#d", "100%2F {é} +", "..", "a\nb"])
def test_special_user_id_can_be_posted_read_and_erased(service, user):
    user_state = post_events_and_wait(service, [make_visit(user, "first", 9), make_visit(user, "second", 10)])
    assert (user_state["user"], [visit["poi"] for visit in user_state["open_visits"] or user_state["visits"]]) == (
        user,
        ["first", "second"],
    )
    assert send_request(service, f"{build_user_path(user)}/recommendations").body["user"] == user
    assert send_request(service, build_user_path(user), "DELETE").status == 202
    service.wait_until(lambda: send_request(service, build_user_path(user)).status == 404, "the erasure")


def test_invalid_event_rejects_entire_request(service):
    response = send_request(
        service, "/v1/events", "POST", [make_visit("batch-user", "a"), {"user": "batch-user", "poi": "b"}, 7]
    )
    assert response.status == 400
    assert [(rejected["index"], rejected["field"]) for rejected in response.body["refused"]] == [(1, "time"), (2, None)]
    assert len(post_events_and_wait(service, [make_visit("batch-user", "c", 13)])["visits"]) == 1


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b'\xef\xbb\xbf {"type": "poi", "poi": "one"}\r\n', {}, 202),
        (gzip.compress(b"[]"), {"Content_Encoding": "gzip"}, 202),
        (b"not gzip", {"Content_Encoding": "gzip"}, 400),
        (b"", {}, 400),
        (b'{"user": "\xff", "poi": "p", "time": 0}', {}, 400),
        (b"[" * 100_000, {}, 400),
        (b'{"user": "u", "poi": "p", "time": "2099-01-01T00:00:00Z"}', {}, 400),
        (b" " * (MAX_BODY_BYTES + 1), {}, 413),
        (gzip.compress(b" " * 50 * MAX_BODY_BYTES), {"Content_Encoding": "gzip"}, 413),
    ],
    ids=["one event", "gzip", "bad gzip", "empty", "bad UTF-8", "deep", "future", "large", "large after decompression"],
)
def test_request_body_validation(service, body, headers, status):
    assert send_request(service, "/v1/events", "POST", body, **headers).status == status


def test_topic_records_match_schemas(service):
    publish_events(service, [b"not JSON"])
    service.wait_until(lambda: read_json_values(service, "rejected"), "a rejected record")
    assert send_request(service, build_user_path("announced"), "DELETE").status == 202
    service.wait_until(lambda: read_json_values(service, "corrections"), "a correction")
    for topic in ("recommendations", "trails", "rejected", "corrections"):
        schema, records = send_request(service, f"/schemas/{topic}.json").body, read_json_values(service, topic)[-200:]
        jsonschema.Draft202012Validator.check_schema(schema)
        assert records
        assert not [
            error for record in records for error in jsonschema.Draft202012Validator(schema).iter_errors(record)
        ]
    event_validator = jsonschema.Draft202012Validator(send_request(service, "/schemas/events.json").body)
    assert event_validator.is_valid(json.loads(encode_event(EVENTS[0])))
    assert event_validator.is_valid({"type": "forget", "user": 7})
    assert not event_validator.is_valid({"user": "u1", "poi": "p9"})
    start, stop = "2024-01-10T09:00:00+01:00", "2024-01-10T10:00:00+01:00"
    events = [
        make_visit("schema-user", "schema-poi", 9, end=stop),
        {"type": "departure", "user": "schema-user", "time": stop},
        {"user": "schema-user", "time": stop, "lat": 37.77, "lon": -122.42, "accuracy": 20},
        {"type": "poi", "poi": "schema-poi", "visibility": "private", "opening_hours": "24/7", "radius": 40},
        {"type": "poi", "poi": "schema-poi", "deleted": True},
        {"type": "retract", "user": "schema-user", "ids": ["v17"]},
        {"type": "retract", "user": "schema-user", "from": start, "to": stop},
        {"type": "merge", "user": "schema-user", "into": "schema-user-2"},
        {"type": "merge", "poi": "schema-poi", "into": "schema-poi-2"},
    ]
    assert all(map(event_validator.is_valid, events))
    assert send_request(service, "/v1/events", "POST", events).status == 202


def test_instance_without_worker_forwards_queries(service, broker, tmp_path):
    with create_service(broker.address, service.settings.kafka.prefix, tmp_path, ["intake"]) as intake_instance:
        for user in {event.user for event in EVENTS[:100]}:
            assert send_request(intake_instance, build_user_path(user)).body["user"] == user


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_worker_does_not_load_pytorch(service):
    def get_loaded_libraries(role):
        [child] = [child for child in psutil.Process(service.process.pid).children() if role in child.cmdline()]
        return {Path(region.path).name for region in child.memory_maps()}

    assert send_request(service, RECOMMENDATIONS_PATH).body["model"] > 0
    assert "libtorch_cpu.so" in get_loaded_libraries("learner") - get_loaded_libraries("worker")


def test_api_conforms_to_openapi_document(service, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{service.url}/openapi.json",
        f"--checks={checks}",
    ]
    command += ["--seed=1", "--max-examples=25", "--phases=coverage,fuzzing", "--suppress-health-check=all"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert service.get_metric("trailcast_role_restarts_total") == 0
