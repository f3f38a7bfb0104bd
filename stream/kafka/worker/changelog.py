"""The `state` topic: appending a partition's rows, and repairing it after Kafka has lost records."""

import asyncio
import itertools
import logging
from collections.abc import Iterator

from trailcast.errors import TrailcastError
from trailcast.stream import metrics
from trailcast.stream.kafka.admin.topics import BATCH_TOPIC_KEY, STATE_TOPIC_KEY
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.kafka.worker import loss_acceptance
from trailcast.stream.schema.outputs import RejectedRecord, encode_json
from trailcast.stream.settings import Settings
from trailcast.stream.state.cursor import CURSOR_KEY
from trailcast.stream.state.pois.poi_statistics import POI_ROW_TAGS
from trailcast.stream.state.storage.rocksdb_store import METADATA_KEY, ChangelogMetadata, RocksDbStore
from trailcast.stream.state.storage.rows import ROW_HEADER, Row

log = logging.getLogger(__name__)
_ROWS_PER_WRITE = 2000
_BASE_OFFSET_STEP = 2**44
"""Greater than any offset that a partition will reach."""


class Changelog:
    """Writes the changelog. `topic_ids` is the result of `fetch_state_topic_ids`."""

    def __init__(self, settings: Settings, producer: BatchProducer, topic_ids: dict[str, str]) -> None:
        self._producer, self._topic_ids = producer, topic_ids
        self._topic_names, self._intake_group = settings.kafka.topic_names, settings.kafka.prefix + "intake"
        self._kafka_settings, self._accept_loss = settings.kafka, settings.service.accept_loss
        self._has_accepted_loss = False

    async def append_rows(self, partition_index: int, position: int, rows: list[Row]) -> int:
        """Append `rows` directly after offset `position`, and return the last row's offset.

        Raises:
            TrailcastError: The offsets show that another writer has appended to the partition.
        """
        batches = await self._producer.send_records(self._topic_names.state, partition_index, rows)
        await self._producer.wait_for_acks()
        for send_future, row_count in batches:
            if (actual_offset := send_future.result().offset) != position + 1:
                raise TrailcastError(
                    f"another worker wrote the changelog of partition {partition_index}: "
                    f"expected offset {position + 1}, got {actual_offset}"
                )
            position += row_count
        return position

    async def repair_changelog(
        self, partition_index: int, store: RocksDbStore, offset_range: OffsetRange
    ) -> ChangelogMetadata:
        """Make the store, the changelog and the event batch topic consistent, and return the resulting metadata.

        The metadata row is always written. Its epoch marks every later record of a previous owner as stale.

        Raises:
            TrailcastError: Data has been lost, and `accept_loss` is not set or has been used.
        """
        self._has_accepted_loss = False
        if not store.is_complete:
            await self._reset_incomplete_state(partition_index, store, offset_range)
        stored_metadata = store.metadata or ChangelogMetadata(topic_ids=self._topic_ids)
        base_offset, resume_offset = await self._resolve_offsets(partition_index, store, stored_metadata, offset_range)
        metadata = ChangelogMetadata(
            topic_ids=self._topic_ids,
            complete_from_offset=stored_metadata.complete_from_offset,
            base_offset=base_offset,
            resume_offset=resume_offset,
        )
        is_changelog_complete = (
            store.is_complete
            and not store.has_other_topic_id
            and offset_range.changelog_start <= metadata.complete_from_offset
        )
        if not is_changelog_complete or stored_metadata.topic_ids != metadata.topic_ids:
            await self.rewrite_changelog(partition_index, store, metadata)
        else:
            await self._write_rows(partition_index, store, [metadata.encode_row()])
        if self._has_accepted_loss:
            await asyncio.to_thread(loss_acceptance.record_acceptance, self._kafka_settings, partition_index)
        return metadata

    async def rewrite_changelog(self, partition_index: int, store: RocksDbStore, metadata: ChangelogMetadata) -> None:
        """Append every row of `store`. The metadata row comes last, and marks all earlier offsets as unnecessary."""
        metadata.complete_from_offset = store.position + 1
        for rows in _split_rows(row for row in store.iterate_rows() if row[0] not in (METADATA_KEY, CURSOR_KEY)):
            poi_rows = [(key, value) for key, value in rows if key[:1] in POI_ROW_TAGS]
            await self._producer.send_records(self._topic_names.pois, partition_index, poi_rows)
            await self._write_rows(partition_index, store, rows)
        if cursor_row := store.get(CURSOR_KEY):
            await self._write_rows(partition_index, store, [(CURSOR_KEY, cursor_row)])
            log.warning("rewrote the changelog of partition %d from the local state", partition_index)
        await self._write_rows(partition_index, store, [metadata.encode_row()])
        store.mark_synchronized()

    async def _reset_incomplete_state(
        self, partition_index: int, store: RocksDbStore, offset_range: OffsetRange
    ) -> None:
        """Delete all rows of an incomplete store, if Kafka retains every event batch needed to rebuild it."""
        metadata = store.metadata
        is_original_topic = not metadata or (
            metadata.topic_ids[BATCH_TOPIC_KEY] == self._topic_ids[BATCH_TOPIC_KEY] and not metadata.base_offset
        )
        if offset_range.batch_start or not is_original_topic or _read_next_offset(store) > offset_range.batch_end:
            await self._handle_data_loss(
                partition_index,
                source=STATE_TOPIC_KEY,
                detail=f"{self._topic_names.state} partition {partition_index} is incomplete, "
                "and the event batches needed to rebuild it have expired",
                fix="start only the worker that last owned this partition, with its --data-dir",
            )
        elif store.position >= 0:
            log.warning(
                "the state of partition %d is incomplete; rebuilding it from the event batches", partition_index
            )
            keys = itertools.chain((METADATA_KEY, CURSOR_KEY), (key for key, _ in store.iterate_rows()))
            for tombstones in _split_rows((key, None) for key in keys):
                await self._write_rows(partition_index, store, tombstones)

    async def _resolve_offsets(
        self, partition_index: int, store: RocksDbStore, metadata: ChangelogMetadata, offset_range: OffsetRange
    ) -> tuple[int, int]:
        """Return the `base_offset` and `resume_offset` with which processing continues."""
        batch_topic = self._topic_names.event_batches
        expected_offset = max(_read_next_offset(store), metadata.resume_offset) - metadata.base_offset
        is_recreated = metadata.topic_ids[BATCH_TOPIC_KEY] != self._topic_ids[BATCH_TOPIC_KEY]
        if is_recreated or expected_offset > offset_range.batch_end:
            await self._handle_data_loss(
                partition_index,
                source=BATCH_TOPIC_KEY,
                detail=f"{batch_topic} partition {partition_index} was recreated or truncated; events may be missing",
                fix=f"stop the service, delete the topic {batch_topic} and the group {self._intake_group} "
                "so that the input is read again, and start it with --accept-loss",
            )
            highest_offset = max(metadata.base_offset, _read_next_offset(store))
            base_offset = (highest_offset // _BASE_OFFSET_STEP + 1) * _BASE_OFFSET_STEP
            return base_offset, base_offset + offset_range.batch_start
        if expected_offset < offset_range.batch_start:
            detail = f"offsets {expected_offset} to {offset_range.batch_start - 1} expired before they were read"
            await self._report_data_loss(
                partition_index, BATCH_TOPIC_KEY, detail, topic=batch_topic, offset=expected_offset
            )
            return metadata.base_offset, metadata.base_offset + offset_range.batch_start
        return metadata.base_offset, metadata.resume_offset

    async def _write_rows(self, partition_index: int, store: RocksDbStore, rows: list[Row]) -> None:
        store.write_rows(rows, await self.append_rows(partition_index, store.position, rows))

    async def _handle_data_loss(self, partition_index: int, source: str, detail: str, fix: str) -> None:
        """Report the loss and continue if the operator has accepted it, and raise otherwise."""
        metrics.DATA_LOSS_TIME.labels(source).set_to_current_time()
        if not self._accept_loss:
            raise TrailcastError(f"{detail}. To avoid data loss, {fix}. To continue anyway, pass --accept-loss once")
        if await asyncio.to_thread(loss_acceptance.is_acceptance_used, self._kafka_settings, partition_index):
            raise TrailcastError(
                f"{detail}. To avoid data loss, {fix}. --accept-loss has already been used for an earlier incident; "
                "to continue anyway, start once without it, and then with it"
            )
        self._has_accepted_loss = True
        await self._report_data_loss(partition_index, source, detail)

    async def _report_data_loss(
        self, partition_index: int, source: str, detail: str, topic: str | None = None, offset: int | None = None
    ) -> None:
        log.error("partition %d continues after data loss: %s", partition_index, detail)
        record = RejectedRecord(
            reason="expired", field=None, detail=detail, topic=topic, partition=partition_index, offset=offset
        )
        metrics.REJECTED.labels(record.reason).inc()
        metrics.DATA_LOSS_TIME.labels(source).set_to_current_time()
        await self._producer.send_records(self._topic_names.rejected, 0, [(None, encode_json(record))])
        await self._producer.wait_for_acks()


def _read_next_offset(store: RocksDbStore) -> int:
    """Return the logical offset of the first event batch after the stored cursor."""
    cursor_row = store.get(CURSOR_KEY)
    return ROW_HEADER.unpack_from(cursor_row)[0] + 1 if cursor_row else 0


def _split_rows(rows: Iterator[Row]) -> Iterator[list[Row]]:
    while chunk := list(itertools.islice(rows, _ROWS_PER_WRITE)):
        yield chunk
