"""The current code continues from, and reproduces, what the release in `tests/fixtures/v1` wrote."""

import json

import pytest

import trailcast
from tests.support.fixtures import (
    V1_DIRECTORY,
    assert_similar_recommendation,
    load_cluster_dump,
    read_json,
    read_json_lines,
    restore_cluster,
)
from tests.support.http import send_request
from tests.support.service import publish_events, read_json_values
from trailcast.learners.core.keys import hash_id
from trailcast.ops.cli import main
from trailcast.stream.offline.saved_model import load_model

SERVICE_DIRECTORY, REPLAY_DIRECTORY = V1_DIRECTORY / "service", V1_DIRECTORY / "replay"
ERASED_USER, HIDDEN_POI = "u3", "p5"
ACTIVE_USERS = [f"u{index}" for index in range(12) if f"u{index}" != ERASED_USER]
COORDINATE_TOLERANCE = 1e-5
"""In degrees: about one meter."""


def select_stored_fields(actual, expected):
    """Return `actual` without the fields that were added after `expected` was stored."""
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return [select_stored_fields(*pair) for pair in zip(actual, expected, strict=True)]
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {name: select_stored_fields(actual[name], expected[name]) for name in expected if name in actual}
    return pytest.approx(actual, abs=COORDINATE_TOLERANCE) if isinstance(actual, float) else actual


def assert_stored_responses(service, responses):
    """Every request has its stored status, and everything that was stored about each user is unchanged."""
    for expected in responses:
        if expected["path"].startswith("/v1/") and expected["method"] != "DELETE":
            actual = send_request(service, expected["path"], expected["method"], expected["request"])
            assert actual.status == expected["status"], expected["path"]
            if "visits" in expected["body"]:
                assert select_stored_fields(actual.body, expected["body"]) == expected["body"], expected["path"]


def assert_private_pois_stay_private(service, bodies):
    """Each user is shown their own home and the public POIs, but no other home and not the hidden POI."""
    for user in (*ACTIVE_USERS, ERASED_USER, "unknown"):
        actual = service.get_json(f"/v1/users/{user}/recommendations?top=100")
        expected = bodies[f"/v1/users/{user}/recommendations"]
        actual_pois = [scored["poi"] for scored in actual["pois"]]
        own_homes = {"h" + user[1:]} if user in ACTIVE_USERS else set()
        assert {poi for poi in actual_pois if poi.startswith("h")} == own_homes
        assert HIDDEN_POI not in actual_pois
        assert {scored["poi"] for scored in expected["pois"]} <= set(actual_pois)
        assert_similar_recommendation(service.get_json(f"/v1/users/{user}/recommendations"), expected)
        if own_homes:
            assert service.get_json(f"/v1/pois/h{user[1:]}")["visibility"] == "private"


def export_poi_ids(flags, directory, *extra_flags):
    """Return the POI ids in the exported vectors, and the POI keys in the exported weights."""
    assert main(["model", "export", "--out", str(directory), *flags, *extra_flags]) == 0
    assert {path.stat().st_mode & 0o777 for path in directory.iterdir()} == {0o600}
    poi_ids = {line.split()[0] for line in (directory / "vectors.txt").read_text().splitlines()[1:]}
    return poi_ids, set(load_model(directory)[0].last_updated_versions.keys.tolist())


def test_service_resumes_from_v1_topics(broker, prefix, start_service, capsys, tmp_path):
    dump = load_cluster_dump(SERVICE_DIRECTORY)
    restore_cluster(dump, broker.address, prefix)
    service = start_service(**read_json(SERVICE_DIRECTORY / "settings.json") | {"round_deadline": 1})
    responses = read_json(SERVICE_DIRECTORY / "http.json")
    bodies = {response["path"]: response["body"] for response in responses}
    for user in ("u1", "u5"):  # One user of each partition.
        service.wait_until(lambda user=user: service.get_json(f"/v1/users/{user}"), "state recovery")
    assert_stored_responses(service, responses)
    assert_private_pois_stay_private(service, bodies)
    flags = ["--broker", broker.address, "--prefix", prefix]

    def show_model():
        capsys.readouterr()
        assert main(["model", "show", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    # Version 1 kept the rows of the erased user's home. They are removed, and nothing else changes.
    expected_model = read_json(SERVICE_DIRECTORY / "model_show.json")
    stored_poi_count = expected_model["pois"]
    expected_model["pois"] -= 1
    for name, shape in expected_model["arrays"].items():
        if not name.startswith("dense/") and shape[0] == stored_poi_count:
            shape[0] -= 1
    service.wait_until(lambda: show_model()["pois"] < stored_poi_count, "the erased home to leave the model")
    assert show_model() == expected_model
    public_ids, public_keys = export_poi_ids(flags, tmp_path / "public")
    all_ids, all_keys = export_poi_ids(flags, tmp_path / "all", "--include-private")
    assert hash_id("h" + ERASED_USER[1:]) not in all_keys
    assert all_keys == set(map(hash_id, all_ids))
    assert all_ids - public_ids >= {HIDDEN_POI, *("h" + user[1:] for user in ACTIVE_USERS)}
    assert public_ids >= {scored["poi"] for scored in bodies["/v1/users/unknown/recommendations"]["pois"]}
    assert public_keys == set(map(hash_id, public_ids))

    # A visit on the next day closes the day that was open in the dump, and training continues from model 3.
    old_trail_ids = {trail["id"] for trail in read_json_values(service, "trails")}
    assert len(old_trail_ids) == len(dump.topics["trails"].list_values())
    old_erased_visit = {"id": "old", "user": "u3", "poi": "p2", "time": "2024-01-11T08:00:00+01:00"}
    publish_events(service, [old_erased_visit, old_erased_visit | {"id": "new", "user": "u5"}])
    service.wait_until(lambda: service.get_metric("trailcast_model_number", role="worker") == 4, "model 4")
    (new_trail,) = (trail for trail in read_json_values(service, "trails") if trail["id"] not in old_trail_ids)
    assert [visit["id"] for visit in new_trail["visits"]] == [v["id"] for v in bodies["/v1/users/u5"]["open_visits"]]
    assert service.get_metric("trailcast_updates_total", outcome="merged") == 1
    assert service.get_metric("trailcast_dropped_events_total", reason="erased") == 1
    assert len(read_json_values(service, "rejected")) == len(dump.topics["rejected"].list_values())
    assert service.stop() == 0


def test_replay_reproduces_v1_output(tmp_path):
    expected_directory = REPLAY_DIRECTORY / "output"
    trailcast.replay(REPLAY_DIRECTORY / "events.jsonl", tmp_path, **read_json(REPLAY_DIRECTORY / "settings.json"))
    assert {path.name for path in tmp_path.rglob("*")} >= {path.name for path in expected_directory.rglob("*")}
    assert (tmp_path / "trails.jsonl").read_bytes() == (expected_directory / "trails.jsonl").read_bytes()
    assert read_json(tmp_path / "report.json").keys() >= read_json(expected_directory / "report.json").keys()

    actual, expected = (read_json_lines(path / "recommendations.jsonl") for path in (tmp_path, expected_directory))
    assert [record["after"] for record in actual] == [record["after"] for record in expected]
    # The prior ranker has changed, so the lists differ. The targets and the counting baseline must not.
    accuracy, expected_accuracy = (
        read_json(path / "report.json")["all_visits"] for path in (tmp_path, expected_directory)
    )
    for name in ("targets", "acc@1", "acc@5"):
        assert accuracy["visit counter"][name] == expected_accuracy["visit counter"][name]
    assert accuracy["served"]["acc@1"] > accuracy["visit counter"]["acc@1"]
