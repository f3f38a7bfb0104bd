"""Recovery from a changelog that a worker kept writing after it had lost the partition."""

import random

import pytest

from trailcast.stream.state.storage.rocksdb_store import RocksDbStore, open_database
from trailcast.stream.state.storage.rows import ROW_HEADER


def make_row(batch_offset):
    return ROW_HEADER.pack(batch_offset, 0) + b"value"


@pytest.mark.parametrize("seed", range(5))
def test_stale_values_and_deletions_never_win(seed, tmp_path):
    rng, database = random.Random(seed), open_database(tmp_path)
    records, expected_rows, expected_stale_keys = [(b"claim", make_row(0), 2)], {b"claim": make_row(0)}, set()
    for batch_offset in range(1, 100):
        key, epoch = bytes([rng.choice(b"abdefghi")]), rng.choice((1, 2))
        records.append((key, value := rng.choice((None, make_row(batch_offset))), epoch))
        if epoch == 2:
            expected_rows[key] = value
            expected_stale_keys.discard(key)
        else:
            expected_stale_keys.add(key)
    for start in range(0, len(records), 10):  # The store is reopened between fetches.
        RocksDbStore(database, b"position", "topic").replay_rows(records[start : start + 10], start + 9)
    store = RocksDbStore(database, b"position", "topic")
    assert dict(store.iterate_rows()) == {key: value for key, value in expected_rows.items() if value}
    assert store.stale_keys == expected_stale_keys


def test_due_keys_follow_the_latest_due_time_of_each_row(tmp_path):
    store = RocksDbStore(open_database(tmp_path), b"position", "topic")
    store.write_rows([(b"u%d" % due_ms, ROW_HEADER.pack(0, due_ms)) for due_ms in (10, 20, 30, 40)], 3)
    store.write_rows([(b"u10", ROW_HEADER.pack(1, 50)), (b"u20", None)], 5)
    assert store.get_due_keys(40, 10) == [b"u30", b"u40"]
    assert [key for key, _ in store.iterate_range(b"u1", b"u40")] == [b"u10", b"u30"]
