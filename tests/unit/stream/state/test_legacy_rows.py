"""The version 1 rows in `tests/fixtures/v1`, under the events that change them."""

from collections import Counter

import numpy as np

from tests.support.fixtures import V1_DIRECTORY, load_cluster_dump, read_json_lines
from tests.support.partition import make_visit
from tests.support.partition_group import PartitionGroup
from trailcast.learners.core.keys import hash_id
from trailcast.stream.schema.events import ErasureEvent, PoiMerge, Retraction, UserMerge
from trailcast.stream.schema.validation import convert_event
from trailcast.stream.state.legacy_rows import ArchiveV1, rewind_archive, upgrade_archive

STATE_TOPIC = load_cluster_dump(V1_DIRECTORY / "service").topics["state"]
VISITS = [
    convert_event(event)
    for event in read_json_lines(V1_DIRECTORY / "replay" / "events.jsonl")
    if event["type"] == "visit" and "time" in event and event["user"] != "u3"
]
POIS = sorted({visit.poi for visit in VISITS})


def load_group():
    return PartitionGroup(2).load_stores([partition.compact_records() for partition in STATE_TOPIC.partitions])


def count_visitors(group):
    sums = group.sum_statistics()
    return Counter({poi: sums.get((hash_id(poi), "visitor_count"), 0) for poi in POIS})


def test_stored_events_are_still_duplicates():
    assert load_group().send_events(*VISITS).count_outcomes() == {"duplicate": len(VISITS)}


def test_homes_stay_private_after_new_visitors_and_repartitioning():
    home = next(visit for visit in VISITS if visit.poi_categories == ("Home (private)",))
    visits = [make_visit("v", home.time, f"guest{index}", home.poi, poi_categories=["Bar"]) for index in range(30)]
    for group in (load_group(), PartitionGroup(3).send_events(*load_group().export_entries())):
        assert group.send_events(*visits).catalog.get_public_mask(np.array([hash_id(home.poi)])).tolist() == [False]


def test_repartitioning_keeps_histories_visitors_and_descriptions():
    original = load_group()
    restored = PartitionGroup(3).send_events(*original.export_entries(is_restore=True))
    assert (restored.get_histories(), count_visitors(restored)) == (original.get_histories(), count_visitors(original))
    for poi_key in map(hash_id, POIS):
        assert restored.catalog.get_metadata(poi_key) == original.catalog.get_metadata(poi_key)
    assert restored.send_events(make_visit("old", VISITS[0].time, "u3")).get_user("u3") is None


def test_corrections_apply_to_migrated_users_and_erasure_leaves_no_poi():
    corrections = [
        Retraction("u0", from_ms=VISITS[0].timestamp_ms, to_ms=VISITS[200].timestamp_ms),
        UserMerge("u1", "u2"),
        PoiMerge("p1", "p8"),
        ErasureEvent("u4"),
    ]
    group = load_group().send_events(*corrections)
    assert count_visitors(group) == count_visitors(PartitionGroup().send_events(*VISITS).send_events(*corrections))
    group.send_events(*(ErasureEvent(f"u{index}") for index in range(12)))
    assert not [key for store in group.stores for key in store.rows if key[:1] in b"ph"]


def test_archive_that_a_crash_left_ahead_of_its_user_is_rewound():
    older, newer = (ArchiveV1(b"e" * 8 * n, b"v" * 32 * n, bytes(range(8 * n)), (8 * n, 32 * n, 8 * n)) for n in (2, 3))
    rewound, expected = rewind_archive(upgrade_archive(newer), older.archived_sizes), upgrade_archive(older)
    assert (rewound.event_records, rewound.history) == (expected.event_records, expected.history)
    assert rewound.decode_votes() == expected.decode_votes()
