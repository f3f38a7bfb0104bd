"""The reference models detect each type of lost or conflicting output."""

import json

import pytest

from tests.faults.reference import MergeReference, OutputReference

VISITS = [{"id": f"v{hour}", "user": "u", "poi": "p", "time": f"2020-01-01T0{hour}:00:00+09:00"} for hour in (1, 2)]


def build_trail_record(part, visits, day="2020-01-01"):
    trail = {"id": f"u/{day}/{part}", "user": "u", "day": day, "part": part, "weekend": False}
    return b"u", json.dumps(trail | {"visits": [visit | {"app_categories": []} for visit in visits]}).encode()


def encode_manifest(**header):
    return json.dumps({"note": header, "checksum": ""})


@pytest.fixture
def reference():
    """A reference that has received the first of two visits."""
    reference = OutputReference(VISITS)
    reference.add_trail(*build_trail_record(0, VISITS[:1]))
    return reference


def test_complete_output_with_resent_trail_is_accepted(reference):
    reference.add_trail(*build_trail_record(0, VISITS[:1]))
    reference.add_trail(*build_trail_record(1, VISITS[1:]))
    reference.assert_complete()
    assert reference.resent_trail_count == 1


def test_missing_visit_is_reported(reference):
    assert reference.find_missing_visits(1) == []
    assert reference.find_missing_visits(2) == ["v2 of u is in no trail"]
    with pytest.raises(AssertionError, match=r"Visits are missing or unexpected: \['v2'\]"):
        reference.assert_complete()


def test_stale_recommendation_is_reported(reference):
    reference.add_recommendation(b"u", json.dumps(VISITS[0]))
    assert reference.find_stale_recommendations(1) == []
    assert reference.find_stale_recommendations(2) == ["u has a stale recommendation"]


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        pytest.param(build_trail_record(0, VISITS), "Trail u/2020-01-01/0 changed", id="changed trail"),
        pytest.param(build_trail_record(1, VISITS), "Visit v1 is in both", id="duplicate visit"),
        pytest.param(build_trail_record(0, VISITS[1:], "2020-01-02"), "contains visits of days", id="wrong day"),
        pytest.param(build_trail_record(1, [VISITS[1] | {"id": "discarded0"}]), "contains discarded", id="aborted"),
    ],
)
def test_conflicting_trail_is_rejected(reference, record, expected_message):
    with pytest.raises(AssertionError, match=expected_message):
        reference.add_trail(*record)


def test_gap_in_part_numbers_is_rejected(reference):
    reference.add_trail(*build_trail_record(2, VISITS[1:]))
    with pytest.raises(AssertionError, match=r"Trail parts are missing: \['u/2020-01-01/1'\]"):
        reference.assert_complete()


def test_update_merged_twice_is_rejected():
    reference, sender_states = MergeReference(), {"a": {"sequence": 1, "outcome": "merged"}}
    reference.add_manifest(b"update/a", encode_manifest(sender="a", sequence=1, visits=5))
    reference.add_manifest(b"model/1", encode_manifest(number=1, merged=sender_states, visits=5))
    assert reference.count_merged_visits() == 5
    reference.add_manifest(b"model/2", encode_manifest(number=2, merged=sender_states, visits=10))
    with pytest.raises(AssertionError, match="Model 2 has visits=10, expected 5"):
        reference.count_merged_visits()
