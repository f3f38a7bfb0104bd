"""Converting a closed day to its output trail and its training record, and a stored history to training records."""

from collections.abc import Iterator
from datetime import date, timedelta
from functools import lru_cache
from itertools import groupby

from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY, is_weekend
from trailcast.learners.core.visit_records import TrainingTrail, decode_visits, encode_visit
from trailcast.stream.schema.events import format_timestamp
from trailcast.stream.schema.outputs import Trail, TrailVisit
from trailcast.stream.state.users.history_edits import get_app_names
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.windows import OpenDay

_MAX_HISTORY_TRAIL_VISITS = 100
"""Longer days are split, so that a record with the longest category names still fits in a chunk."""


def build_trail(user_id: str, day: OpenDay) -> Trail:
    visits = []
    for visit in day.visits:
        end = None if visit.end_ms is None else format_timestamp(visit.end_ms, visit.utc_offset_seconds)
        visits.append(TrailVisit(visit.id, visit.poi, visit.time, visit.poi_categories, visit.app_categories, end))
    day_text, weekend = _describe_day(day.day_index)
    return Trail(f"{user_id}/{day_text}/{day.part}", user_id, day_text, day.part, weekend, visits)


def build_training_trail(trail: Trail, day: OpenDay) -> TrainingTrail:
    """Return the training record of `trail`, which was built from `day`. It holds hashes instead of ids."""
    records, poi_categories, app_categories = [], [], []
    for visit in day.visits:
        poi_key = hash_id(visit.poi)
        records.append(encode_visit(poi_key, visit.timestamp_ms, visit.utc_offset_seconds, visit.app_categories))
        poi_categories.append(visit.poi_categories)
        app_categories.append(visit.app_categories)
    history = b"".join(records)
    return TrainingTrail(hash_id(trail.id), hash_id(trail.user), trail.weekend, history, poi_categories, app_categories)


def build_history_trails(user: UserState) -> Iterator[TrainingTrail]:
    """Yield the stored visits of `user`, whose archive is unpacked, by local day. Open visits are left out."""
    open_visits = {(visit.id, visit.timestamp_ms) for day in user.window.days for visit in day.visits}
    records, details = decode_visits(user.history), user.visits.details
    local_days = ((records["seconds"].astype(int) + records["offset"]) // SECONDS_PER_DAY).tolist()
    indices = [index for index, visit in enumerate(details) if (visit.id, visit.timestamp_ms) not in open_visits]
    for (day_index, _), group in groupby(indices, lambda i: (local_days[i], i // _MAX_HISTORY_TRAIL_VISITS)):
        trail_indices = list(group)
        trail_records = records[trail_indices]
        yield TrainingTrail(
            id=hash_id(f"{user.user_id}/history/{trail_indices[0]}"),
            user=hash_id(user.user_id),
            weekend=is_weekend(day_index),
            history=trail_records.tobytes(),
            poi_categories=[details[index].poi_categories for index in trail_indices],
            app_categories=[get_app_names(user, app_keys) for app_keys in trail_records["apps"].tolist()],
        )


@lru_cache(maxsize=4096)
def _describe_day(day_index: int) -> tuple[str, bool]:
    """Return the ISO date of the day `day_index` after 1970-01-01, and whether it is on a weekend."""
    return (date(1970, 1, 1) + timedelta(day_index)).isoformat(), is_weekend(day_index)
