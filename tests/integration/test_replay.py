import itertools
import json
from collections import Counter, defaultdict

import msgspec
import pytest

import trailcast
from tests.support.partition import make_visit
from trailcast.learners.core.visit_records import TrainingTrail
from trailcast.ops.cli import main
from trailcast.ops.settings import build_settings
from trailcast.stream.offline.replay import Replay, attach_next_visit_times
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import PoiMetadataEvent, Visit, encode_event
from trailcast.stream.simulator import City, simulate_events
from trailcast.stream.stays import split_departures

EVENTS = list(itertools.chain.from_iterable(simulate_events(City(users=40, days=14, places=60, apps_per_visit=1.3))))
VISITS = [event for event in EVENTS if isinstance(event, Visit)]
SETTINGS = build_settings({"text_encoder": "none"})


def replay_events(events, known_time=False, freeze_at=None):
    replay = Replay(SETTINGS, freeze_at)
    timed_events = attach_next_visit_times(events) if known_time else ((event, None) for event in events)
    return [replay.process_event(event, prediction_time).recommendations for event, prediction_time in timed_events]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay")
    rows = [encode_event(event) for event in EVENTS]
    (directory / "city.jsonl").write_bytes(b"\n".join([*rows[:9], b'{"user": "u", "poi": "p"}', *rows[9:]]))
    assert (
        main(["replay", str(directory / "city.jsonl"), "--out", str(directory / "out"), "--text-encoder", "none"]) == 0
    )
    return directory


def test_replay_is_deterministic(directory):
    trailcast.replay(directory / "city.jsonl", directory / "again", text_encoder="none")
    for name in ("recommendations.jsonl", "trails.jsonl", "report.json", "vectors.txt", "model/model.safetensors"):
        assert (directory / "again" / name).read_bytes() == (directory / "out" / name).read_bytes(), name


@pytest.mark.parametrize("known_time", [False, True])
def test_later_events_do_not_change_earlier_recommendations(known_time):
    events, split_index = EVENTS[:1500], 1100
    modified_events = [
        msgspec.structs.replace(event, poi="elsewhere", poi_categories=("Zoo",)) if isinstance(event, Visit) else event
        for event in events
    ]
    original, changed = (
        replay_events(events, known_time),
        replay_events(events[:split_index] + modified_events[split_index:], known_time),
    )
    assert original[:split_index] == changed[:split_index]
    assert original[split_index:] != changed[split_index:]
    assert (
        max(recommendation.model for recommendations in original[:split_index] for recommendation in recommendations)
        > 0
    )


def test_frozen_model_version_is_constant():
    sent = [
        recommendation
        for recommendations in replay_events(EVENTS[:1500], freeze_at=EVENTS[700].timestamp_ms)[710:]
        for recommendation in recommendations
    ]
    assert len({recommendation.model for recommendation in sent}) == 1
    assert sent[0].model > 0


def test_each_visit_has_recommendation_and_one_trail(directory):
    recommended_visits = {
        (recommendation["user"], recommendation["after"])
        for recommendation in read_json_lines(directory / "out/recommendations.jsonl")
    }
    assert recommended_visits == {(visit.user, visit.id) for visit in VISITS}
    trail_counts = Counter(
        visit["id"] for trail in read_json_lines(directory / "out/trails.jsonl") for visit in trail["visits"]
    )
    assert trail_counts == Counter(visit.id for visit in VISITS)
    assert [
        (record["reason"], record["field"], record["offset"])
        for record in read_json_lines(directory / "out/rejected.jsonl")
    ] == [("missing", "time", 10)]


def test_private_pois_are_recommended_only_to_their_visitors():
    visitors, recommended_unvisited = defaultdict(set), set()
    for event, sent in zip(EVENTS[:1500], replay_events(EVENTS[:1500]), strict=True):
        if isinstance(event, Visit):
            visitors[event.poi].add(event.user)
        unvisited = {
            scored.poi
            for recommendation in sent
            for scored in recommendation.pois
            if recommendation.user not in visitors[scored.poi]
        }
        assert all(len(visitors[poi]) >= 5 for poi in unvisited)
        recommended_unvisited |= unvisited
    assert recommended_unvisited


def test_home_stays_private_with_many_visitors():
    visits = [
        make_visit(f"{index}", 1e9 + index * 60, f"user{index}", "home", poi_categories=["HOME (private)"])
        for index in range(20)
    ]
    visits += [
        make_visit(f"{index}b", 1.1e9 + index * 60, f"user{index}", "bar", poi_categories=["Bar"]) for index in range(5)
    ]
    (recommendation,) = replay_events([*visits, make_visit("x", 1.1e9 + 3600, "other", "park")])[-1]
    assert {scored.poi for scored in recommendation.pois} == {"park", "bar"}


def test_report_accuracy_matches_recommendations(directory):
    served = {
        (record["user"], record["after"]): [scored["poi"] for scored in record["pois"]]
        for record in read_json_lines(directory / "out/recommendations.jsonl")
    }
    previous, ranked = {}, []
    for position, visit in enumerate(VISITS):
        if visit.user in previous and position / len(VISITS) >= 0.8:
            ranked.append((visit.poi, served[visit.user, previous[visit.user]]))
        previous[visit.user] = visit.id
    report = json.loads((directory / "out/report.json").read_text())
    for k in (1, 5, 10):
        assert report["accuracy"]["served"][f"acc@{k}"] == round(
            sum(poi in top[:k] for poi, top in ranked) / len(ranked), 4
        )
    assert report["accuracy"]["served"]["acc@1"] > report["accuracy"]["visit counter"]["acc@1"]
    assert sum(group["served"]["targets"] for group in report["by_kind"].values()) == len(ranked)


def test_loaded_model_predicts_filters_observes_and_erases(directory):
    model, last = trailcast.load(directory / "out"), VISITS[-1]
    visited_pois = {visit.poi for visit in VISITS if visit.user == last.user}
    recommendation = model.predict(last.user, 5)
    assert (recommendation.after, recommendation.model, len(recommendation.pois)) == (
        last.id,
        model.report["models"],
        5,
    )
    assert recommendation.pois[0].poi in visited_pois
    unvisited_pois = model.predict(last.user, 3, new=True).pois
    assert len(unvisited_pois) == 3
    assert not visited_pois & {scored.poi for scored in unvisited_pois}
    assert len(model.similar(unvisited_pois[0].poi, 4)) == 4

    model.observe({"type": "poi", "poi": recommendation.pois[0].poi, "hidden": True})
    model.observe({"id": "next", "user": last.user, "poi": "new POI", "time": last.timestamp_ms + 60_000})
    after = model.predict(last.user, 50)
    assert after.after == "next"
    assert recommendation.pois[0].poi not in {scored.poi for scored in after.pois}
    model.observe({"type": "forget", "user": last.user})
    assert model.predict(last.user).after is None
    with pytest.raises(ValueError, match="time"):
        model.observe({"user": "u", "poi": "p", "time": "yesterday"})


def test_training_trails_get_catalog_categories_without_modifying_effects():
    replay = Replay(SETTINGS)
    replay.process_event(PoiMetadataEvent("p", poi_categories=("Zoo",)))
    replay.write_checkpoint()
    partition = replay.partitions[0]
    visits = [make_visit(f"{day}", 1e9 + day * 86400) for day in range(3)]
    partition.apply_batch(EventBatch(visits), partition.cursor.offset + 1, 0)
    effects = partition.take_effects()
    (result,) = replay.recommender.build_recommendations([effects])
    trails = [record for record in result.training_records if isinstance(record, TrainingTrail)]
    assert [trail.poi_categories for trail in trails] == [[("Zoo",)]] * 2
    assert [trail.poi_categories for trail in effects.training_records] == [[()]] * 2
    assert [json.loads(record)["after"] for _, record in result.records] == ["0", "1", "2"]


def test_misdated_event_expires_no_user(directory):
    model = trailcast.load(directory / "out")
    model.observe({"user": "new", "poi": "p", "time": "2026-06-01T12:00:00Z"})
    assert all(model.predict(user).after for user in {visit.user for visit in VISITS})


@pytest.mark.parametrize("partition_count", [2, 7])
def test_replay_loads_with_another_partition_count(directory, partition_count):
    original, repartitioned = (
        trailcast.load(directory / "out"),
        trailcast.load(directory / "out", partitions=partition_count),
    )
    for user in {visit.user for visit in VISITS}:
        # Scores may differ, because each partition keeps only a POI's most frequent successors.
        actual, expected = repartitioned.predict(user, 1), original.predict(user, 3)
        assert actual.after == expected.after is not None
        assert actual.pois[0].poi in {scored.poi for scored in expected.pois}


def test_outputs_before_a_departure_do_not_depend_on_it():
    visits, split_ms = VISITS[:900], VISITS[700].timestamp_ms

    def replay_stays(delay_ms):
        """Return the outputs before `split_ms` and the others. The departures after it are delayed by `delay_ms`."""
        ends = [visit.timestamp_ms + 3_600_000 for visit in visits]
        stays = [
            msgspec.structs.replace(visit, end_ms=end_ms + delay_ms * (end_ms >= split_ms))
            for visit, end_ms in zip(visits, ends, strict=True)
        ]
        replay, outputs = Replay(SETTINGS), ([], [])
        for event in split_departures(stays):
            outputs[event.timestamp_ms >= split_ms].append(replay.process_event(event))
        return outputs

    (earlier, later), (delayed_earlier, delayed_later) = replay_stays(0), replay_stays(600_000)
    assert earlier == delayed_earlier
    assert later != delayed_later
