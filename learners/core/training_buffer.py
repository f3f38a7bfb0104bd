"""A bounded buffer of training records that tracks which records no model has been trained on."""

import numpy as np

from trailcast.errors import check_format_version

CHECKPOINT_FORMAT_VERSION = 2
MAX_HELD_OUT_COUNT = 200


class TrainingBuffer:
    """The latest `capacity` records and their user keys, oldest first. The untrained records are a suffix.

    Attributes:
        trained_count: The total number of records that `start_round` has released for training.

    >>> buffer = TrainingBuffer(np.dtype("i4"), capacity=100)
    >>> buffer.add_records(np.ones(30, np.int64), np.arange(30, dtype="i4"))
    >>> buffer.start_round(), buffer.records[buffer.get_held_out_indices()].tolist()
    ((27, 27), [27, 28, 29])
    """

    def __init__(self, dtype: np.dtype, capacity: int) -> None:
        self._capacity = capacity
        self._users = np.zeros(0, np.int64)
        self._records = np.zeros(0, dtype)
        self._pending_batches: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_count = 0
        self._untrained_count = 0
        self.trained_count = 0

    @property
    def users(self) -> np.ndarray:
        """The user key of each record."""
        self._flush_pending()
        return self._users

    @property
    def records(self) -> np.ndarray:
        """All records, oldest first. They may be modified in place."""
        self._flush_pending()
        return self._records

    def add_records(self, users: np.ndarray, records: np.ndarray) -> None:
        """Append `records` with their user keys. Beyond `capacity`, the oldest records are evicted."""
        self._pending_batches.append((users, records))
        self._pending_count += len(users)
        if self._pending_count > self._capacity // 4:
            self._flush_pending()

    def start_round(self) -> tuple[int, int]:
        """Release records for training, and return `(trainable_count, new_count)`.

        The first `trainable_count` records may be trained on, and the last `new_count` of those are new. The newest
        tenth of the untrained records, at most `MAX_HELD_OUT_COUNT`, is held out until the next round.
        """
        self._flush_pending()
        held_out_count = min(self._untrained_count // 10, MAX_HELD_OUT_COUNT)
        new_count = self._untrained_count - held_out_count
        self._untrained_count = held_out_count
        self.trained_count += new_count
        return len(self._users) - held_out_count, new_count

    def get_held_out_indices(self) -> np.ndarray:
        """Return the indices of the newest untrained records, at most `MAX_HELD_OUT_COUNT`."""
        record_count = len(self.users)
        return np.arange(record_count - min(self._untrained_count, MAX_HELD_OUT_COUNT), record_count)

    def erase_user(self, user_key: int) -> None:
        """Delete all records of `user_key`."""
        is_retained = self.users != user_key
        if not is_retained.all():
            self._untrained_count = int(is_retained[len(is_retained) - self._untrained_count :].sum())
            self._users, self._records = self._users[is_retained], self._records[is_retained]

    def export_state(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the checkpoint arrays, whose names start with `prefix`."""
        self._flush_pending()
        return {
            f"{prefix}.users": self._users,
            f"{prefix}.records": self._records.view(np.uint8),
            f"{prefix}.counts": np.array([CHECKPOINT_FORMAT_VERSION, self._untrained_count, self.trained_count]),
        }

    def restore_state(self, prefix: str, state: dict[str, np.ndarray]) -> None:
        """Replace the contents of the buffer with the result of `export_state(prefix)`."""
        format_version, self._untrained_count, self.trained_count = state[f"{prefix}.counts"].tolist()
        check_format_version(f"the checkpoint of {prefix}", format_version, CHECKPOINT_FORMAT_VERSION)
        self._users = state[f"{prefix}.users"]
        self._records = state[f"{prefix}.records"].copy().view(self._records.dtype)
        self._pending_batches, self._pending_count = [], 0

    def _flush_pending(self) -> None:
        """Concatenate the pending batches to the arrays, and evict the records beyond the capacity."""
        if not self._pending_batches:
            return
        user_batches, record_batches = zip(*self._pending_batches, strict=True)
        self._users = np.concatenate([self._users, *user_batches])[-self._capacity :]
        chunks = [self._records.view(np.uint8).data, *(batch.tobytes() for batch in record_batches)]
        record_bytes = bytearray().join(chunks)
        self._records = np.frombuffer(record_bytes, self._records.dtype)[-self._capacity :]
        self._untrained_count = min(self._untrained_count + self._pending_count, len(self._users))
        self._pending_batches, self._pending_count = [], 0
