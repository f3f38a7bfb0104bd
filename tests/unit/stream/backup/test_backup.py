"""A backup's files, and the state that a restore builds from them."""

import hashlib
from itertools import chain

import pytest

import trailcast
from tests.support.fixtures import V1_DIRECTORY, load_cluster_dump, read_json
from tests.support.partition import NOW_MS
from trailcast.errors import TrailcastError, UsageError
from trailcast.fed_agg.messages import Model
from trailcast.ops.settings import build_settings
from trailcast.stream.backup.directory import Backup, BackupManifest, BackupWriter
from trailcast.stream.backup.repartitioning import Repartitioner
from trailcast.stream.backup.temporary_store import open_temporary_store
from trailcast.stream.schema.event_batches import EventBatch, RefreshRequest, get_partition_index
from trailcast.stream.schema.training_records import count_visits
from trailcast.stream.state.partition import Partition

SERVICE_DIRECTORY = V1_DIRECTORY / "service"
SETTINGS = read_json(SERVICE_DIRECTORY / "settings.json")
RESPONSES = {response["path"]: response["body"] for response in read_json(SERVICE_DIRECTORY / "http.json")}
USERS = {body["user"]: body for body in RESPONSES.values() if "open_visits" in body}
ROWS = [partition.compact_records() for partition in load_cluster_dump(SERVICE_DIRECTORY).topics["state"].partitions]


def write_backup(directory, is_complete=True):
    """Write the state of the version 1 service as a backup."""
    writer = BackupWriter(directory)
    for index, rows in enumerate(ROWS):
        writer.write_rows(index, rows.items())
        writer.write_batches(index, [EventBatch([RefreshRequest("u1")])])
    if is_complete:
        writer.commit_backup(BackupManifest("", len(ROWS), SETTINGS, [], is_holding_trails=False), Model())
    return directory


@pytest.fixture
def directory(tmp_path):
    return write_backup(tmp_path / "backup")


def test_backup_returns_what_was_written_and_is_private(directory):
    backup = Backup(directory)
    assert [dict(backup.read_rows(index)) for index in range(len(ROWS))] == ROWS
    assert list(backup.read_batches(1)) == [EventBatch([RefreshRequest("u1")])]
    assert {path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())} == {0}


@pytest.mark.parametrize("name", ["backup.json", "model.safetensors", "rows-1.zst", "batches-0.zst"])
def test_changed_or_missing_file_is_rejected(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:-1])
    with pytest.raises(TrailcastError, match=f"{name} is missing or differs"):
        Backup(directory)
    (directory / name).unlink()
    with pytest.raises(TrailcastError, match=name):
        Backup(directory)


def test_later_format_is_rejected(directory):
    (directory / "backup.json").write_bytes(manifest := b'{"format": 99}')
    (directory / "SHA256SUMS").write_text(f"{hashlib.sha256(manifest).hexdigest()}  backup.json\n")
    with pytest.raises(TrailcastError, match="is in format 99"):
        Backup(directory)


def test_interrupted_backup_is_rejected_and_can_be_repeated(tmp_path):
    with pytest.raises(TrailcastError, match="was interrupted"):
        Backup(write_backup(tmp_path, is_complete=False))
    assert len(list(Backup(write_backup(tmp_path)).read_rows(0))) == len(ROWS[0])


def test_backup_never_overwrites_other_files(directory):
    contents = {path: path.read_bytes() for path in directory.iterdir()}
    with pytest.raises(UsageError, match="is not empty"):
        BackupWriter(directory)
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents


@pytest.mark.parametrize(("partition_count", "retrain"), [(1, False), (7, True)])
def test_repartitioning_keeps_histories_and_open_days(directory, tmp_path, partition_count, retrain):
    settings = build_settings(SETTINGS | {"partitions": partition_count, "grace": 1})
    repartitioner = Repartitioner(Backup(directory), settings, tmp_path, retrain)
    all_effects = []
    for index in range(partition_count):
        expected_ids = {user_id for user_id in USERS if get_partition_index(user_id, partition_count) == index}
        assert set(repartitioner.iterate_user_ids(index)) == expected_ids
        with open_temporary_store(tmp_path) as store:
            for rows, effects in repartitioner.build_partition(index, NOW_MS):
                store.write_rows(rows, store.position)
                all_effects.append(effects)
            partition = Partition(index, store, settings)
            for user_id in expected_ids:
                user, expected = partition.get_user(user_id), USERS[user_id]
                assert len(user.visits) == len(expected["visits"])
                open_ids = [visit.id for day in user.window.days for visit in day.visits]
                assert open_ids == [visit["id"] for visit in expected["open_visits"]]
    assert not any(effects.trails for effects in all_effects)
    trained_count = count_visits(chain.from_iterable(effects.training_records for effects in all_effects))
    closed_count = sum(len(user["visits"]) - len(user["open_visits"]) for user in USERS.values())
    total_count = sum(len(user["visits"]) for user in USERS.values())
    # Version 1 stored no ids in histories, so some of its open visits are not recognized as open.
    assert closed_count <= trained_count < total_count if retrain else trained_count == 0


def test_load_opens_a_backup(directory):
    predictor = trailcast.load(directory)
    assert {user_id: predictor.predict(user_id).after for user_id in (*USERS, "u3")} == {
        **{user_id: user["latest"]["id"] for user_id, user in USERS.items()},
        "u3": None,
    }
