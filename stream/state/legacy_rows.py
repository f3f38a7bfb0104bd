"""The version 1 rows of users and POIs, and their conversion to the current format.

Version 1 stored no votes. Each of its visitors counts as a voter for the categories and the position that the POI had,
until that visitor sends others or is erased. Its visit counts stay in the statistics until the last visitor leaves.
"""

import msgspec
import numpy as np

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.statistics import (
    ALWAYS_PRIVATE_VOTE_COUNT,
    MAX_CATEGORY_COUNT,
    SLOW_DECAY_SECONDS,
    LegacyVotes,
    PoiStatistics,
)
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.schema.event_batches import compute_routing_hash
from trailcast.stream.state.users.archive import POI_KEY_BYTES, Archive, LegacySizes
from trailcast.stream.state.users.event_records import EVENT_RECORD_BYTES, ID_KEY_BYTES, UNKNOWN_CONTENT, split_records
from trailcast.stream.state.users.user import NO_TIME, LatestVisit, UserState
from trailcast.stream.state.users.visit_log import STAY_END, VISIT_BYTES, VisitDetails, VisitLog
from trailcast.stream.state.users.votes import PoiVote
from trailcast.stream.state.users.windows import Window

_MAX_SPREAD_DAYS = 64


class UserStateV1(msgspec.Struct, array_like=True):
    user_id: str
    last_event_time: int
    erasure_cutoff: int
    window: Window
    latest_visit: LatestVisit | None
    event_keys: bytes
    history: bytes
    poi_keys: bytes
    archived_sizes: LegacySizes


class ArchiveV1(msgspec.Struct, array_like=True):
    event_keys: bytes
    history: bytes
    poi_keys: bytes
    archived_sizes: LegacySizes


class PoiStatisticsV1(msgspec.Struct, array_like=True):
    poi: str
    visitor_count: int
    visit_count: int
    first_visit_seconds: int
    last_visit_seconds: int
    fast_decayed_count: float
    slow_decayed_count: float
    weekend_count: int
    hourly_counts: list[int]
    successor_counts: dict[int, int]
    categories: tuple[str, ...]
    lat: float | None
    lon: float | None


class CategoryNamesV1(msgspec.Struct, array_like=True):
    """The names that occurred in a partition's events. The row is kept to map app category keys to names."""

    poi_categories: set[str] = set()
    app_categories: set[str] = set()
    character_count: int = 0


def upgrade_user(user: UserStateV1) -> UserState:
    """Convert a user's row. Only the latest visit and those of open days have ids."""
    visits, latest = _convert_history(user.history), user.latest_visit
    open_visits = {
        (hash_id(visit.poi), visit.timestamp_ms // 1000): visit for day in user.window.days for visit in day.visits
    }
    for index, poi_key in enumerate(visits.get_poi_keys()):
        if visit := open_visits.pop((poi_key, visits.details[index].timestamp_ms // 1000), None):
            visits.details[index] = VisitDetails(visit.id, visit.timestamp_ms)
    if latest:
        visits.details[-1] = VisitDetails(latest.id, latest.timestamp_ms)
    is_counted = bool(user.poi_keys or user.archived_sizes[2])
    return UserState(
        user_id=user.user_id,
        routing_hash=compute_routing_hash(user.user_id) if user.user_id else None,
        last_event_time=user.last_event_time,
        erasure_cutoff=user.erasure_cutoff,
        newest_timestamp_ms=latest.timestamp_ms if latest else NO_TIME,
        window=user.window,
        latest_visit=latest,
        event_records=_convert_event_keys(user.event_keys),
        visits=visits,
        votes=_convert_poi_keys(user.poi_keys, False) if is_counted else _build_empty_votes(visits),
        is_counted=is_counted,
        counted_after_seconds=max(latest.timestamp_ms // 1000, 0) if latest else -1,
        has_archive=bool(user.archived_sizes[0]),
        legacy_sizes=user.archived_sizes,
    )


def upgrade_archive(archive: ArchiveV1) -> Archive:
    visits, has_evicted_visits = _convert_history(archive.history), archive.archived_sizes[1] > len(archive.history)
    return Archive.from_visits(
        event_records=_convert_event_keys(archive.event_keys),
        visits=visits,
        votes=_convert_poi_keys(archive.poi_keys, has_evicted_visits) or _build_empty_votes(visits),
        legacy_sizes=archive.archived_sizes,
    )


def rewind_archive(archive: Archive, expected_sizes: LegacySizes) -> Archive:
    """Return `archive` without the records after `expected_sizes`, which a version 1 crash may have left in it."""
    if archive.legacy_sizes in (None, expected_sizes):
        return archive
    event_bytes, visit_bytes, poi_bytes = np.subtract(archive.legacy_sizes or (), expected_sizes).tolist()
    visits, votes = archive.decode_visit_log(), list(archive.decode_votes().items())
    visits = visits.get_first_visits(max(len(visits) - visit_bytes // VISIT_BYTES, 0))
    record_bytes = max(len(archive.event_records) - event_bytes // ID_KEY_BYTES * EVENT_RECORD_BYTES, 0)
    return Archive.from_visits(
        event_records=archive.event_records[:record_bytes],
        visits=visits,
        votes=dict(votes[: len(votes) - poi_bytes // POI_KEY_BYTES]),
    )


def upgrade_statistics(statistics: PoiStatisticsV1, private_categories: PrivateCategories) -> PoiStatistics:
    """Convert a POI's row. A private category, or a full list that may have dropped one, keeps the POI private."""
    categories, voter_count = statistics.categories, statistics.visitor_count
    is_private = len(categories) >= MAX_CATEGORY_COUNT or private_categories.has_private_name(categories)
    position = None if statistics.lat is None or statistics.lon is None else (statistics.lat, statistics.lon)
    position = None if position == (0, 0) else position
    return PoiStatistics(
        poi=statistics.poi,
        visitor_count=voter_count,
        visit_count=statistics.visit_count,
        first_visit_seconds=statistics.first_visit_seconds,
        last_visit_seconds=statistics.last_visit_seconds,
        weekend_count=statistics.weekend_count,
        hourly_counts=statistics.hourly_counts,
        daily_counts=_spread_visits(statistics),
        successor_counts=statistics.successor_counts,
        category_votes=dict.fromkeys(categories, voter_count),
        position_votes={position: voter_count} if position else {},
        retained_private_vote_count=ALWAYS_PRIVATE_VOTE_COUNT if is_private else 0,
        legacy_votes=LegacyVotes(categories, voter_count, position, voter_count),
    )


def _spread_visits(statistics: PoiStatisticsV1) -> dict[int, int]:
    """Return daily counts at a constant rate up to the last visit, which have about the row's decayed count."""
    last_day = statistics.last_visit_seconds // SECONDS_PER_DAY
    day_count = min(max(last_day - statistics.first_visit_seconds // SECONDS_PER_DAY, 0) + 1, _MAX_SPREAD_DAYS)
    ages = np.arange(day_count)
    daily_rate = statistics.slow_decayed_count / np.exp(-ages * SECONDS_PER_DAY / SLOW_DECAY_SECONDS).sum()
    cumulative_counts = np.minimum(np.ceil(daily_rate * (ages + 1)), statistics.visit_count).astype(int)
    return {last_day - age: count for age, count in enumerate(np.diff(cumulative_counts, prepend=0).tolist()) if count}


def _convert_history(history: bytes) -> VisitLog:
    details = [VisitDetails("", seconds * 1000) for seconds in decode_visits(history)["seconds"].tolist()]
    return VisitLog(history, bytes(len(details) * STAY_END.size), details)


def _convert_event_keys(event_keys: bytes) -> bytes:
    return b"".join(key + UNKNOWN_CONTENT for key in split_records(event_keys, ID_KEY_BYTES))


def _convert_poi_keys(poi_keys: bytes, has_evicted_visits: bool) -> dict[int, PoiVote]:
    vote = PoiVote("", has_evicted_visits=has_evicted_visits, has_legacy_categories=True, has_legacy_position=True)
    return dict.fromkeys(np.frombuffer(poi_keys, "<i8").tolist(), vote)


def _build_empty_votes(visits: VisitLog) -> dict[int, PoiVote]:
    """Return the votes of a user who was stored with scoring disabled, and whom no statistics count."""
    return dict.fromkeys(visits.get_poi_keys(), PoiVote(""))
