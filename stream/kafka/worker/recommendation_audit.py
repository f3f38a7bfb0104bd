"""Replacement of stored recommendations that show a withdrawn POI or category, or that a stale worker wrote."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaTimeoutError

from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.client.writer_epoch import EpochFilter, get_writer_epoch
from trailcast.stream.kafka.worker.processor import Worker
from trailcast.stream.kafka.worker.subscriptions import open_consumer
from trailcast.stream.schema.event_batches import get_partition_index
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.settings import Settings

log = logging.getLogger(__name__)
_INTERVAL_SECONDS = 3
_MAX_POLL_RECORDS = 2000
_MAX_CANDIDATES = 10_000
_MAX_BLOCKING_SECONDS = 0.01
"""Checks share the event loop with live recommendations."""
ValueFilter = Callable[[bytes], bool]


def build_name_filter(names: set[str]) -> ValueFilter:
    """Return a fast test of whether a JSON document may contain one of `names` as a string.

    >>> list(map(build_name_filter({"p1"}), [b'{"poi":"p1"}', b'{"poi":"p12"}']))
    [True, False]
    """
    tokens = {msgspec.json.encode(name).split(b'"')[1] for name in names}
    return lambda value: not tokens.isdisjoint(value.split(b'"'))


class RecommendationAuditor:
    """Reads the recommendations of this worker's users back from Kafka, and requests a refresh of the wrong ones.

    It reads all of them after each assignment and each withdrawal, and otherwise only others' new records. So
    nothing has to be stored: an audit that a crash interrupts is repeated by the next owner.
    """

    def __init__(self, settings: Settings, worker: Worker, producer: BatchProducer, recommender: Recommender) -> None:
        self._settings, self._worker, self._producer, self._recommender = settings, worker, producer, recommender
        self._topic, self._partition_count = settings.kafka.topic_names.recommendations, settings.windows.partitions
        self._epoch_filter = EpochFilter()
        self._audited_epoch: int | None = None

    async def run(self) -> None:
        async with open_consumer(self._settings.kafka) as consumer:
            while True:
                await asyncio.sleep(_INTERVAL_SECONDS)
                try:
                    await self._audit_partitions(consumer)
                except KafkaTimeoutError:
                    self._audited_epoch = None

    async def _audit_partitions(self, consumer: AIOKafkaConsumer) -> None:
        worker, withdrawn_names = self._worker, self._recommender.catalog.take_withdrawn_names()
        if not worker.assigned or not all(map(worker.get_partition, worker.assigned)):
            self._audited_epoch = None
            return
        epoch, value_filter = worker.writer_epoch, build_name_filter(withdrawn_names) if withdrawn_names else None
        if epoch != self._audited_epoch:
            value_filter = bool
        if value_filter:
            indexes = await worker.list_recommendation_partitions(list(worker.assigned))
            await self._producer.wait_for_acks()
            consumer.assign([TopicPartition(self._topic, index) for index in indexes])
            await consumer.seek_to_beginning()
            self._epoch_filter = EpochFilter()
        if user_ids := await self._find_wrong_recommendations(consumer, value_filter):
            log.info("replacing %d stored recommendations", len(user_ids))
            await worker.send_refresh_requests(self._producer, user_ids)
        self._audited_epoch = epoch

    async def _find_wrong_recommendations(
        self, consumer: AIOKafkaConsumer, value_filter: ValueFilter | None
    ) -> set[str]:
        """Read to the end, and return the users whose last record is stale, or passes the filter and is outdated."""
        wrong_users: set[str] = set()
        candidates: dict[str, bytes] = {}
        end_offsets = await consumer.end_offsets(list(consumer.assignment()))
        if not value_filter:
            await self._skip_own_records(consumer)
        while any([await consumer.position(partition) < end for partition, end in end_offsets.items()]):
            for records in (await consumer.getmany(timeout_ms=1000, max_records=_MAX_POLL_RECORDS)).values():
                for record in records:
                    user_id = (record.key or b"").decode(errors="replace")
                    wrong_users.discard(user_id)
                    candidates.pop(user_id, None)
                    if user_id and self._is_stale(user_id, record):
                        wrong_users.add(user_id)
                    elif value_filter and record.value and value_filter(record.value):
                        candidates[user_id] = record.value
            if len(candidates) > _MAX_CANDIDATES:
                wrong_users |= await self._select_outdated_users(candidates)
                candidates = {}
            await asyncio.sleep(0)
        return wrong_users | await self._select_outdated_users(candidates)

    async def _skip_own_records(self, consumer: AIOKafkaConsumer) -> None:
        """Seek past the new records if this worker wrote all of them. Usually nothing is then left to read."""
        if len(await self._producer.producer.partitions_for(self._topic)) != self._partition_count:
            return  # An output partition then holds the users of several partitions, each with its own epochs.
        await self._producer.wait_for_acks()
        for partition in consumer.assignment():
            own_offsets = self._producer.written_offsets.get(partition, range(0))
            if await consumer.position(partition) in own_offsets:
                consumer.seek(partition, own_offsets.stop)
                self._epoch_filter.is_stale(partition.partition, self._producer.headers)  # Records the epoch.

    def _is_stale(self, user_id: str, record: Any) -> bool:
        """This worker's own records never count: a later deployment may be writing to the same topic."""
        partition_index = get_partition_index(user_id, self._partition_count)
        return (
            self._epoch_filter.is_stale(partition_index, record.headers)
            and get_writer_epoch(record.headers) != self._worker.writer_epoch
        )

    async def _select_outdated_users(self, values_by_user: dict[str, bytes]) -> set[str]:
        outdated_users, last_yield_time = set(), time.monotonic()
        for user_id, value in values_by_user.items():
            partition = self._worker.get_partition(get_partition_index(user_id, self._partition_count))
            if partition and self._recommender.is_outdated(value, partition.get_user(user_id)):
                outdated_users.add(user_id)
            if time.monotonic() > last_yield_time + _MAX_BLOCKING_SECONDS:
                await asyncio.sleep(0)
                last_yield_time = time.monotonic()
        return outdated_users
