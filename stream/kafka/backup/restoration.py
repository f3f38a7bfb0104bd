"""Writing a backup to the topics of a deployment that has never run."""

import hashlib
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
from kafka import TopicPartition

from trailcast.errors import UsageError
from trailcast.fed_agg.messages import Model
from trailcast.stream.backup.directory import Backup
from trailcast.stream.backup.repartitioning import Repartitioner
from trailcast.stream.kafka.admin import shared_settings, topics
from trailcast.stream.kafka.admin.batch_writer import BatchWriter
from trailcast.stream.kafka.backup.blocking_producer import SendRecords, open_blocking_producer
from trailcast.stream.kafka.backup.group_offsets import commit_input_positions, fetch_end_offsets
from trailcast.stream.kafka.backup.restore_marker import RESTORE_BLOB
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.model_store import SERVED_BLOB, ModelStore, get_model_blob_name
from trailcast.stream.kafka.worker.checkpointer import encode_training_records
from trailcast.stream.schema.event_batches import BatchEntry, EventBatch, RefreshRequest, TrailHold
from trailcast.stream.schema.training_records import TrainingRecord, group_by_shard
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.pois.poi_statistics import POI_ROW_TAGS
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.storage.rocksdb_store import ChangelogMetadata
from trailcast.stream.state.storage.rows import Row

_BASE_OFFSET = 2**44
"""The logical offset of the first event batch in Kafka. The batches that rebuild the rows have lower ones."""


class RestoreResult(NamedTuple):
    """`resumed_topics` are the input topics of the backup that exist on this cluster."""

    user_count: int
    is_retraining: bool
    resumed_topics: list[str]


def restore_backup(backup: Backup, settings: Settings) -> RestoreResult:
    """Restore `backup` under the prefix of `settings`. After an interruption, the same call starts over."""
    kafka, model = settings.kafka, backup.read_model()
    is_retraining = model.header.model_config != settings.get_model_config()  # An untrained model has no config.
    restore_id = _compute_restore_id(backup, settings)
    _check_prefix_unused(kafka, restore_id)
    topics.ensure_topics(settings, ["aggregator"])
    with closing(ModelStore(kafka)) as model_store:
        # 1. Write the marker that keeps `trailcast run` from starting, before the workers' topics exist.
        with closing(BlobWriter(model_store, "aggregator")) as writer:
            writer.write_blobs({RESTORE_BLOB: Blob(restore_id)})
        # 2. Write the state, and the position in the input.
        topics.ensure_topics(settings)
        shared_settings.store_shared_settings(settings)
        user_count = _restore_state(backup, settings, is_retraining)
        resumed_topics = commit_input_positions(kafka, backup.manifest.input_positions)
        # 3. Write the model and delete the marker, in one transaction.
        with closing(BlobWriter(model_store, "aggregator")) as writer:
            writer.write_blobs({**({} if is_retraining else _build_model_blobs(model)), RESTORE_BLOB: None})
    return RestoreResult(user_count, is_retraining, resumed_topics)


def _compute_restore_id(backup: Backup, settings: Settings) -> str:
    """Return a hash of everything that decides the keys of the restored records."""
    inputs = (backup.checksum, settings.windows, settings.privacy, settings.rounds.shards, settings.get_model_config())
    return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()


def _check_prefix_unused(kafka: KafkaSettings, restore_id: str) -> None:
    manifests = {}
    if fetch_end_offsets(kafka, [kafka.topic_names.models]):
        with closing(ModelStore(kafka)) as model_store:
            manifests = model_store.manifests
    if marker := manifests.get(RESTORE_BLOB):
        if msgspec.json.decode(marker.metadata) != restore_id:
            raise UsageError(
                f"--prefix {kafka.prefix} holds an interrupted restore of another backup, or with other settings; "
                "repeat that command, or choose another --prefix"
            )
        return
    names = [kafka.topic_names.state, kafka.topic_names.event_batches]
    if manifests or any(fetch_end_offsets(kafka, names).values()):
        raise UsageError(f"--prefix {kafka.prefix} is in use; restore under a prefix with which no service has run")


def _restore_state(backup: Backup, settings: Settings, is_retraining: bool) -> int:
    """Write every partition's rows and the event batches that follow them. Returns the number of users."""
    kafka, partition_count = settings.kafka, settings.windows.partitions
    topic_ids = topics.fetch_state_topic_ids(kafka)
    # Workers skip the event batches of an interrupted restore.
    first_batch_offsets = fetch_end_offsets(kafka, [kafka.topic_names.event_batches])
    user_count = 0

    def request_recommendations(index: int) -> Iterator[RefreshRequest]:
        nonlocal user_count
        for user_id in repartitioner.iterate_user_ids(index):
            user_count += 1
            yield RefreshRequest(user_id)

    with (
        tempfile.TemporaryDirectory(prefix="trailcast-") as work_directory,
        closing(BatchWriter(kafka)) as batch_writer,
    ):
        repartitioner = Repartitioner(backup, settings, Path(work_directory), is_retraining)
        for index in range(partition_count):
            with open_blocking_producer(kafka) as send_records:
                for rows, effects in repartitioner.build_partition(index, round(time.time() * 1000)):
                    _send_training_records(send_records, settings, effects.training_records)
                    batch_writer.send_batches(effects.forwarded)
                    _send_state_rows(send_records, kafka, index, rows)
                resume_offset = (
                    _BASE_OFFSET + first_batch_offsets[TopicPartition(kafka.topic_names.event_batches, index)]
                )
                metadata = ChangelogMetadata(topic_ids, base_offset=_BASE_OFFSET, resume_offset=resume_offset)
                send_records(kafka.topic_names.state, index, [metadata.encode_row()])
        batch_writer.send_batches(route_entries(_read_pending_entries(backup), partition_count))
        for index in range(partition_count):
            if not backup.manifest.is_holding_trails:
                batch_writer.send_batches([(index, EventBatch([TrailHold(is_held=False)]))])
            batch_writer.send_batches(route_entries(request_recommendations(index), partition_count))
    return user_count


def _read_pending_entries(backup: Backup) -> Iterator[BatchEntry]:
    for index in range(backup.manifest.partition_count):
        for batch in backup.read_batches(index):
            yield from (entry for entry in batch.events if not isinstance(entry, TrailHold))


def _send_training_records(send_records: SendRecords, settings: Settings, records: Iterable[TrainingRecord]) -> None:
    topic = settings.kafka.topic_names.examples
    for shard_index, shard_records in group_by_shard(records, settings.rounds.shards).items():
        send_records(topic, shard_index, encode_training_records(shard_records))


def _send_state_rows(send_records: SendRecords, kafka: KafkaSettings, index: int, rows: list[Row]) -> None:
    send_records(kafka.topic_names.pois, index, [row for row in rows if row[0][:1] in POI_ROW_TAGS])
    send_records(kafka.topic_names.state, index, rows)


def _build_model_blobs(model: Model) -> dict[str, Blob]:
    """Return the records that make `model` the served one. The new deployment's shards have sent no update yet."""
    header = msgspec.structs.replace(model.header, sender_states={}, origin="restore", installed_version=model.version)
    data = Model(header, model.weights, model.last_updated_versions).to_bytes()
    return {get_model_blob_name(model.version): Blob(header, data), SERVED_BLOB: Blob(model.version)}
