"""Accuracy and privacy in a simulated city, with training, under misdated and arbitrary events."""

import itertools
import random
import struct
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tests.support.backups import read_backup_content
from tests.support.site import Site
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.stream.backup.directory import BackupManifest, BackupWriter
from trailcast.stream.kafka.backup.export import rank_users
from trailcast.stream.offline import saved_model
from trailcast.stream.offline.public_model import select_public_model
from trailcast.stream.offline.recommendation_export import write_recommendations
from trailcast.stream.schema.events import DAY_MS, Visit, format_timestamp
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.simulator import City, get_closed_pois, simulate_events

CITY = City(users=70, days=24, places=120, app_events=False)
VISITS = list(itertools.chain.from_iterable(simulate_events(CITY)))
LIVE_INDEX = len(VISITS) // 2
SENDER, MARKER = "sender-zq", "zq-only"
SENDER_LAT = 12.345678


def replay_visits(site, visits, send_other_events=None):
    """Return the Acc@1 from `LIVE_INDEX` on, and every recommendation of the simulated users."""
    top_pois, hits, recommendations = {}, [], []
    for index, visit in enumerate(visits):
        if send_other_events:
            send_other_events(index, visit)
        if index >= LIVE_INDEX:
            hits.append(top_pois.get(visit.user) == visit.poi)
        for recommendation in site.replay.process_event(visit).recommendations:
            top_pois[recommendation.user] = recommendation.pois[0].poi
            recommendations.append(recommendation)
    return np.mean(hits), [recommendation for recommendation in recommendations if recommendation.user != SENDER]


@pytest.fixture(scope="module")
def expected_accuracy():
    site = Site(is_training=True)
    accuracy, _ = replay_visits(site, VISITS)
    assert accuracy > 0.4 and site.replay.aggregator.served.is_trained
    return accuracy


def shift_visit(visit: Visit, days: int) -> Visit:
    timestamp_ms = visit.timestamp_ms + days * DAY_MS
    time = format_timestamp(timestamp_ms, visit.utc_offset_seconds)
    return msgspec.structs.replace(visit, timestamp_ms=timestamp_ms, time=time)


def test_gap_of_a_year_after_history_does_not_change_accuracy(expected_accuracy):
    visits = VISITS[:LIVE_INDEX] + [shift_visit(visit, 364) for visit in VISITS[LIVE_INDEX:]]
    accuracy, _ = replay_visits(Site(is_training=True), visits)
    assert accuracy == pytest.approx(expected_accuracy, abs=0.01)


def test_one_visit_dated_years_later_ages_no_other_poi():
    site = Site()
    replay_visits(site, VISITS[: LIVE_INDEX + 1])
    users = sorted({visit.user for visit in VISITS[:LIVE_INDEX]})
    site.replay.write_checkpoint()
    expected = [site.get_recommendation(user) for user in users]
    site.send_visit(SENDER, "own", time="2026-06-01T12:00:00Z")
    assert [site.get_recommendation(user) for user in users] == expected
    site.send_visit(SENDER, site.get_poi_ids("unknown")[0], time="2026-06-02T12:00:00Z")
    # That POI gains a visitor, which may decide a near tie.
    top_pois = [recommendation["pois"][0]["poi"] for recommendation in expected]
    assert np.mean([site.get_poi_ids(user)[0] == poi for user, poi in zip(users, top_pois, strict=True)]) > 0.95


def test_closed_pois_leave_the_top_ten_within_two_weeks():
    city = City(users=70, days=29, places=120, app_events=False, shift_day=14)
    site, closed_pois = Site(is_training=True), set(get_closed_pois(city))
    listed_fractions = []
    for visits in np.array_split(np.array(list(itertools.chain.from_iterable(simulate_events(city))), object), 29):
        listed = [scored.poi for v in visits for r in site.replay.process_event(v).recommendations for scored in r.pois]
        listed_fractions.append(np.mean([poi in closed_pois for poi in listed]))
    assert listed_fractions[12] > 0.15 and listed_fractions[-1] < 0.02, listed_fractions


def build_arbitrary_visit(generator, current_visit):
    """Return the fields of a valid visit with any time, POI, categories and position."""
    current_time = datetime.fromtimestamp(current_visit.timestamp_ms / 1000, UTC)
    offset_days = generator.choice((0, 0, 0, 0.9, generator.uniform(-30, 30), generator.uniform(-9000, 9000)))
    names = ["Home", "Café", "Bar", f"{MARKER} {generator.randrange(10**6)}"]
    return {
        "id": f"{MARKER}-{generator.randrange(10**9)}",
        "user": SENDER,
        "poi": generator.choice((generator.choice(VISITS).poi, f"{MARKER}-poi{generator.randrange(5)}")),
        "time": current_time + timedelta(days=offset_days),
        "poi_categories": generator.sample(names, generator.randrange(4)),
        "app_categories": generator.sample(names, generator.randrange(4)),
        "lat": SENDER_LAT,
        "lon": generator.uniform(-180, 180),
    }


@pytest.mark.parametrize("seed", [0, 1])
def test_arbitrary_events_of_one_user_reach_no_other_user(expected_accuracy, seed, tmp_path):
    site, generator, sent_names = Site(is_training=True), random.Random(seed), set()

    def send_arbitrary_visits(index, visit):
        for _ in range(generator.choice((1, 5, 150)) if index % 250 == 100 else 0):
            fields = build_arbitrary_visit(generator, visit)
            sent_names.update(fields["poi_categories"], fields["app_categories"], [fields["poi"]])
            site.send_event(**fields)

    accuracy, recommendations = replay_visits(site, VISITS, send_arbitrary_visits)

    assert accuracy == pytest.approx(expected_accuracy, abs=0.01)
    shown = [*recommendations, site.get_recommendation("unknown", top=1000)]
    for user in {visit.user for visit in VISITS}:
        recommendation = site.get_recommendation(user, top=100, explain=True)
        shown += [recommendation, site.queries.get_user(user)]
        shown += [site.queries.get_poi(scored["poi"], user) for scored in recommendation["pois"]]
    assert MARKER.encode() not in encode_json(shown) and str(SENDER_LAT).encode() not in encode_json(shown)

    own_names = [name for name in sent_names if MARKER in name]
    patterns = [MARKER.encode(), SENDER.encode(), struct.pack(">d", SENDER_LAT)]
    for key in (*map(hash_id, own_names), *map(hash_category, own_names)):
        patterns += [struct.pack("<q", key), struct.pack(">q", key)]
    assert find_patterns(site, tmp_path, patterns).keys() >= {"state.msgpack", "backup", "export.jsonl"}
    site.send_event(type="forget", user=SENDER)
    site.replay.finish_stream()
    assert find_patterns(site, tmp_path, patterns) == {}


def find_patterns(site, directory, patterns):
    """Save the state, the model, the vectors, a backup and an export, and return the `patterns` in each, if any."""
    model = site.replay.aggregator.served
    state = saved_model.SavedState.from_partitions([store.rows for store in site.replay.stores], site.settings)
    saved_model.save_model(directory, model, state)
    saved_model.save_vectors([directory / "vectors.txt"], model, site.catalog, site.settings)
    stores, recommender = site.replay.stores, site.replay.recommender
    batches = (batch for store in stores for batch in rank_users(store, site.settings, recommender))
    write_recommendations(directory / "export.jsonl", batches)
    contents = {path.name: path.read_bytes() for path in directory.iterdir()}
    with tempfile.TemporaryDirectory() as backup_directory:
        writer = BackupWriter(Path(backup_directory))
        for index, rows in enumerate(state.partitions):
            writer.write_rows(index, rows.items())
            writer.write_batches(index, [])
        writer.commit_backup(BackupManifest("", len(stores), state.settings, [], is_holding_trails=False), model)
        contents["backup"] = read_backup_content(Path(backup_directory))
    matches = {name: [pattern for pattern in patterns if pattern in content] for name, content in contents.items()}
    return {name: matched for name, matched in matches.items() if matched}


def test_public_model_has_no_row_of_a_private_poi_or_name():
    site = Site(is_training=True)
    site.send_visit(SENDER, "club", time=VISITS[0].time, poi_categories=[MARKER], app_categories=[MARKER])
    site.send_visit(SENDER, "club", time=VISITS[9].time, poi_categories=[MARKER], app_categories=[MARKER])
    replay_visits(site, VISITS[: LIVE_INDEX + 1])
    site.replay.finish_stream()
    model = site.replay.aggregator.served
    home = next(visit.poi for visit in VISITS if "Home (private)" in visit.poi_categories)
    private_keys, public_key = {hash_id(home), hash_category(MARKER)}, hash_id(site.get_poi_ids("unknown")[0])

    def collect_keys(model):
        tables = [*model.weights.tables.values(), *model.weights.overwrite_tables.values(), model.last_updated_versions]
        return {key for rows in tables for key in rows.keys.tolist()}

    assert collect_keys(model) >= private_keys
    assert collect_keys(select_public_model(model, site.catalog)) & {*private_keys, public_key} == {public_key}
