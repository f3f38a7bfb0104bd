"""Performance patches and bug workarounds for kafka-python 3.0."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka.record.default_records import DefaultRecordBatch as CompiledRecordBatch
from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import KafkaConnectionError, KafkaTimeoutError
from kafka.record.default_records import DefaultRecord, DefaultRecordBatch

_GROUP_JOIN_TIMEOUT_MS = 5000
_RECONNECT_POLL_MS = 100


class GroupConsumer(KafkaConsumer):
    """A consumer that completes a pending group join before it polls.

    kafka-python mishandles a join that outlasts the poll that started it. If the join completes between two polls,
    its result is discarded and another join starts. If a metadata change triggered the join, it is never resumed:
    the consumer stays outside its group permanently and logs nothing.
    """

    def poll(self, *args: Any, **kwargs: Any) -> Any:
        coordinator = self._coordinator
        if coordinator.rejoining:
            coordinator.request_rejoin()
        with suppress(KafkaTimeoutError):
            if not coordinator.need_rejoin() or coordinator.ensure_active_group(timeout_ms=_GROUP_JOIN_TIMEOUT_MS):
                return super().poll(*args, **kwargs)
        return {}


def install_coordinator_retry(producer: KafkaProducer) -> None:
    """Make a transactional `producer` retry a request after a connection error.

    If connecting to the coordinator raises, kafka-python discards the request and then waits for its response
    forever. If the connection is reported as not ready instead, the request is queued again.
    """
    client = producer._sender._client
    await_ready = client.await_ready

    def await_ready_without_raising(node_id: int, timeout_ms: int) -> bool:
        try:
            return await_ready(node_id, timeout_ms)
        except KafkaConnectionError:
            client.poll(timeout_ms=_RECONNECT_POLL_MS)
            return False

    client.await_ready = await_ready_without_raising


def install_commit_timeout(producer: KafkaProducer, timeout_seconds: float) -> None:
    """Make `commit_transaction` raise `KafkaTimeoutError` after `timeout_seconds`, instead of waiting forever."""
    manager = producer._transaction_manager
    begin_commit = manager.begin_commit

    def commit_with_timeout() -> Any:
        result = begin_commit()
        producer._sender.wakeup()
        if not result.wait(timeout_seconds * 1000):
            raise KafkaTimeoutError(f"the transaction was not committed within {timeout_seconds:g} s")
        return result

    manager.begin_commit = commit_with_timeout


def force_close_producer(producer: KafkaProducer) -> None:
    """Close `producer` and discard unsent records. If there are any, `close` alone raises and leaves it running."""
    producer._sender.force_close()
    with suppress(KafkaTimeoutError):
        producer.close(timeout=1)


def get_producer_epoch(producer: KafkaProducer) -> tuple[int, int]:
    """Return the producer id and epoch. kafka-python renews them after Kafka has aborted a transaction.

    The next `commit_transaction` then succeeds, although the earlier records of the transaction were discarded.
    """
    identity = producer._transaction_manager.producer_id_and_epoch
    return identity.producer_id, identity.epoch


def seek_with_epoch(consumer: KafkaConsumer, partition: TopicPartition, offset: int, leader_epoch: int) -> None:
    """Seek to `offset`, and have the broker check that the preceding record still has `leader_epoch` (KIP-320).

    If not, `poll` raises `LogTruncationError`. The public `seek`, and a committed offset, discard the epoch.
    """
    consumer._subscription.seek(partition, OffsetAndMetadata(offset, "", leader_epoch))


def set_fetch_wait(consumer: KafkaConsumer, min_bytes: int, max_wait_ms: int) -> None:
    """Change `fetch_min_bytes` and `fetch_max_wait_ms` of a running consumer, for which there is no public API."""
    consumer._fetcher.config.update(fetch_min_bytes=min_bytes, fetch_max_wait_ms=max_wait_ms)


def install_compiled_parser(consumer: KafkaConsumer) -> KafkaConsumer:
    """Make `consumer` parse record batches with aiokafka's compiled parser, and return it.

    kafka-python's parser is pure Python and costs three times as much per record as intake's event validation.
    kafka-python still handles checksums, aborted transactions and positions: it sees each batch as a single record.
    The consumer's records are `ParsedRecord` objects, which have no `topic` or `partition`.
    """
    consumer._fetcher.PartitionRecords = _CompiledPartitionRecords
    return consumer


class ParsedRecord(msgspec.Struct, gc=False):
    offset: int
    leader_epoch: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


class _SingleRecordBatch(DefaultRecordBatch):
    """A batch presented as one record, whose value is the list of its parsed records."""

    def __iter__(self) -> Iterator[DefaultRecord]:
        yield DefaultRecord(0, self.last_offset, 0, 0, None, list(CompiledRecordBatch(bytes(self._buffer))), [])


class _SingleRecordBatchReader:
    """Wraps the data batches of a fetch. Control batches and legacy message formats pass through unchanged."""

    def __init__(self, records: Any) -> None:
        self._records = records

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        return _SingleRecordBatch(batch._buffer) if batch and batch.magic == 2 and not batch.is_control_batch else batch


class _CompiledPartitionRecords(Fetcher.PartitionRecords):
    def _unpack_records(self, tp: Any, records: Any, *deserializers: Any) -> Iterator[Any]:
        for wrapper in super()._unpack_records(tp, _SingleRecordBatchReader(records), *deserializers):
            for record in wrapper.value if isinstance(wrapper.value, list) else [wrapper]:
                self.next_fetch_offset = record.offset + 1
                yield ParsedRecord(
                    record.offset, wrapper.leader_epoch, record.timestamp, record.key, record.value, record.headers
                )
