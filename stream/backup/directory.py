"""The files of a backup.

For each partition, `rows-N.zst` holds the state rows of a checkpoint, and `batches-N.zst` the events that had been
routed to it but not yet applied. `SHA256SUMS` is written last, so a directory without it is an interrupted backup.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from trailcast.errors import TrailcastError, UsageError, check_format_version
from trailcast.fed_agg.messages import Model
from trailcast.stream.backup.frames import append_frames, read_frames
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch

FORMAT_VERSION = 1
_MANIFEST_FILE, _MODEL_FILE, _CHECKSUM_FILE = "backup.json", "model.safetensors", "SHA256SUMS"
_ROWS_FILE, _BATCHES_FILE = "rows-{}.zst", "batches-{}.zst"
_STAGING_DIRECTORY = "trailcast-backup.incomplete"


class ResumePosition(msgspec.Struct, frozen=True):
    """The first offset of an input partition that is not in the backup.

    Attributes:
        topic_id: Kafka's id of the topic.
        leader_epoch: That of the record before `offset`, or -1 if it is unknown.
    """

    topic: str
    topic_id: str
    partition_index: int = msgspec.field(name="partition")
    offset: int
    leader_epoch: int


class BackupManifest(msgspec.Struct, frozen=True):
    """The content of `backup.json`.

    Attributes:
        time: When the backup ended, in ISO 8601.
        settings: The service's settings on which the state and the model depend, by name.
        is_holding_trails: Whether `trailcast cutover hold` had stopped the service from closing days.
    """

    time: str
    partition_count: int = msgspec.field(name="partitions")
    settings: dict[str, Any]
    input_positions: list[ResumePosition] = msgspec.field(name="input")
    is_holding_trails: bool = msgspec.field(name="holds_trails")
    format: int = FORMAT_VERSION


class _FormatHeader(msgspec.Struct):
    format: int


def is_backup(directory: Path) -> bool:
    """Return whether `directory` holds a backup, complete or not."""
    return any((directory / name).exists() for name in (_MANIFEST_FILE, _STAGING_DIRECTORY))


class BackupWriter:
    """Writes a backup to `directory`, which must be new, empty or an interrupted backup.

    Attributes:
        staging_directory: Holds temporary files until `commit_backup`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self.staging_directory = directory, directory / _STAGING_DIRECTORY
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        own_patterns = (_MANIFEST_FILE, _MODEL_FILE, _ROWS_FILE.format("*"), _BATCHES_FILE.format("*"))
        is_interrupted = self.staging_directory.is_dir() and not (directory / _CHECKSUM_FILE).exists()
        if is_interrupted:
            for path in [path for pattern in own_patterns for path in directory.glob(pattern)]:
                path.unlink()
            shutil.rmtree(self.staging_directory)
        if any(directory.iterdir()):
            raise UsageError(f"--out {directory} is not empty; pass a new directory")
        self.staging_directory.mkdir(mode=0o700)

    def write_rows(self, partition_index: int, rows: Iterable[tuple[bytes, bytes]]) -> None:
        append_frames(self._directory / _ROWS_FILE.format(partition_index), (part for row in rows for part in row))

    def write_batches(self, partition_index: int, batches: Iterable[EventBatch]) -> None:
        append_frames(self._directory / _BATCHES_FILE.format(partition_index), map(EVENT_BATCH_CODEC.encode, batches))

    def commit_backup(self, manifest: BackupManifest, model: Model) -> None:
        """Write the remaining files and flush all of them to disk. Only then does the checksum file appear."""
        _write_private_file(self._directory / _MODEL_FILE, model.to_bytes())
        _write_private_file(self._directory / _MANIFEST_FILE, msgspec.json.format(msgspec.json.encode(manifest)))
        paths = [self._directory / name for name in _list_file_names(manifest.partition_count)]
        checksum_path = self.staging_directory / _CHECKSUM_FILE
        _write_private_file(checksum_path, "".join(f"{_hash_file(path)}  {path.name}\n" for path in paths).encode())
        for path in (*paths, checksum_path):
            _flush_to_disk(path)
        checksum_path.rename(self._directory / _CHECKSUM_FILE)
        shutil.rmtree(self.staging_directory)
        _flush_to_disk(self._directory)


class Backup:
    """Reads the backup in `directory`, after verifying the checksum of every file.

    Attributes:
        checksum: Identifies the whole content.

    Raises:
        TrailcastError: The backup is incomplete, damaged or from a later release.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        if not is_backup(directory):
            raise UsageError(f"{directory} has no {_MANIFEST_FILE}; pass a directory that `trailcast backup` wrote")
        if not (directory / _CHECKSUM_FILE).exists():
            raise TrailcastError(f"the backup in {directory} was interrupted; run `trailcast backup` again")
        self.checksum = _hash_file(directory / _CHECKSUM_FILE)
        self._checksum_lines = set((directory / _CHECKSUM_FILE).read_bytes().splitlines())
        self._verify_file(_MANIFEST_FILE)
        encoded_manifest = (directory / _MANIFEST_FILE).read_bytes()
        version = msgspec.json.decode(encoded_manifest, type=_FormatHeader).format
        check_format_version(f"the backup in {directory}", version, FORMAT_VERSION)
        self.manifest = msgspec.json.decode(encoded_manifest, type=BackupManifest)
        for name in _list_file_names(self.manifest.partition_count):
            self._verify_file(name)

    def read_model(self) -> Model:
        return Model.from_bytes((self._directory / _MODEL_FILE).read_bytes())

    def read_rows(self, partition_index: int) -> Iterator[tuple[bytes, bytes]]:
        frames = read_frames(self._directory / _ROWS_FILE.format(partition_index))
        return zip(frames, frames, strict=True)

    def read_batches(self, partition_index: int) -> Iterator[EventBatch]:
        return map(EVENT_BATCH_CODEC.decode, read_frames(self._directory / _BATCHES_FILE.format(partition_index)))

    def _verify_file(self, name: str) -> None:
        path = self._directory / name
        if not path.exists() or f"{_hash_file(path)}  {name}".encode() not in self._checksum_lines:
            raise TrailcastError(f"{path} is missing or differs from its checksum; use another copy of the backup")


def _list_file_names(partition_count: int) -> list[str]:
    partition_files = (name.format(index) for index in range(partition_count) for name in (_ROWS_FILE, _BATCHES_FILE))
    return [_MANIFEST_FILE, _MODEL_FILE, *partition_files]


def _write_private_file(path: Path, data: bytes) -> None:
    path.touch(0o600)
    path.write_bytes(data)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
