"""A worker's exclusive subdirectory of the data directory, which any number of workers may share."""

import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trailcast.errors import TrailcastError
from trailcast.stream.settings import Settings

_LOCK_FILE_NAME = "lock"


class StateDirectory:
    """Locks the first free `DATA_DIR/PREFIXworker-N`. The lock file's modification time is the time of last use.

    `path` is its subdirectory for `batch_topic_id`, Kafka's id of the event batch topic. State that was built from
    a topic with another id is deleted.
    """

    def __init__(self, settings: Settings, batch_topic_id: str) -> None:
        self._data_directory, self._name_prefix = settings.service.data_dir, f"{settings.kafka.prefix}worker-"
        # Kafka retains a tombstone for this long. Older state may have missed one, and hold an erased user.
        self._max_idle_seconds = settings.kafka.retention / 7
        self.delete_abandoned_state()
        for index in itertools.count():
            self._worker_directory = self._data_directory / f"{self._name_prefix}{index}"
            self._worker_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._lock = FileLock(self._worker_directory / _LOCK_FILE_NAME, on_acquired=self._set_lock_descriptor)
            with suppress(Timeout):
                self._lock.acquire(blocking=False)
                break
        self.path = self._worker_directory / batch_topic_id
        _delete_subdirectories(self._worker_directory, excluded=self.path)

    def close(self) -> None:
        self._lock.release()

    def record_heartbeat(self) -> None:
        """Mark the state as in use. Raise `TrailcastError` if the directory has been deleted."""
        if self._is_deleted():
            raise TrailcastError(
                f"state directory {self._worker_directory} was deleted; the worker restarts to rebuild it from Kafka"
            )
        os.utime(self._lock_descriptor)

    def delete_state(self) -> None:
        if not self._is_deleted():  # Otherwise another worker may have recreated the path.
            _delete_subdirectories(self._worker_directory)

    def delete_abandoned_state(self) -> None:
        """Delete the state in every unlocked worker directory that has been idle for too long."""
        for lock_path in self._data_directory.glob(f"{self._name_prefix}*/{_LOCK_FILE_NAME}"):
            if time.time() - lock_path.stat().st_mtime > self._max_idle_seconds:
                with suppress(Timeout), FileLock(lock_path, blocking=False):
                    _delete_subdirectories(lock_path.parent)

    def _set_lock_descriptor(self, descriptor: int) -> None:
        self._lock_descriptor = descriptor

    def _is_deleted(self) -> bool:
        return os.fstat(self._lock_descriptor).st_nlink == 0


def _delete_subdirectories(directory: Path, excluded: Path | None = None) -> None:
    for subdirectory in set(directory.glob("*/")) - {excluded}:
        shutil.rmtree(subdirectory)
