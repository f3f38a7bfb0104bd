"""Erasure with crashes and resent batches, followed by a search of every topic and file for the user's data."""

import shutil
from contextlib import suppress

import pytest
from confluent_kafka import Producer

from tests.faults.harness import FaultHarness
from tests.support.backups import read_backup_content
from tests.support.service import publish_events, read_latest_recommendations, read_records
from trailcast.learners.core.keys import hash_id
from trailcast.ops.cli import main

USER, HOME, EVENT = "Zq7xWkP9user", "Hm4vTy8Khome", "Ev2nRb6Jvisit"
VISITS = [
    {"id": f"{EVENT}{index}", "user": USER, "time": f"2020-01-{1 + index // 3:02}T{8 + index % 3:02}:00:00Z"}
    | ({"poi": f"p{index}"} if index % 3 else {"poi": HOME, "poi_categories": ["Home"], "lat": 40.731234, "lon": -74.0})
    for index in range(12)
]
USER_DATA_PATTERNS = [text.encode() for text in (USER, HOME, EVENT)]
USER_DATA_PATTERNS += [
    hash_id(name).to_bytes(8, order) for name in (USER, f"{USER}/2020-01-01/0") for order in ("little", "big")
]


def find_user_data(harness):
    """Return the topics and the groups of files that contain the user's data."""
    contents = []
    for topic in harness.admin.list_topics(timeout=60).topics:
        if topic.startswith(harness.prefix):
            contents += [
                (topic, (record.key() or b"") + (record.value() or b""))
                for record in read_records(harness.address, topic)
            ]
    for file in [
        *(harness.brokers[0].data_dir / "log").glob(f"{harness.prefix}*/*.log"),
        *(harness.directory / "data").rglob("*"),
    ]:
        with suppress(FileNotFoundError, IsADirectoryError):
            contents.append(
                ("workers' files" if harness.directory in file.parents else "broker's files", file.read_bytes())
            )
    return {
        name.removeprefix(harness.prefix)
        for name, data in contents
        if any(pattern in data for pattern in USER_DATA_PATTERNS)
    }


def find_user_data_in_copies(harness):
    """Take a backup and an export, and return the names of those that contain the user's data."""
    directory = harness.directory / harness.traffic.generate_id("copies")
    flags = [f"--broker={harness.address}", f"--prefix={harness.prefix}"]
    assert main(["backup", "--out", str(directory / "backup"), *flags]) == 0
    assert main(["export", "--out", str(directory / "export.jsonl"), *flags]) == 0
    contents = {
        "backup": read_backup_content(directory / "backup"),
        "export": (directory / "export.jsonl").read_bytes(),
    }
    return {name for name, data in contents.items() if any(pattern in data for pattern in USER_DATA_PATTERNS)}


@pytest.mark.timeout(900)
def test_erasure_survives_crashes_and_removes_all_user_data(broker, prefix, tmp_path):
    with FaultHarness([broker], prefix, tmp_path, seed=4, score=True) as harness:
        service = harness.service
        harness.wait_until(lambda: len(harness.traffic.visits) > 50, "other users")
        harness.traffic.stop()
        harness.wait_until_consistent(check_training=True)
        publish_events(service, VISITS)
        expected_topics = {"events", "packs", "state", "places", "trails", "recommendations", "examples", "shards"}
        harness.wait_until(
            lambda: find_user_data(harness) == expected_topics | {"workers' files", "broker's files"},
            lambda: find_user_data(harness),
        )
        harness.wait_until(lambda: service.get_json(f"/v1/users/{USER}")["open_visits"] == [], "the last day to close")
        harness.wait_until(lambda: hash_id(USER) in harness.read_checkpoint_user_keys(), "the user's vector")
        assert find_user_data_in_copies(harness) == {"backup", "export"}
        abandoned = tmp_path / "data" / f"{prefix}worker-7"
        shutil.copytree(tmp_path / "data" / f"{prefix}worker-0", abandoned, ignore=shutil.ignore_patterns("*.dbtmp"))
        batches = [
            record for record in read_records(harness.address, f"{prefix}packs") if USER.encode() in record.value()
        ]

        # The worker is killed between its outputs and its state, and the learner before its checkpoint commit.
        hooks = ("after examples", "before checkpoints commit")
        for hook in hooks:
            harness.arm_hook(hook)
        publish_events(service, [{"type": "forget", "user": USER}])
        for hook in hooks:
            harness.wait_for_hook(hook)
        producer = Producer({"bootstrap.servers": harness.address})
        for batch in batches:
            producer.produce(batch.topic(), batch.value(), partition=batch.partition())
        assert producer.flush(60) == 0
        publish_events(service, VISITS)
        harness.wait_until(
            lambda: service.get_metric("trailcast_dropped_events_total", reason="erased") >= 12, "old events"
        )
        harness.wait_until(lambda: service.get(f"/v1/users/{USER}")[0] == 404, "the API to return 404")
        assert USER not in read_latest_recommendations(service)
        other_user_keys = {hash_id(visit["user"]) for visit in harness.traffic.visits}
        harness.wait_until(
            lambda: harness.read_checkpoint_user_keys() == other_user_keys, "the learner to keep all vectors but one"
        )
        assert not find_user_data_in_copies(harness)

        assert service.stop() == 0
        service.options["retention"] = 7
        service.start()
        harness.wait_until(
            lambda: not find_user_data(harness), lambda: f"the user's data to be removed from {find_user_data(harness)}"
        )
        assert read_latest_recommendations(service).keys() == {visit["user"] for visit in harness.traffic.visits}
    assert not any(pattern in service.log.read_bytes() for pattern in USER_DATA_PATTERNS)
