"""The current code reads the version 1 formats in `tests/fixtures/v1`."""

import json
from collections import Counter

import msgspec
import numpy as np
import pytest
import safetensors.numpy

import trailcast
from tests.support.fixtures import (
    V1_DIRECTORY,
    approximate_scores,
    assert_similar_recommendation,
    load_cluster_dump,
    read_json,
    read_json_lines,
)
from tests.support.partition import list_user_ids
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.federation.site_state import SiteState
from trailcast.fed_agg.messages import EvaluationResult, Model, Update
from trailcast.fed_agg.serialization import flatten_weights
from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import TrainingTrail, decode_visits
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.stores.blob_store import Manifest
from trailcast.stream.kafka.stores.model_store import InstallResult
from trailcast.stream.offline.saved_model import SavedState, load_model, save_model
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, get_partition_index
from trailcast.stream.schema.events import encode_event
from trailcast.stream.schema.training_records import TRAINING_RECORDS_FORMAT, Erasure, RankingExample
from trailcast.stream.schema.validation import parse_event
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.legacy_rows import ArchiveV1, CategoryNamesV1, PoiStatisticsV1, UserStateV1
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.storage.rocksdb_store import ChangelogMetadata
from trailcast.stream.state.storage.rows import ROW_HEADER
from trailcast.stream.state.users.user_table import hash_user_id
from trailcast.stream.training.shard import Shard

SERVICE_DIRECTORY, REPLAY_DIRECTORY = V1_DIRECTORY / "service", V1_DIRECTORY / "replay"
TOPICS = load_cluster_dump(SERVICE_DIRECTORY).topics
SITE_TOPICS = load_cluster_dump(V1_DIRECTORY / "site").topics
SETTINGS = build_settings(read_json(SERVICE_DIRECTORY / "settings.json"))
STATE_ROWS = [partition.compact_records() for partition in TOPICS["state"].partitions]
HTTP_BODIES = {
    response["path"]: response["body"]
    for response in read_json(SERVICE_DIRECTORY / "http.json")
    if response["method"] == "GET"
}
ERASED_USER, HIDDEN_POI = "u3", "p5"
ACTIVE_USERS = [f"u{index}" for index in range(12) if f"u{index}" != ERASED_USER]
INPUT_VISITS = {
    event["id"]: event
    for event in read_json_lines(REPLAY_DIRECTORY / "events.jsonl")
    if event["type"] == "visit" and "time" in event
}
ROW_TYPES = {
    b"c": Cursor,
    b"u": UserStateV1,
    b"h": ArchiveV1,
    b"p": PoiStatisticsV1,
    b"f": PoiMetadata,
    b"n": CategoryNamesV1,
    b"o": ChangelogMetadata,
}


def decode_row(key, row):
    return VersionedCodec("a row", 1, ROW_TYPES[key[:1]]).decode(row, ROW_HEADER.size)


def decode_state_rows(tag):
    return [decode_row(key, row) for rows in STATE_ROWS for key, row in rows.items() if key[:1] == tag]


def decode_training_records():
    return [record for value in TOPICS["examples"].list_values() for record in TRAINING_RECORDS_FORMAT.decode(value)]


def decode_models():
    return [Model.from_bytes(data) for _, data in TOPICS["models"].list_blobs("model/")]


def open_partition(partition_index, rows):
    store = MemoryStore()
    store.write_rows(rows.items())
    return Partition(partition_index, store, SETTINGS)


def convert_to_json(value):
    return json.loads(msgspec.json.encode(value))


def test_event_batches_hold_input_events():
    event_count = heartbeat_count = 0
    for value in TOPICS["packs"].list_values():
        batch = EVENT_BATCH_CODEC.decode(value)
        assert EVENT_BATCH_CODEC.decode(EVENT_BATCH_CODEC.encode(batch)) == batch
        if batch.source is None:
            heartbeat_count += 1
            continue
        assert batch.source.topic_id == TOPICS["events"].topic_id
        input_records = TOPICS["events"].partitions[batch.source.partition_index].records
        expected_events = [parse_event(input_records[offset].value) for offset in batch.offsets]
        assert list(map(encode_event, batch.events)) == list(map(encode_event, expected_events))
        event_count += len(batch.events)
    assert event_count == len(TOPICS["events"].list_values()) - len(TOPICS["rejected"].list_values()) == 916
    assert heartbeat_count > 0


def test_logged_import_batches_create_the_saved_users():
    _, state = load_model(REPLAY_DIRECTORY / "output")
    for index, (log, rows) in enumerate(zip(SITE_TOPICS["packs"].partitions, state.partitions, strict=True)):
        (record,) = log.records
        partition, saved_partition = open_partition(index, {}), open_partition(index, rows)
        partition.apply_batch(EVENT_BATCH_CODEC.decode(record.value), 0, record.timestamp_ms)
        partition = open_partition(index, dict(partition.take_changes().get_rows()))
        users = list_user_ids(saved_partition)
        assert users
        assert [partition.get_user(user).history for user in users] == [
            saved_partition.get_user(user).history for user in users
        ]


@pytest.mark.parametrize("partition_index", range(2))
def test_applying_event_batches_reproduces_histories_and_trails(partition_index):
    partition, trails = open_partition(partition_index, {}), []
    stored_partition = open_partition(partition_index, STATE_ROWS[partition_index])
    for record in TOPICS["packs"].partitions[partition_index].records[: stored_partition.cursor.offset + 1]:
        partition.apply_batch(EVENT_BATCH_CODEC.decode(record.value), record.offset, record.timestamp_ms)
        trails += partition.take_effects().trails
    for user in ACTIVE_USERS:
        actual, expected = partition.get_user(user), stored_partition.get_user(user)
        assert (actual is None) == (expected is None) == (get_partition_index(user, 2) != partition_index)
        if actual:
            assert (actual.history, actual.latest_visit) == (expected.history, expected.latest_visit)
            assert actual.votes.keys() == expected.votes.keys()
    expected_trails = [record.value for record in TOPICS["trails"].partitions[partition_index].records]
    assert [msgspec.json.encode(trail) for trail in trails] == expected_trails


def test_every_row_has_a_known_version_1_type():
    records = [record for partition in TOPICS["state"].partitions for record in partition.records if record.value]
    assert {record.key[:1]: type(decode_row(record.key, record.value)) for record in records} == ROW_TYPES


@pytest.mark.parametrize("user", ACTIVE_USERS)
def test_user_rows_hold_history_and_open_day(user):
    partition_index = get_partition_index(user, 2)
    state = open_partition(partition_index, STATE_ROWS[partition_index]).get_user(user)
    visits = sorted((visit for visit in INPUT_VISITS.values() if visit["user"] == user), key=lambda v: v["time"])
    assert (state.user_id, state.latest_visit.id) == (user, visits[-1]["id"])
    assert decode_visits(state.history)["poi"].tolist() == [hash_id(visit["poi"]) for visit in visits]
    assert state.window.days[0].visits[-1].id == visits[-1]["id"]
    open_visit_ids = [visit.id for day in state.window.days for visit in day.visits]
    assert open_visit_ids == [visit["id"] for visit in HTTP_BODIES[f"/v1/users/{user}"]["open_visits"]]


def test_erased_user_row_holds_only_cutoff():
    rows, key = STATE_ROWS[get_partition_index(ERASED_USER, 2)], hash_user_id(ERASED_USER)
    state = decode_row(b"u", rows[b"u" + key])
    assert (state.user_id, state.history, state.latest_visit, state.window.days) == ("", b"", None, [])
    assert state.erasure_cutoff == state.last_event_time > 0
    assert b"h" + key not in rows


def test_changelog_metadata_holds_topic_ids():
    topic_ids = {name: TOPICS[name].topic_id for name in ("packs", "state", "places")}
    expected = ChangelogMetadata(topic_ids=topic_ids, complete_from_offset=0, base_offset=0, resume_offset=0)
    assert decode_state_rows(b"o") == [expected, expected]


def test_poi_rows_hold_statistics_and_metadata():
    for partition, rows in zip(TOPICS["places"].partitions, STATE_ROWS, strict=True):
        assert partition.compact_records() == {key: row for key, row in rows.items() if key[:1] in b"pfn"}
    visitor_counts = Counter()
    for statistics in decode_state_rows(b"p"):
        visitor_counts[statistics.poi] += statistics.visitor_count
        assert sum(statistics.hourly_counts) == statistics.visit_count
    poi_user_pairs = {(visit["poi"], visit["user"]) for visit in INPUT_VISITS.values()}
    assert visitor_counts == Counter(poi for poi, user in poi_user_pairs if user != ERASED_USER)
    assert sorted(decode_state_rows(b"f"), key=lambda metadata: metadata.poi) == [
        PoiMetadata(poi="p2", name="Café Zürich"),
        PoiMetadata(poi=HIDDEN_POI, name="Closed for renovation", hidden=True),
        PoiMetadata(poi="unvisited", name="New Park", categories=("Park",), lat=1.5, lon=2.5),
    ]


def test_training_records_hold_trails_examples_and_erasure():
    records = decode_training_records()
    trails = [json.loads(value) for value in TOPICS["trails"].list_values()]
    assert {
        record.id: decode_visits(record.history)["poi"].tolist()
        for record in records
        if isinstance(record, TrainingTrail)
    } == {hash_id(trail["id"]): [hash_id(visit["poi"]) for visit in trail["visits"]] for trail in trails}
    assert [record for record in records if isinstance(record, Erasure)] == [Erasure(hash_id(ERASED_USER))]
    features = [record.features for record in records if isinstance(record, RankingExample)]
    assert {len(value) for value in features} == {2099}
    assert {value[0] for value in features} == {1}


@pytest.mark.parametrize("topic", ["models", "updates", "shards"])
def test_manifests_round_trip(topic):
    for record in TOPICS[topic].partitions[0].records:
        assert msgspec.json.encode(msgspec.json.decode(record.value, type=Manifest)) == record.value


def test_models_round_trip():
    models = decode_models()
    assert [(model.version, model.header.visit_count) for model in models] == [(1, 131), (2, 266), (3, 413)]
    assert [model.to_bytes() for model in models] == [data for _, data in TOPICS["models"].list_blobs("model/")]
    header = models[-1].header
    assert (header.min_base_version, header.installed_version, header.weights_version) == (1, 0, 3)
    assert header.get_last_sequence("shard-0") == header.get_last_sequence("shard-1") == 3


def test_updates_and_evaluation_results_round_trip():
    blobs = TOPICS["updates"].list_blobs("update/shard-0")
    updates = [Update.from_bytes(data) for _, data in blobs]
    assert [(update.header.base_version, update.header.visit_count) for update in updates] == [
        (0, 59),
        (1, 68),
        (2, 65),
    ]
    assert [update.to_bytes() for update in updates] == [data for _, data in blobs]
    stored_results = [manifest["note"] for manifest, _ in TOPICS["updates"].list_blobs("verdict/shard-0")]
    results = msgspec.convert(stored_results, list[EvaluationResult])
    assert [(result.candidate_version, result.example_count) for result in results] == [(1, 11), (2, 15), (3, 14)]
    assert convert_to_json(results) == stored_results


@pytest.mark.parametrize("base_version", range(3))
def test_merging_updates_reproduces_next_model(base_version):
    models = [Model(), *decode_models()]
    aggregator = Aggregator(SETTINGS.rounds, models[-1].header.model_config, models[base_version])
    for manifest, data in TOPICS["updates"].list_blobs("update/"):
        if manifest["note"]["base"] == base_version:
            aggregator.submit_update(Update.from_bytes(data), 0)
    candidate = aggregator.advance_round(0, force=True)
    actual, expected = (safetensors.numpy.load(model.to_bytes()) for model in (candidate, models[base_version + 1]))
    assert actual.keys() == expected.keys()
    for name in actual.keys() - {"header"}:
        if expected[name].dtype.kind == "f":
            rounding_error = 2**-11 if name.startswith("tables/poi.") else 1e-7  # A merge rounds POI rows to float16.
            np.testing.assert_allclose(actual[name], expected[name], rounding_error, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


@pytest.mark.parametrize("shard_index", range(2))
def test_shard_checkpoint_keeps_offset_and_users(shard_index):
    ((_, data),) = TOPICS["shards"].list_blobs(f"shard-{shard_index}")
    shard = Shard(shard_index, SETTINGS, None)
    next_offset = shard.restore_checkpoint(data)
    assert next_offset == TOPICS["examples"].partitions[shard_index].end_offset
    data = shard.create_checkpoint(next_offset)
    expected_user_keys = {key for key in map(hash_id, ACTIVE_USERS) if key % 2 == shard_index}
    assert set(safetensors.numpy.load(data)["embedder/user_keys"].tolist()) == expected_user_keys


def test_site_state_migrates_and_install_result_round_trips():
    _, data = SITE_TOPICS["models"].list_blobs("uplink")[-1]
    stored_arrays = safetensors.numpy.load(data)
    state = SiteState.from_bytes(SiteState.from_bytes(data).to_bytes())
    assert (state.header.site, state.header.epoch, state.header.visit_count) == ("north", 0, 451)
    arrays = flatten_weights(state.synchronized_weights)
    assert {f"anchor/{name}" for name in arrays} == {name for name in stored_arrays if name.startswith("anchor/")}
    assert all((array == stored_arrays[f"anchor/{name}"]).all() for name, array in arrays.items())
    ((manifest, _),) = SITE_TOPICS["models"].list_blobs("request")
    assert convert_to_json(msgspec.convert(manifest["note"], InstallResult)) == manifest["note"]


def test_service_model_and_state_give_stored_rankings(tmp_path):
    save_model(tmp_path, decode_models()[-1], SavedState.from_partitions(STATE_ROWS, SETTINGS))
    predictor = trailcast.load(tmp_path)
    for user in (*ACTIVE_USERS, ERASED_USER, "unknown"):
        recommendation = predictor.predict(user, top=5)
        assert_similar_recommendation(convert_to_json(recommendation), HTTP_BODIES[f"/v1/users/{user}/recommendations"])
        assert HIDDEN_POI not in [scored.poi for scored in recommendation.pois]
    assert convert_to_json(predictor.similar("p2", 5)) == approximate_scores(HTTP_BODIES["/v1/pois/p2/similar"]["pois"])


def test_replay_output_gives_stored_rankings():
    predictor = trailcast.load(REPLAY_DIRECTORY / "output")
    assert predictor.report == read_json(REPLAY_DIRECTORY / "output" / "report.json")
    for call in read_json(REPLAY_DIRECTORY / "predictions.json"):
        result = getattr(predictor, call["method"])(**call["arguments"])
        if call["method"] == "predict":
            assert_similar_recommendation(convert_to_json(result), call["result"])
        else:
            assert convert_to_json(result) == approximate_scores(call["result"])


def test_saved_model_round_trips(tmp_path):
    save_model(tmp_path, *load_model(REPLAY_DIRECTORY / "output"))
    for name in ("model.safetensors", "state.msgpack"):
        assert (tmp_path / name).read_bytes() == (REPLAY_DIRECTORY / "output" / "model" / name).read_bytes()
