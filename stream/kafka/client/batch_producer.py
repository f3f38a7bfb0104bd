"""An aiokafka producer that sends whole record batches, which is much cheaper than sending single records."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaTimeoutError, ProducerClosed

from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.settings.kafka import KafkaSettings

KeyValue = tuple[bytes | None, bytes | None]
PendingBatch = tuple[asyncio.Future, int]
"""A batch's send future and its record count."""
_MAX_BATCH_BYTES = 2**19
_MAX_PENDING_BATCHES = 256
_STOP_TIMEOUT_SECONDS = 5


class BatchProducer:
    """An idempotent producer. `before_send` is called before each batch is queued, and may raise to prevent it.

    It retries for as long as the broker is unreachable, so the caller must enforce a deadline. Every record gets
    `headers`.

    Attributes:
        written_offsets: By topic and partition index, the latest consecutive offsets that hold only this producer's
            records. `wait_for_acks` updates it.
    """

    def __init__(self, settings: KafkaSettings, before_send: Callable[[], None] = lambda: None) -> None:
        self.headers: list[tuple[str, bytes]] = []
        self._before_send = before_send
        self._is_sending_disabled = False
        self.written_offsets: dict[tuple[str, int], range] = {}
        self._pending_batches: dict[asyncio.Future, int] = {}
        self.producer = AIOKafkaProducer(
            **connection.build_client_options(settings),
            enable_idempotence=True,
            max_batch_size=_MAX_BATCH_BYTES,
            max_request_size=connection.MAX_INTERNAL_RECORD_BYTES,
        )

    async def __aenter__(self) -> Self:
        try:
            await self.producer.start()
        except BaseException:
            await self.producer.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        # `stop` flushes first, and an idempotent producer retries for as long as the broker is unreachable.
        await asyncio.wait([asyncio.ensure_future(self.producer.stop())], timeout=_STOP_TIMEOUT_SECONDS)

    async def send_records(self, topic: str, partition_index: int, records: Iterable[KeyValue]) -> list[PendingBatch]:
        """Queue `records` in order, and include them in the next `wait_for_acks`."""
        batches = await self.enqueue_records(topic, partition_index, records)
        self._pending_batches.update(batches)
        if len(self._pending_batches) > _MAX_PENDING_BATCHES:
            await self.wait_for_acks()
        return batches

    async def send_keyed_records(self, topic: str, records: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Like `send_records`, but send each record to the partition that Kafka's Java client assigns to its key."""
        for partition_index, partition_records in (await self.group_by_partition(topic, records)).items():
            await self.send_records(topic, partition_index, partition_records)

    async def group_by_partition(
        self, topic: str, records: Iterable[tuple[bytes, bytes | None]]
    ) -> dict[int, list[KeyValue]]:
        partition_count = len(await self.producer.partitions_for(topic))
        groups: dict[int, list[KeyValue]] = {}
        for record in records:
            groups.setdefault(get_partition_index(record[0].decode(), partition_count), []).append(record)
        return groups

    async def enqueue_records(
        self, topic: str, partition_index: int, records: Iterable[KeyValue]
    ) -> list[PendingBatch]:
        """Queue `records` in order. The caller must await the returned futures: `wait_for_acks` does not."""
        batches = []
        for batch in self._build_batches(records):
            batches.append((await self._enqueue_batch(topic, partition_index, batch), batch.record_count()))
        return batches

    def disable_sending(self) -> None:
        """Make every later send raise `ProducerClosed`."""
        self._is_sending_disabled = True

    async def wait_for_acks(self) -> None:
        """Wait until Kafka has acknowledged all sent records. A failure is raised in every task that waits."""
        for send_future in list(self._pending_batches):
            metadata = await send_future
            if record_count := self._pending_batches.pop(send_future, 0):
                key = (metadata.topic, metadata.partition)
                previous = self.written_offsets.get(key)
                start = previous.start if previous and previous.stop == metadata.offset else metadata.offset
                self.written_offsets[key] = range(start, metadata.offset + record_count)

    async def _enqueue_batch(self, topic: str, partition_index: int, batch: Any) -> asyncio.Future:
        while True:
            if self._is_sending_disabled:
                raise ProducerClosed
            self._before_send()
            with suppress(KafkaTimeoutError):  # The queue is still full, and the batch has not been added.
                return await self.producer.send_batch(batch, topic, partition=partition_index)

    def _build_batches(self, records: Iterable[KeyValue]) -> Iterator[Any]:
        batch, headers = None, self.headers
        for key, value in records:
            if batch is None or batch.append(key=key, value=value, timestamp=None, headers=headers) is None:
                if batch is not None:
                    yield batch
                batch = self.producer.create_batch()
                batch.append(key=key, value=value, timestamp=None, headers=headers)
        if batch is not None:
            yield batch
