"""Taking a consistent backup of a service that keeps running."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trailcast.errors import TrailcastError
from trailcast.stream.backup.directory import BackupManifest, BackupWriter, ResumePosition
from trailcast.stream.backup.temporary_store import open_temporary_store
from trailcast.stream.kafka.backup.group_offsets import fetch_input_positions, wait_for_intake
from trailcast.stream.kafka.backup.state_reader import LoadedCheckpoint, StateReader
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.cursor import Cursor


def create_backup(settings: KafkaSettings, stored_settings: dict[str, Any], directory: Path) -> BackupManifest:
    """Write a backup that holds exactly the input before its `input_positions`, as rows or as pending events."""
    writer = BackupWriter(directory)
    with closing(StateReader(settings)) as reader:
        # 1. Copy each partition's latest checkpoint. They may be minutes apart.
        checkpoints = [_copy_rows(reader, writer, index) for index in range(reader.partition_count)]
        hold_states = {bool(checkpoint.cursor.held_at) for checkpoint in checkpoints}
        if len(hold_states) > 1:
            raise TrailcastError("only some partitions hold their trails; repeat `trailcast cutover`, then the backup")
        # 2. Choose input positions after all checkpoints. Intake commits only what the event batches hold.
        if is_held := True in hold_states:
            wait_for_intake(settings)  # Producers may have moved to a cluster on which this input is not available.
        positions = fetch_input_positions(settings, [checkpoint.cursor for checkpoint in checkpoints])
        # 3. Copy the events between each checkpoint and those positions, and all that partitions have forwarded.
        for checkpoint in checkpoints:
            batches = _select_pending_events(reader.read_pending_batches(checkpoint), checkpoint.cursor, positions)
            writer.write_batches(checkpoint.partition_index, batches)
    # 4. Copy the model, and write the checksums.
    with closing(ModelStore(settings)) as model_store:
        model = model_store.read_served_model()
    manifest = BackupManifest(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        partition_count=len(checkpoints),
        settings=stored_settings | model.header.model_config,
        input_positions=positions,
        is_holding_trails=is_held,
    )
    writer.commit_backup(manifest, model)
    return manifest


def _copy_rows(reader: StateReader, writer: BackupWriter, partition_index: int) -> LoadedCheckpoint:
    with open_temporary_store(writer.staging_directory) as store:
        checkpoint = reader.load_checkpoint(partition_index, store)
        if checkpoint.cursor.held_at and store.get_due_keys(checkpoint.cursor.held_at, 1):
            raise TrailcastError("the service is still sending the trails that were due before the hold; try again")
        writer.write_rows(partition_index, ((key, value) for key, value in store.iterate_rows() if value))
    return checkpoint


def _select_pending_events(
    batches: Iterable[EventBatch], cursor: Cursor, positions: list[ResumePosition]
) -> Iterator[EventBatch]:
    """Drop the events that `cursor` has applied, and those that a restored service will read from the input."""
    positions_by_source = {(position.topic_id, position.partition_index): position for position in positions}
    for batch in batches:
        events, source = batch.events, batch.source
        if batch.offsets:
            start_offset, end_offset = cursor.advance_sender(batch) + 1, math.inf
            position = positions_by_source.get((source.topic_id, source.partition_index)) if source else None
            # A record of an earlier epoch precedes the position, even if a truncation has left its offset higher.
            if source and position and source.leader_epoch >= position.leader_epoch:
                end_offset = position.offset
            offsets = zip(events, batch.offsets, strict=True)
            events = [event for event, offset in offsets if start_offset <= offset < end_offset]
        if events:
            yield EventBatch(events)
