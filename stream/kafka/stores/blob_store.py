"""Named blobs of any size on a compacted topic: models, updates and shard checkpoints.

Partition 0 holds each blob's manifest, and partition 1 its chunks. A reader follows the manifests, which are small,
and fetches blobs on demand. Writes are transactional, so a reader sees only complete blobs, and a new writer fences
an earlier one with the same name.
"""

import textwrap
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import msgspec
from kafka import TopicPartition
from kafka.errors import KafkaError
from xxhash import xxh3_128_hexdigest

from trailcast.errors import TrailcastError, check_format_version
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.kafka_python_patches import (
    force_close_producer,
    get_producer_epoch,
    install_commit_timeout,
    install_coordinator_retry,
)
from trailcast.stream.settings.kafka import KafkaSettings

FORMAT_VERSION = 1
_MANIFEST_PARTITION, _CHUNK_PARTITION = 0, 1
_CHUNK_BYTES = 900_000
_CHUNK_READ_TIMEOUT_SECONDS = 40
_TRANSACTION_TIMEOUT_MS = 600_000
"""Long enough for a large model on a slow link. Only manifests block readers, and they are sent last."""
_MAX_UNACKNOWLEDGED_CHUNKS = 3
"""Chunks that wait behind others on a slow link would exceed the request timeout."""
_ACK_TIMEOUT_SECONDS = 150
_READ_BACK_TIMEOUT_SECONDS = 5
_OPEN_TRANSACTION_TIMEOUT_SECONDS = 60
_POSITION_TIMEOUT_MS = 1000
_MAX_NAME_LIST_LENGTH = 200


class BlobWriteError(TrailcastError):
    """A transaction was not committed, or its outcome is unknown. The writer must not be used again."""


class Manifest(msgspec.Struct):
    """The stored description of a blob.

    Attributes:
        metadata: The writer's JSON about the blob.
        time: The write time, in Unix seconds.
        size: The blob's length in bytes.
        offset: The Kafka offset of the first chunk.
        checksum: The XXH3-128 hash of the data, in hexadecimal.
    """

    format: int
    metadata: msgspec.Raw = msgspec.field(name="note")
    time: float
    size: int = 0
    offset: int = 0
    chunk_count: int = msgspec.field(name="chunks", default=0)
    checksum: str = ""


class Blob(NamedTuple):
    """A blob to write. `metadata` must be JSON-serializable, and is stored in the manifest."""

    metadata: object
    data: bytes = b""


class BlobStore:
    """Reads the blobs on the topic `settings.prefix + topic_suffix`."""

    def __init__(self, settings: KafkaSettings, topic_suffix: str) -> None:
        self.settings, self.topic = settings, settings.prefix + topic_suffix
        self.manifests: dict[str, Manifest] = {}
        self.invalid_manifest_count = 0
        self._manifest_partition = TopicPartition(self.topic, _MANIFEST_PARTITION)
        self._chunk_partition = TopicPartition(self.topic, _CHUNK_PARTITION)
        self._manifest_consumer = connection.create_consumer(settings, fetch_max_wait_ms=1000)
        self._manifest_consumer.assign([self._manifest_partition])
        # The manifest's offset and checksum identify committed chunks, so other writers' transactions need not end.
        self._chunk_consumer = connection.create_consumer(
            settings,
            fetch_max_wait_ms=20,
            max_partition_fetch_bytes=connection.MAX_FETCH_BYTES,
            isolation_level="read_uncommitted",
        )
        self._chunk_consumer.assign([self._chunk_partition])
        self._chunk_consumer.pause(self._chunk_partition)
        self.refresh_manifests()

    def close(self) -> None:
        self._manifest_consumer.close(timeout_ms=1000)
        self._chunk_consumer.close(timeout_ms=1000)

    def refresh_manifests(self) -> None:
        """Read the manifests up to the last stable offset."""
        for record in connection.read_to_end(self._manifest_consumer, [self._manifest_partition]):
            self._apply_manifest(record.key, record.value)

    def wait_for_open_transactions(self) -> None:
        """Read all manifests written so far, including those blocked by another writer's open transaction."""
        with closing(connection.create_consumer(self.settings, isolation_level="read_uncommitted")) as consumer:
            end_offset = consumer.end_offsets([self._manifest_partition])[self._manifest_partition]
        if not self.wait_for_offset(end_offset, _OPEN_TRANSACTION_TIMEOUT_SECONDS):
            raise TrailcastError(
                f"a transaction on topic {self.topic} was still open after {_OPEN_TRANSACTION_TIMEOUT_SECONDS} s"
            )

    def wait_for_offset(self, offset: int, timeout_seconds: float) -> bool:
        """Read the manifests before `offset`. Return False if that takes longer than `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        while (self._manifest_consumer.position(self._manifest_partition, _POSITION_TIMEOUT_MS) or 0) < offset:
            if time.monotonic() > deadline:
                return False
            self.poll_manifests(0.1)
        return True

    def poll_manifests(self, timeout_seconds: float = 0) -> None:
        """Read new manifests, waiting up to `timeout_seconds` for the first."""
        for record in self._manifest_consumer.poll(round(timeout_seconds * 1000)).get(self._manifest_partition, []):
            self._apply_manifest(record.key, record.value)

    def read_blob(self, name: str) -> bytes | None:
        """Return a blob's data, or None if it does not exist or was replaced after its manifest was read."""
        if not (manifest := self.manifests.get(name)):
            return None
        chunks: list[bytes] = []
        self._chunk_consumer.seek(self._chunk_partition, manifest.offset)
        self._chunk_consumer.resume(self._chunk_partition)
        deadline = time.monotonic() + _CHUNK_READ_TIMEOUT_SECONDS
        while len(chunks) < manifest.chunk_count and time.monotonic() < deadline:
            for record in self._chunk_consumer.poll(200).get(self._chunk_partition, []):
                deadline = time.monotonic() + _CHUNK_READ_TIMEOUT_SECONDS
                if len(chunks) < manifest.chunk_count and record.key == _build_chunk_key(name, len(chunks)):
                    chunks.append(record.value or b"")
        self._chunk_consumer.pause(self._chunk_partition)
        data = b"".join(chunks)
        return data if xxh3_128_hexdigest(data) == manifest.checksum else None

    def _apply_manifest(self, key: bytes | None, value: bytes | None) -> None:
        name = (key or b"").decode(errors="replace")
        if value is None:
            self.manifests.pop(name, None)
            return
        try:
            self.manifests[name] = manifest = msgspec.json.decode(value, type=Manifest)
        except msgspec.DecodeError:
            self.invalid_manifest_count += 1
        else:
            check_format_version(f"{name} on {self.topic}", manifest.format, FORMAT_VERSION)


class BlobWriter:
    """The exclusive writer of a subset of the blobs in `store`. Its transactional id is the prefix + `writer_name`."""

    def __init__(self, store: BlobStore, writer_name: str) -> None:
        self._store = store
        self._producer = connection.create_producer(
            store.settings,
            transactional_id=store.settings.prefix + writer_name,
            transaction_timeout_ms=_TRANSACTION_TIMEOUT_MS,
            compression_type="zstd",
        )
        install_coordinator_retry(self._producer)
        install_commit_timeout(self._producer, _ACK_TIMEOUT_SECONDS)
        self._producer.init_transactions()
        store.refresh_manifests()
        self._written_chunk_counts: dict[str, int] = {}

    def close(self) -> None:
        force_close_producer(self._producer)

    def write_blobs(self, blobs: Mapping[str, Blob | None]) -> None:
        """Replace the named blobs in one transaction. A value of None deletes the blob.

        Raises:
            BlobWriteError: The write failed. To retry, confirm ownership and create a new writer, which fences others.
        """
        description = (
            f"the write of {textwrap.shorten(', '.join(blobs), _MAX_NAME_LIST_LENGTH)} to topic {self._store.topic}"
        )
        try:
            # 1. Send the chunks, and then the manifests. Kafka must acknowledge every record before the commit.
            producer_epoch = get_producer_epoch(self._producer)
            self._producer.begin_transaction()
            manifests = {name: self._send_chunks(name, blob) for name, blob in blobs.items()}
            manifest_offsets = self._send_records(
                _MANIFEST_PARTITION,
                [(name.encode(), msgspec.json.encode(value) if value else None) for name, value in manifests.items()],
            )
            # 2. Commit, unless Kafka has aborted the transaction's earlier records.
            if get_producer_epoch(self._producer) != producer_epoch:
                raise BlobWriteError(f"{description} was aborted by Kafka")
            self._producer.commit_transaction()
        except KafkaError as error:
            raise BlobWriteError(f"{description} failed, or another writer has taken over ({error})") from error
        # 3. Read the manifests back. While another writer's transaction blocks that, the acknowledgments suffice.
        is_readable = self._store.wait_for_offset(max(manifest_offsets, default=-1) + 1, _READ_BACK_TIMEOUT_SECONDS)
        if is_readable and any(self._store.manifests.get(name) != manifest for name, manifest in manifests.items()):
            raise BlobWriteError(f"{description} was acknowledged, but the topic does not hold it")

    def _send_chunks(self, name: str, blob: Blob | None) -> Manifest | None:
        """Send the chunks, and tombstones for the previous version's surplus chunks. Return the new manifest."""
        data = blob.data if blob else b""
        starts = range(0, len(data), _CHUNK_BYTES)
        chunks = ((_build_chunk_key(name, index), data[i : i + _CHUNK_BYTES]) for index, i in enumerate(starts))
        offsets = self._send_records(_CHUNK_PARTITION, chunks)
        previous_manifest = self._store.manifests.get(name)
        stored_chunk_count = previous_manifest.chunk_count if previous_manifest else 0
        surplus_indexes = range(len(offsets), self._written_chunk_counts.pop(name, stored_chunk_count))
        self._send_records(_CHUNK_PARTITION, ((_build_chunk_key(name, index), None) for index in surplus_indexes))
        if not blob:
            return None
        self._written_chunk_counts[name] = len(offsets)
        return Manifest(
            format=FORMAT_VERSION,
            metadata=msgspec.Raw(msgspec.json.encode(blob.metadata)),
            time=time.time(),
            size=len(data),
            offset=offsets[0] if offsets else 0,
            chunk_count=len(offsets),
            checksum=xxh3_128_hexdigest(data),
        )

    def _send_records(self, partition_index: int, records: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Send `records`, and return their offsets once Kafka has acknowledged them."""
        send_futures: list[Any] = []
        for key, value in records:
            if len(send_futures) >= _MAX_UNACKNOWLEDGED_CHUNKS:
                send_futures[-_MAX_UNACKNOWLEDGED_CHUNKS].get(_ACK_TIMEOUT_SECONDS)
            send_futures.append(self._producer.send(self._store.topic, value, key, partition=partition_index))
        return [send_future.get(_ACK_TIMEOUT_SECONDS).offset for send_future in send_futures]


def _build_chunk_key(name: str, chunk_index: int) -> bytes:
    return f"{name}#{chunk_index}".encode()
