"""The immutable results of applying event batches to a partition."""

from typing import NamedTuple

import msgspec

from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import Correction, Visit
from trailcast.stream.schema.outputs import RejectedRecord, Trail
from trailcast.stream.schema.training_records import TrainingRecord
from trailcast.stream.state.storage.rows import Row
from trailcast.stream.state.users.user import LatestVisit


class PredictionRequest(msgspec.Struct, gc=False):
    """A change of a user's history that requires a new recommendation.

    `visit` is the event that caused it, if that was a visit. `previous_history` is the last record before that visit,
    and is empty unless the visit became the latest.

    Attributes:
        stay_ends: For each visit of `history`, its end as a little-endian uint32 of epoch seconds, or 0 if unknown.
        own_categories: The POI category names that the user has sent.
        visited_keys: Int64 keys of POIs that a ranking of unvisited POIs omits, in addition to those in `history`.
    """

    user: str
    latest_visit: LatestVisit
    history: bytes
    previous_history: bytes = b""
    visit: Visit | None = None
    stay_ends: bytes = b""
    own_categories: tuple[str, ...] = ()
    visited_keys: bytes = b""


class Effects(NamedTuple):
    """A partition's outputs. Send the tombstones for `erased_users` before the recommendations for `requests`.

    Attributes:
        corrections: The applied corrections, to announce.
        forwarded: Batches to append, in order, to the log of the partition with the given index. Like trails, they
            must be acknowledged before the rows of the next checkpoint are written.
    """

    requests: tuple[PredictionRequest, ...] = ()
    trails: tuple[Trail, ...] = ()
    training_records: tuple[TrainingRecord, ...] = ()
    rejected: tuple[RejectedRecord, ...] = ()
    erased_users: tuple[str, ...] = ()
    corrections: tuple[Correction, ...] = ()
    forwarded: tuple[tuple[int, EventBatch], ...] = ()


class Checkpoint(NamedTuple):
    """A partition's changed rows. `poi_rows` are also published to all workers."""

    poi_rows: list[Row]
    user_rows: list[Row]
    cursor_rows: list[Row]

    def get_rows(self) -> list[Row]:
        """Return the rows in write order. After any prefix of them, reapplying the batches recovers the state."""
        return self.poi_rows + self.user_rows + self.cursor_rows
