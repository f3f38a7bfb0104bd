"""Records and topics that Kafka loses are reported, and every input record has one outcome."""

import asyncio
import json
import os
from urllib.request import Request, urlopen

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from tests.support.service import create_service, publish_events, read_json_values, read_records
from trailcast.errors import TrailcastError
from trailcast.ops.broker import LocalBroker
from trailcast.ops.cli import main
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.kafka.worker import loss_acceptance
from trailcast.stream.kafka.worker.changelog import Changelog
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore, open_database

PREFIX = "loss."


def make_visits(start, stop):
    return [{"id": f"v{index}", "user": "u", "poi": "p", "time": 1_700_000_000 + index} for index in range(start, stop)]


@pytest.fixture(scope="module")
def own_broker(tmp_path_factory):
    """A broker that the tests may kill. It creates topics on demand, as Kafka does by default."""
    with LocalBroker(tmp_path_factory.mktemp("kafka"), port=0, config={"auto.create.topics.enable": "true"}) as broker:
        yield broker


@pytest.fixture(scope="module")
def admin(own_broker):
    return AdminClient({"bootstrap.servers": own_broker.address})


@pytest.fixture(scope="module")
def shared_service(own_broker, admin, tmp_path_factory):
    admin.create_topics([NewTopic("visits", 1, 1)])["visits"].result()
    options = {"score": False, "partitions": 2, "input_topics": ("visits",)}
    service = create_service(own_broker.address, PREFIX, tmp_path_factory.mktemp("service"), **options)
    # Faust has settings with these names.
    service.extra_environment = {"APP_VERSION": "1.4.2", "BROKER_URL": "not a URL", "F_LOOP": "none"}
    with service:
        yield service


@pytest.fixture
def service(shared_service):
    shared_service.wait_until(shared_service.is_ready, "readiness")
    return shared_service


def get_outcome_count(service, outcome):
    return service.get_metric("trailcast_input_records", outcome=outcome)


def wait_for_outcomes(service, **expected_counts):
    service.wait_until(
        lambda: all(get_outcome_count(service, name) == count for name, count in expected_counts.items()),
        f"the outcome counts {expected_counts}",
        60,
    )


def find_loss_reports(service, reason):
    return [record for record in read_json_values(service, "rejected") if record["reason"] == reason]


def delete_records(admin, topic):
    partitions = [TopicPartition(topic, index) for index in range(2)]
    ends = admin.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest()))
    cuts = [TopicPartition(topic, partition.partition, end.result().offset) for partition, end in ends.items()]
    for future in admin.delete_records(cuts).values():
        future.result()


def test_input_records_have_one_outcome_through_truncation_and_expiry(service, own_broker, admin):
    request = Request(service.url + "/v1/events", json.dumps(make_visits(0, 10)).encode())
    with urlopen(request) as response:
        assert response.status == 202
    publish_events(service, [b"not json", *make_visits(0, 1)])
    wait_for_outcomes(service, applied=10, duplicate=1, rejected=1)
    assert read_records(own_broker.address, "visits") == []

    # The log loses 20 records that were applied, and grows past its old end before intake reads it again.
    segments = {path: path.stat().st_size for path in own_broker.data_dir.glob(f"log/{PREFIX}events-*/*.log")}
    publish_events(service, make_visits(10, 30))
    wait_for_outcomes(service, applied=30)
    assert service.stop() == 0
    own_broker.kill()
    for path, size in segments.items():
        os.truncate(path, size)
    own_broker.start()
    publish_events(service, make_visits(30, 55))
    service.start()
    wait_for_outcomes(service, applied=55, duplicate=1, rejected=1, lost=0)
    assert [record["topic"] for record in find_loss_reports(service, "truncated")] == [PREFIX + "events"]

    # Both the unread input and the group's offsets expire.
    assert service.stop() == 0
    publish_events(service, [*make_visits(55, 75), {"type": "forget", "user": "u"}])
    delete_records(admin, PREFIX + "events")
    admin.delete_consumer_groups([PREFIX + "intake"])[PREFIX + "intake"].result()
    service.start()
    wait_for_outcomes(service, applied=55, duplicate=1, rejected=1, lost=21)
    (report,) = find_loss_reports(service, "expired")
    assert report["detail"] == f"offsets {report['offset']} to {report['offset'] + 20} expired before they were read"
    assert service.get_metric("trailcast_data_loss_timestamp_seconds", source="input") > 0


def test_worker_with_other_privacy_settings_cannot_join(service, tmp_path):
    other = create_service(service.settings.kafka.broker, PREFIX, tmp_path, ["worker"], score=False, partitions=2)
    other.options["min_visitors"] = 2
    try:
        assert other.start(wait=False).process.wait(60) == 2
    finally:
        other.stop()
    assert "min_visitors is 2, but 5 is stored" in other.log.read_text()


def test_state_topic_with_broker_defaults_is_rebuilt(service, admin):
    publish_events(service, [{"id": "v", "user": "survivor", "poi": "p", "time": 1_700_000_000}])
    service.wait_until(lambda: service.get_json("/v1/users/survivor"), "the user")
    assert service.stop() == 0
    admin.delete_topics([PREFIX + "state"])[PREFIX + "state"].result()
    admin.create_topics([NewTopic(PREFIX + "state", 1, 1)])[PREFIX + "state"].result()
    service.start()
    assert len(admin.list_topics(timeout=60).topics[PREFIX + "state"].partitions) == 2
    service.wait_until(lambda: service.get_json("/v1/users/survivor"), "the user")
    flags = ["--broker", service.settings.kafka.broker, "--prefix", PREFIX, "--partitions=2"]
    assert main(["topics", "--create", *flags]) == 0


def test_accept_loss_applies_to_one_incident(own_broker, tmp_path):
    settings = build_settings({"broker": own_broker.address, "prefix": "accept.", "accept_loss": True})
    topics.ensure_topics(settings, ["worker"])
    topic_ids = topics.fetch_state_topic_ids(settings.kafka)

    async def open_lost_partition(partition_index, directory_name):
        """Recover from a changelog that has lost all its records, after the first event batches have expired."""
        store = RocksDbStore(open_database(tmp_path / directory_name), b"position", topic_ids["state"])
        records = read_records(own_broker.address, "accept.state")
        changelog_start = sum(record.partition() == partition_index for record in records)
        store.record_gap(changelog_start)
        async with BatchProducer(settings.kafka) as producer:
            changelog = Changelog(settings, producer, topic_ids)
            await changelog.repair_changelog(partition_index, store, OffsetRange(changelog_start, 5, 5))

    asyncio.run(open_lost_partition(0, "first"))
    asyncio.run(open_lost_partition(1, "first, other partition"))
    with pytest.raises(TrailcastError, match="--accept-loss has already been used"):
        asyncio.run(open_lost_partition(0, "second"))
    loss_acceptance.reset_acceptance(settings.kafka)
    asyncio.run(open_lost_partition(0, "second, accepted"))
