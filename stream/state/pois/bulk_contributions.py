"""Adding the contributions of many new users to a partition's statistics at once, for an import or a restore.

The sums equal those of `ContributionWriter`, but each row is edited once per distinct value, instead of once per visit.
A full table keeps its largest counts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from trailcast.learners.catalog import statistics as limits
from trailcast.learners.catalog.statistics import CategoryStatistics, K, PoiStatistics
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR, is_weekend
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.pois.contributions import MAX_TRAFFIC_DAYS, Contribution
from trailcast.stream.state.pois.poi_statistics import PoiTables, encode_poi_key
from trailcast.stream.state.users.visit_log import VISIT_BYTES


def add_contributions(tables: PoiTables, cursor: Cursor, contributions: Sequence[Contribution]) -> None:
    """Add `contributions`, which have no visits of version 1, as part of the batch at `cursor`."""
    statistics_by_key = _add_votes(tables, cursor, contributions)
    _add_names(tables, cursor, contributions)
    records = decode_visits(b"".join(contribution.history for contribution in contributions))
    if not len(records):
        return
    visit_counts = [len(contribution.history) // VISIT_BYTES for contribution in contributions]
    user_indices = np.repeat(np.arange(len(contributions)), visit_counts)
    _add_visits(statistics_by_key, records, user_indices)
    if row := tables.daily_users.edit_row(b"", cursor.offset):
        active_days = (day for _, day, _ in _count_pairs(user_indices, records["seconds"] // SECONDS_PER_DAY))
        counts = Counter(row.value or {}) + Counter(active_days)
        row.value = dict(sorted(counts.items(), key=lambda item: (item[1] > 1, item[0]))[-MAX_TRAFFIC_DAYS:])


def _add_votes(tables: PoiTables, cursor: Cursor, contributions: Sequence[Contribution]) -> dict[int, PoiStatistics]:
    """Return the edited statistics by POI key. A row that already includes the batch is left out."""
    statistics_by_key = {}
    vote_counts = Counter(chain.from_iterable(contribution.votes.items() for contribution in contributions))
    for (poi_key, vote), count in vote_counts.items():
        if not (row := tables.statistics.edit_row(encode_poi_key(poi_key), cursor.offset)):
            continue
        statistics = statistics_by_key[poi_key] = row.value = row.value or PoiStatistics("")
        if not statistics.visitor_count:
            statistics.created_time, statistics.is_vacated = cursor.stream_time, False
        statistics.poi = statistics.poi or vote.poi
        statistics.visitor_count += count
        statistics.private_vote_count += count * vote.is_private
        for name in vote.categories:
            _add_count(statistics.category_votes, name, count, limits.MAX_CATEGORY_COUNT)
        if vote.position:
            _add_count(statistics.position_votes, vote.position, count, limits.MAX_POSITION_COUNT)
    return statistics_by_key


def _add_names(tables: PoiTables, cursor: Cursor, contributions: Sequence[Contribution]) -> None:
    poi_counts = Counter(chain.from_iterable(contribution.poi_category_names for contribution in contributions))
    app_counts = Counter(chain.from_iterable(contribution.app_category_names for contribution in contributions))
    for name in poi_counts | app_counts:
        if row := tables.categories.edit_row(encode_poi_key(hash_id(name)), cursor.offset):
            statistics = row.value = row.value or CategoryStatistics(name)
            statistics.poi_user_count += poi_counts[name]
            statistics.app_user_count += app_counts[name]


def _add_visits(statistics_by_key: dict[int, PoiStatistics], records: np.ndarray, user_indices: np.ndarray) -> None:
    poi_keys, poi_indices = np.unique(records["poi"], return_inverse=True)
    # The changes to a POI that has no edited row are discarded.
    rows = [statistics_by_key.get(key) or PoiStatistics("") for key in poi_keys.tolist()]
    counted = _select_latest_visits(user_indices * len(rows) + poi_indices)
    followed = counted[np.append(user_indices[1:] == user_indices[:-1], False)[counted]]
    successor_keys = poi_keys.tolist()
    for index, successor_index, count in _count_pairs(poi_indices[followed], poi_indices[followed + 1]):
        _add_count(rows[index].successor_counts, successor_keys[successor_index], count, limits.MAX_SUCCESSOR_COUNT)
    poi_indices, seconds = poi_indices[counted], records["seconds"][counted].astype(np.int64)
    local_hours = (seconds + records["offset"][counted]) // SECONDS_PER_HOUR
    for index, hour, count in _count_pairs(poi_indices, local_hours % 24):
        rows[index].hourly_counts[hour] += count
    for index, day, count in _count_pairs(poi_indices, seconds // SECONDS_PER_DAY):
        rows[index].daily_counts[day] = rows[index].daily_counts.get(day, 0) + count
    first_seconds, last_seconds = np.full(len(rows), seconds.max()), np.zeros(len(rows), np.int64)
    np.minimum.at(first_seconds, poi_indices, seconds)
    np.maximum.at(last_seconds, poi_indices, seconds)
    weekend_counts = np.bincount(poi_indices[is_weekend(local_hours // 24)], minlength=len(rows))
    totals = np.column_stack((np.bincount(poi_indices), weekend_counts, first_seconds, last_seconds)).tolist()
    for row, (visit_count, weekend_count, first, last) in zip(rows, totals, strict=True):
        row.first_visit_seconds = min(row.first_visit_seconds, first) if row.visit_count else first
        row.last_visit_seconds = max(row.last_visit_seconds, last)
        row.visit_count += visit_count
        row.weekend_count += weekend_count
        if len(row.daily_counts) > limits.MAX_DAY_COUNT:
            row.daily_counts = dict(sorted(row.daily_counts.items())[-limits.MAX_DAY_COUNT :])


def _select_latest_visits(group_ids: np.ndarray) -> np.ndarray:
    """Return the indices of the last `MAX_VISITS_PER_VISITOR` elements with each value of `group_ids`."""
    order, limit = np.argsort(group_ids, kind="stable"), limits.MAX_VISITS_PER_VISITOR
    sorted_ids = group_ids[order]
    return order[np.append(sorted_ids, [-1] * limit)[limit:] != sorted_ids]


def _count_pairs(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield each distinct pair of values, which are from 0 to 2**31, with its count.

    >>> list(_count_pairs(np.array([1, 0, 1]), np.array([5, 7, 5])))
    [(0, 7, 1), (1, 5, 2)]
    """
    pairs, counts = np.unique(first.astype(np.int64) << 32 | second, return_counts=True)
    return zip((pairs >> 32).tolist(), (pairs & 0xFFFFFFFF).tolist(), counts.tolist(), strict=True)


def _add_count(counts: dict[K, int], key: K, count: int, max_size: int) -> None:
    if key not in counts and len(counts) >= max_size:
        if counts[lowest_key := min(counts, key=counts.__getitem__)] > count:
            return
        del counts[lowest_key]
    counts[key] = counts.get(key, 0) + count
