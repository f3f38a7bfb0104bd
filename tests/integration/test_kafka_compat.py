"""Contract tests for the patches in `stream.kafka.compat`, against the real libraries and a Kafka broker."""

import asyncio
import time
from contextlib import closing

import pytest
from confluent_kafka import Consumer, Producer
from confluent_kafka import TopicPartition as ConfluentPartition
from confluent_kafka.admin import AdminClient, NewPartitions
from kafka import TopicPartition
from kafka.errors import IllegalSaslStateError, KafkaConnectionError

from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat import faust_adapter, kafka_python_patches
from trailcast.stream.kafka.compat.kafka_python_patches import (
    install_compiled_parser,
    install_coordinator_retry,
    set_fetch_wait,
)
from trailcast.stream.kafka.compat.sasl_connection import open_sasl_connection
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.storage.rocksdb_store import open_database
from trailcast.stream.state.storage.rows import ROW_HEADER

CHANGELOG_ROWS = [(b"u%d" % index, ROW_HEADER.pack(index, 0) + b"value") for index in range(3)]


def create_topics(settings, *topics):
    with connection.create_admin_client(settings) as admin:
        admin.create_topics({topic: {"num_partitions": 1, "replication_factor": 1} for topic in topics})
        admin.wait_for_topics(list(topics), 60_000)


def write_records(settings, topic, records):
    producer = Producer({"bootstrap.servers": settings.broker})
    for key, value in records:
        producer.produce(topic, value, key, partition=0)
    assert producer.flush(60) == 0


@pytest.fixture
def settings(broker, prefix):
    return KafkaSettings(broker=broker.address, prefix=prefix)


@pytest.fixture
def topic(settings):
    create_topics(settings, settings.topic_names.events)
    return settings.topic_names.events


def test_group_consumer_joins_and_rebalances_with_nonblocking_polls(settings, topic):
    admin = AdminClient({"bootstrap.servers": settings.broker})
    with closing(connection.create_consumer(settings, "group", metadata_max_age_ms=200)) as consumer:
        consumer.subscribe([topic])
        for partition_count in (1, 2):
            deadline = time.monotonic() + 60
            while len(consumer.assignment()) < partition_count and time.monotonic() < deadline:
                consumer.poll(0)
                time.sleep(0.2)  # The join completes between two polls.
            assert len(consumer.assignment()) == partition_count
            admin.create_partitions([NewPartitions(topic, partition_count + 1)])[topic].result()


def test_compiled_parser_is_used_and_skips_aborted_transactions(settings, topic):
    producer = Producer({"bootstrap.servers": settings.broker, "transactional.id": settings.prefix + "writer"})
    producer.init_transactions(60)
    for value, end_transaction in [
        (b"aborted", producer.abort_transaction),
        (b"committed", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(topic, value)
        assert producer.flush(60) == 0
        end_transaction(60)
    with closing(install_compiled_parser(connection.create_consumer(settings))) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        records = []
        while consumer.position(TopicPartition(topic, 0)) < 4:  # Two records and two transaction markers.
            records += connection.read_to_end(consumer, [TopicPartition(topic, 0)])
    assert [(record.offset, record.value) for record in records] == [(2, b"committed")]
    assert isinstance(records[0], kafka_python_patches.ParsedRecord) and records[0].leader_epoch == 0
    assert kafka_python_patches.CompiledRecordBatch.__module__.startswith("aiokafka.record._crecords")


def test_fetch_wait_applies_to_running_consumer(settings, topic):
    write_records(settings, topic, [(None, b"value")])
    with closing(connection.create_consumer(settings)) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        assert consumer.position(TopicPartition(topic, 0)) == 0
        set_fetch_wait(consumer, min_bytes=2**16, max_wait_ms=2000)
        start_time = time.monotonic()
        assert consumer.poll(30_000)
        assert time.monotonic() - start_time > 1.9


@pytest.mark.timeout(90)
def test_transaction_request_is_retried_after_coordinator_connection_error(settings):
    with closing(connection.create_producer(settings, transactional_id=settings.prefix + "writer")) as producer:
        client, pending_errors = producer._sender._client, [KafkaConnectionError()]
        await_ready = client.await_ready

        def fail_once(node_id, timeout_ms):
            if pending_errors:
                raise pending_errors.pop()
            return await_ready(node_id, timeout_ms)

        client.await_ready = fail_once
        install_coordinator_retry(producer)
        producer.init_transactions()  # Without the patch, this never returns.
        assert not pending_errors


def test_sasl_handshake_identifies_listener_without_sasl(broker):
    """Each SASL mechanism's exchange is covered in test_secure_cluster.py."""
    with open_sasl_connection(broker.address, tls_context=None) as sasl_connection:
        assert sasl_connection.send_handshake().error_code == IllegalSaslStateError.errno


class FaustHarness:
    """A `PartitionHandler` that records its calls, and the adapter that drives it."""

    def __init__(self, settings, directory, runner):
        self.settings, self.directory, self.runner = settings, directory, runner
        self.stores, self.offset_ranges, self.batch_offsets, self.rewind_offsets = {}, {}, [], {}
        self.error = None

    async def start_adapter(self):
        self.adapter = faust_adapter.FaustAdapter(
            self.settings,
            self,
            bootstrap_servers=[self.settings.broker],
            credentials=None,
            request_timeout_seconds=connection.get_request_timeout(self.settings),
            max_fetch_bytes=connection.MAX_FETCH_BYTES,
            state_directory=self.directory,
            changelog_topic_id="topic-id",
            client_id="http://worker",
        )
        self.task = asyncio.create_task(self.adapter.run())

    async def assign_partitions(self, stores, offset_ranges):
        self.stores, self.offset_ranges = stores, offset_ranges

    async def revoke_partitions(self):
        self.stores = {}

    def replay_changelog(self, store, records):
        store.write_rows([(record.key, record.value) for record in records], records[-1].offset)

    async def process_batches(self, records):
        if self.error:
            raise self.error
        self.batch_offsets += [record.offset for record in records[0]]
        rewind_offsets, self.rewind_offsets = self.rewind_offsets, {}
        return rewind_offsets

    def wait_until(self, condition):
        async def poll_condition():
            async with asyncio.timeout(90):
                while not condition():
                    await asyncio.sleep(0.01)

        self.runner.run(poll_condition())

    def send_batch(self, size_bytes=1):
        write_records(self.settings, self.settings.topic_names.event_batches, [(None, bytes(size_bytes))])


@pytest.fixture
def faust_harness(settings, tmp_path, monkeypatch):
    """An adapter that has recovered `CHANGELOG_ROWS` and received one event batch."""
    names, opened_paths = settings.topic_names, []
    monkeypatch.setattr(faust_adapter, "open_database", lambda path: opened_paths.append(path) or open_database(path))
    create_topics(settings, names.state, names.event_batches)
    write_records(settings, names.state, CHANGELOG_ROWS)
    with asyncio.Runner() as runner:
        harness = FaustHarness(settings, tmp_path, runner)
        harness.opened_paths = opened_paths
        harness.send_batch()
        runner.run(harness.start_adapter())
        try:
            harness.wait_until(lambda: harness.adapter.is_recovered and harness.batch_offsets)
            yield harness
        finally:
            runner.run(harness.adapter.leave_group())


def test_faust_recovers_changelog_into_custom_database(faust_harness):
    """Covers `_new_store`, `_open_for_partition`, `_db_for_partition` and `highwaters`."""
    assert [path.is_relative_to(faust_harness.directory) for path in faust_harness.opened_paths] == [True]
    assert list(faust_harness.stores[0].iterate_rows()) == CHANGELOG_ROWS
    assert faust_harness.adapter.changelog_positions == [2]
    assert faust_harness.offset_ranges == {0: OffsetRange(changelog_start=0, batch_start=0, batch_end=1)}


def test_faust_table_reads_store_position_and_never_writes(faust_harness):
    """Covers `persisted_offset` and `apply_changelog_batch`."""
    table = faust_harness.adapter._table
    faust_harness.stores[0].record_gap(10)  # Advances the position in memory only.
    assert table.persisted_offset(faust_adapter.TP(faust_harness.settings.topic_names.state, 0)) == 9
    table.apply_changelog_batch([object()])  # Faust's own store would raise for this event.


def test_faust_fetches_reach_handler_and_rewind_on_request(faust_harness):
    """Covers `_new_transport`, `_getmany` and `seek_wait`."""
    faust_harness.rewind_offsets = {0: 0}
    faust_harness.send_batch()
    faust_harness.wait_until(lambda: len(faust_harness.batch_offsets) >= 4)
    assert faust_harness.batch_offsets == [0, 1, 0, 1]
    assert faust_harness.adapter.get_lag({0: 1}) == 1


def test_faust_commit_sets_group_offset(faust_harness, settings):
    faust_harness.runner.run(faust_harness.adapter.commit_offsets({0: 1}))
    with closing(Consumer({"bootstrap.servers": settings.broker, "group.id": settings.prefix + "worker"})) as consumer:
        (committed,) = consumer.committed([ConfluentPartition(settings.topic_names.event_batches, 0)], timeout=60)
    assert committed.offset == 1


def test_faust_fetch_wait_shortens_while_busy(faust_harness):
    fetcher = faust_harness.adapter._app.consumer._thread._consumer._fetcher
    assert "_fetch_max_wait_ms" in type(fetcher).__init__.__code__.co_names  # aiokafka still uses this attribute.
    assert fetcher._fetch_max_wait_ms == 500
    faust_harness.send_batch(size_bytes=1000)
    faust_harness.wait_until(lambda: fetcher._fetch_max_wait_ms == 25)
    faust_harness.wait_until(lambda: fetcher._fetch_max_wait_ms == 500)


def test_faust_adapter_raises_handler_error(faust_harness):
    faust_harness.error = ValueError("handler failed")
    faust_harness.send_batch()
    faust_harness.wait_until(faust_harness.task.done)
    assert faust_harness.task.exception() is faust_harness.error
