"""A user's stored visits, as three columns of equal length."""

from collections.abc import Sequence
from struct import Struct

import msgspec
import numpy as np

from trailcast.learners.catalog.statistics import Coordinates
from trailcast.learners.core.visit_records import VISIT_DTYPE, decode_visits

VISIT_BYTES = VISIT_DTYPE.itemsize
STAY_END = Struct("<I")
"""The end of a stay in epoch seconds, or 0 if it is unknown."""
UNKNOWN_STAY_END = STAY_END.pack(0)
VISIT_HEAD = Struct("<qIi")
"""The first fields of a visit record: POI key, epoch seconds and UTC offset in seconds."""


class VisitDetails(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    """What corrections need of a visit, and scoring does not. `id` is empty if version 1 did not store it."""

    id: str
    timestamp_ms: int
    poi_categories: tuple[str, ...] = ()
    position: Coordinates | None = None
    sent_ms: int = 0
    deferred_poi: str = ""
    """The POI's id, until the visit has been added to the user's vote. Only users who are not counted defer this."""


class VisitLog(msgspec.Struct, array_like=True, gc=False):
    """Visits in time order. `history` holds `VISIT_DTYPE` records, and `stay_ends` holds `STAY_END` records."""

    history: bytes = b""
    stay_ends: bytes = b""
    details: list[VisitDetails] = []

    def __len__(self) -> int:
        return len(self.history) // VISIT_BYTES

    def __add__(self, other: "VisitLog") -> "VisitLog":
        return VisitLog(self.history + other.history, self.stay_ends + other.stay_ends, self.details + other.details)

    def insert_visit(self, index: int, record: bytes, stay_end: bytes, details: VisitDetails) -> None:
        history_start, end_start = index * VISIT_BYTES, index * STAY_END.size
        self.history = self.history[:history_start] + record + self.history[history_start:]
        self.stay_ends = self.stay_ends[:end_start] + stay_end + self.stay_ends[end_start:]
        self.details.insert(index, details)

    def get_stay_end(self, index: int) -> int:
        return STAY_END.unpack_from(self.stay_ends, index * STAY_END.size)[0]

    def set_stay_end(self, index: int, end_ms: int) -> None:
        start = index * STAY_END.size
        self.stay_ends = self.stay_ends[:start] + encode_stay_end(end_ms) + self.stay_ends[start + STAY_END.size :]

    def get_poi_keys(self) -> list[int]:
        return decode_visits(self.history)["poi"].tolist()

    def get_first_visits(self, count: int) -> "VisitLog":
        return VisitLog(
            self.history[: count * VISIT_BYTES], self.stay_ends[: count * STAY_END.size], self.details[:count]
        )

    def get_last_visits(self, count: int) -> "VisitLog":
        return VisitLog(
            self.history[-count * VISIT_BYTES :], self.stay_ends[-count * STAY_END.size :], self.details[-count:]
        )

    def select_visits(self, indices: Sequence[int]) -> "VisitLog":
        history, stay_ends = _select_records(self.history, self.stay_ends, np.array(indices, np.intp))
        return VisitLog(history, stay_ends, [self.details[index] for index in indices])

    def sort_visits(self) -> "VisitLog":
        """Return the visits in time order. Those with equal times keep their order."""
        timestamps = [details.timestamp_ms for details in self.details]
        return self.select_visits(sorted(range(len(timestamps)), key=timestamps.__getitem__))

    def sort_by_seconds(self) -> "VisitLog":
        """Return the visits in the order that `merge_histories` gives, which ignores fractions of a second."""
        return self.select_visits(_sort_by_seconds(self.history).tolist())


def merge_histories(
    older_history: bytes, older_ends: bytes, newer_history: bytes, newer_ends: bytes
) -> tuple[bytes, bytes]:
    """Return the sorted records and stay ends of two sorted histories. Usually the newer one follows the older."""
    history, stay_ends = older_history + newer_history, older_ends + newer_ends
    if is_in_time_order(older_history, newer_history):
        return history, stay_ends
    return _select_records(history, stay_ends, _sort_by_seconds(history))


def is_in_time_order(older_history: bytes, newer_history: bytes) -> bool:
    """Return whether `newer_history` starts no earlier than `older_history` ends."""
    if not (older_history and newer_history):
        return True
    return VISIT_HEAD.unpack_from(older_history, -VISIT_BYTES)[1] <= VISIT_HEAD.unpack_from(newer_history)[1]


def _sort_by_seconds(history: bytes) -> np.ndarray:
    return np.argsort(decode_visits(history)["seconds"], kind="stable")


def _select_records(history: bytes, stay_ends: bytes, indices: np.ndarray) -> tuple[bytes, bytes]:
    return decode_visits(history)[indices].tobytes(), np.frombuffer(stay_ends, "<u4")[indices].tobytes()


def encode_stay_end(end_ms: int | None) -> bytes:
    return UNKNOWN_STAY_END if end_ms is None else STAY_END.pack(min(max(end_ms // 1000, 1), 2**32 - 1))
