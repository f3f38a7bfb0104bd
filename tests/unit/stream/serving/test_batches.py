"""A batch of requests gives the results of the same requests, made one at a time."""

import itertools
import json

import msgspec
import numpy as np
import pytest

from tests.support.site import CENTER, Site
from trailcast.learners.ranking.examples import EXAMPLE_DTYPE
from trailcast.learners.ranking.features import Feature
from trailcast.ops.settings import build_settings
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import Visit
from trailcast.stream.schema.training_records import NetworkExample, RankingExample
from trailcast.stream.schema.validation import convert_event
from trailcast.stream.serving import recommender as recommender_module
from trailcast.stream.serving.request_selection import select_latest_requests
from trailcast.stream.simulator import City, simulate_events

EVENTS = list(itertools.chain.from_iterable(simulate_events(City(users=30, days=4, places=60))))
START_SECONDS = 1_700_000_000


def create_replay(**settings):
    return Replay(build_settings({"text_encoder": "none", "partitions": 1, **settings}), freeze_at=0)


def take_effects(replay, events):
    (partition,) = replay.partitions
    partition.apply_batch(EventBatch(events), partition.cursor.offset + 1, events[-1].timestamp_ms)
    return partition.take_effects()


def create_event(minutes, **fields):
    return convert_event({"user": "u", "time": START_SECONDS + 60 * minutes} | fields)


def test_batch_size_changes_no_record_example_or_accuracy(monkeypatch):
    outcomes = []
    for batch_size in (1, 7, 256):
        monkeypatch.setattr(recommender_module, "MAX_BATCH_SIZE", batch_size)
        replay = create_replay(min_visitors=2)
        list(replay.process_events((event, None) for event in EVENTS[:-300]))
        replay.write_checkpoint()
        replay.recommender.accuracy = accuracy = LiveAccuracy()
        (result,) = replay.recommender.build_recommendations([take_effects(replay, EVENTS[-300:])])
        examples = sorted(map(msgspec.msgpack.encode, result.training_records))
        outcomes.append((result.records, examples, accuracy.scored_count, accuracy.compute_accuracy()))
    assert outcomes[0] == outcomes[1] == outcomes[2] and outcomes[0][2] > 50


@pytest.mark.parametrize("text", ['a"b\\c', "línea\nnueva\u2028", "😀" * 60])
def test_encoded_record_equals_query_response(text):
    site = Site(min_visitors=1)
    site.send_visit("other", "second", poi_categories=["Bar"], **CENTER)
    site.send_visit(text, "first", poi_categories=[text], end=site.time.timestamp() + 90)
    site.send_visit(text, text, id=text, app_categories=[text], time=site.time.timestamp() + 600)
    app_event = convert_event({"type": "app", "user": text, "time": site.time.timestamp() + 601, "app_categories": "a"})
    (record,) = site.replay.process_event(app_event).records
    response = site.get_recommendation(text)
    assert json.loads(record) == response and list(json.loads(record)) == list(response)
    assert len(response["pois"]) == 3 and response["app_categories"] and response["departure_in"]


def test_example_of_second_visit_in_batch_has_features_from_before_it():
    replay = create_replay()
    events = [create_event(minutes, poi=poi) for minutes, poi in enumerate("abaa")]
    (result,) = replay.recommender.build_recommendations([take_effects(replay, events)])
    records = b"".join(record.features for record in result.training_records if isinstance(record, RankingExample))
    examples = np.frombuffer(records, EXAMPLE_DTYPE)
    # The codes of 0, 1 and 2 earlier visits to the target.
    assert [example["codes"][example["target"], Feature.VISITS] for example in examples] == [0, 65, 80]


@pytest.mark.parametrize("min_visitors", [1, 5])
def test_later_events_of_a_batch_change_no_earlier_record(min_visitors):
    def replay_records(events):
        batches = list(create_replay(min_visitors=min_visitors).process_events((event, None) for event in events))
        assert max(len(outputs.records) for outputs in batches) > 5
        return [record for outputs in batches for record in outputs.records]

    for split_index in range(400, 440, 13):
        later_events = [
            msgspec.structs.replace(event, poi=f"new {event.poi}", poi_categories=("Zoo",))
            for event in EVENTS[split_index : split_index + 30]
            if isinstance(event, Visit)
        ]
        earlier_records = replay_records(EVENTS[:split_index])
        assert replay_records(EVENTS[:split_index] + later_events)[: len(earlier_records)] == earlier_records


def test_app_events_of_a_visit_are_combined_with_it():
    events = [
        create_event(0, poi="a"),
        create_event(60, poi="b", id="second"),
        create_event(61, type="app", app_categories=["Maps"]),
        create_event(62, type="app", app_categories=["Chat"]),
        create_event(120, poi="a"),
    ]
    requests = take_effects(create_replay(), events).requests
    first, second, third = select_latest_requests(requests, max_per_user=9)
    assert len(requests) == 5 and (first, third) == (requests[0], requests[4])
    assert (second.visit.id, second.history) == ("second", requests[3].history) and second.previous_history
    assert select_latest_requests(requests, max_per_user=2) == (second, third)


def test_discovery_examples_are_sampled_after_burst(monkeypatch):
    monkeypatch.setattr(recommender_module, "MAX_DISCOVERY_BURST", 5)
    replay, example_count = create_replay(), 0
    for index in range(166):
        replay.process_event(convert_event({"type": "poi", "poi": f"p{index}", "visibility": "public"}))
    replay.write_checkpoint()
    for index in range(166):
        (result,) = replay.recommender.build_recommendations(
            [take_effects(replay, [create_event(index, poi=f"p{index}")])]
        )
        networks = [record.network for record in result.training_records if isinstance(record, NetworkExample)]
        example_count += networks.count("discovery")
    assert example_count == 5 + 165 // 16
