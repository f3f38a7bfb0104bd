"""Adding a user's contribution to a partition's statistics, and subtracting it.

The contribution is a function of the user's state. Any change of that state, whether a late visit, an erasure, a
retraction, a merge or an import, is applied as the difference between the contributions before and after it.
"""

from collections.abc import Collection, Iterable
from struct import Struct
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.statistics import (
    ALWAYS_PRIVATE_VOTE_COUNT,
    MAX_CATEGORY_COUNT,
    MAX_POSITION_COUNT,
    MAX_SUCCESSOR_COUNT,
    MAX_VISITS_PER_VISITOR,
    CategoryStatistics,
    PoiStatistics,
    decrement_count,
    increment_count,
)
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.pois.poi_statistics import PoiTables, encode_poi_key
from trailcast.stream.state.users.archive import POI_KEY_BYTES
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.visit_log import VISIT_BYTES, VISIT_HEAD
from trailcast.stream.state.users.votes import PoiVote

MAX_TRAFFIC_DAYS = 1024
_NO_VOTE = PoiVote("")
_KEY_AND_TIME = Struct(f"<{POI_KEY_BYTES}sI")
"""The encoded POI key and the epoch seconds at the start of a visit record."""
CountedVisit = tuple[int, int, int]
"""Epoch seconds, the UTC offset in seconds, and the key of the POI that was visited next, or 0."""


class Contribution(NamedTuple):
    """A snapshot of what a user contributes. The fields are as in `UserState`."""

    history: bytes = b""
    counted_after_seconds: int = -1
    votes: dict[int, PoiVote] = {}  # noqa: RUF012
    poi_category_names: tuple[str, ...] = ()
    app_category_names: tuple[str, ...] = ()

    @classmethod
    def from_user(cls, user: UserState) -> "Contribution":
        """Return the contribution of `user`, whose archive must be unpacked."""
        if not user.is_counted:
            return cls()
        names = (user.poi_category_names, user.app_category_names)
        return cls(user.history, user.counted_after_seconds, user.votes.copy(), *names)

    def find_counted_visits(self, poi_key: int) -> list[CountedVisit]:
        """Return the latest `MAX_VISITS_PER_VISITOR` visits to a POI, oldest first."""
        starts = _find_latest_visits(self.history, encode_poi_key(poi_key), len(self.history))
        visits = [_read_visit(self.history, start) for start in reversed(starts)]
        return [visit for visit in visits if visit[0] > self.counted_after_seconds]

    def find_active_days(self) -> set[int]:
        seconds = decode_visits(self.history)["seconds"].astype(np.int64)
        return set((seconds[seconds > self.counted_after_seconds] // SECONDS_PER_DAY).tolist())


class ContributionWriter:
    """Edits `tables` as part of the batch at `cursor`. A row that already includes that batch is left unchanged."""

    def __init__(self, tables: PoiTables, cursor: Cursor, private_categories: PrivateCategories) -> None:
        self._tables = tables
        self._cursor = cursor
        self._private_categories = private_categories

    def add_latest_visit(self, history: bytes, counted_after_seconds: int, is_first_visit: bool) -> None:
        """Count the visit that was appended to `history`. The user's vote must be counted first.

        This is `replace_visits` for the common case. `is_first_visit` says that the POI occurs nowhere else in it.
        """
        start = len(history) - VISIT_BYTES
        poi_key, seconds, utc_offset_seconds = VISIT_HEAD.unpack_from(history, start)
        previous_seconds = -1
        if start:
            encoded_key, previous_seconds = _KEY_AND_TIME.unpack_from(history, start - VISIT_BYTES)
            if previous_seconds > counted_after_seconds and (statistics := self._edit_statistics(encoded_key)):
                increment_count(statistics.successor_counts, poi_key, MAX_SUCCESSOR_COUNT)
        if seconds <= counted_after_seconds:
            return
        if statistics := self._edit_statistics(encoded_key := history[start : start + POI_KEY_BYTES]):
            statistics.add_visit(seconds, utc_offset_seconds)
            starts = [] if is_first_visit else _find_latest_visits(history, encoded_key, start)
            if len(starts) == MAX_VISITS_PER_VISITOR:
                displaced_visit = _read_visit(history, starts[-1])
                if displaced_visit[0] > counted_after_seconds:
                    _remove_visit(statistics, displaced_visit)
        day = seconds // SECONDS_PER_DAY
        if previous_seconds <= counted_after_seconds or previous_seconds // SECONDS_PER_DAY != day:
            self._count_active_days((), (day,))

    def remove_first_visits(self, history: bytes, count: int, counted_after_seconds: int) -> None:
        """Subtract the first `count` visits of `history`, which must have more, as `replace_visits` would."""
        if count <= 0:
            return
        poi_keys = decode_visits(history)["poi"].copy()
        is_same_poi = poi_keys[:count, None] == poi_keys
        later_counts = is_same_poi.sum(axis=1) - np.tril(is_same_poi[:, :count]).sum(axis=1)
        for start in (np.flatnonzero(later_counts < MAX_VISITS_PER_VISITOR) * VISIT_BYTES).tolist():
            visit, encoded_key = _read_visit(history, start), history[start : start + POI_KEY_BYTES]
            if visit[0] > counted_after_seconds and (statistics := self._edit_statistics(encoded_key)):
                _remove_visit(statistics, visit)
        evicted, retained = (
            Contribution(records, counted_after_seconds).find_active_days()
            for records in (history[: count * VISIT_BYTES], history[count * VISIT_BYTES :][:VISIT_BYTES])
        )
        self._count_active_days(evicted - retained, ())

    def replace_contribution(self, before: Contribution, after: Contribution, is_erasure: bool = False) -> None:
        """Apply the difference between two contributions. With `is_erasure`, withdrawn private votes are retained."""
        for poi_key, vote in after.votes.items():
            if vote is not before.votes.get(poi_key):
                self.replace_vote(poi_key, before.votes.get(poi_key), vote, is_erasure)
        if before.history != after.history:
            is_eviction = before.history.endswith(after.history)
            changed = before.history[: -len(after.history) or None] if is_eviction else before.history + after.history
            self.replace_visits(before, after, dict.fromkeys(decode_visits(changed)["poi"].tolist()))
        for poi_key, vote in before.votes.items():
            if poi_key not in after.votes:
                self.replace_vote(poi_key, vote, None, is_erasure)
        self.replace_names(before.poi_category_names, after.poi_category_names, is_app=False)
        self.replace_names(before.app_category_names, after.app_category_names, is_app=True)

    def replace_visits(self, before: Contribution, after: Contribution, poi_keys: Iterable[int]) -> None:
        """Apply the difference between two histories, whose counted visits differ only at `poi_keys`."""
        for poi_key in poi_keys:
            removed, added = before.find_counted_visits(poi_key), []
            for visit in after.find_counted_visits(poi_key):
                if visit in removed:
                    removed.remove(visit)
                else:
                    added.append(visit)
            if (removed or added) and (statistics := self._edit_statistics(encode_poi_key(poi_key))):
                for visit in removed:
                    _remove_visit(statistics, visit)
                for seconds, utc_offset_seconds, successor_key in added:
                    statistics.add_visit(seconds, utc_offset_seconds)
                    if successor_key:
                        increment_count(statistics.successor_counts, successor_key, MAX_SUCCESSOR_COUNT)
        days_before, days_after = before.find_active_days(), after.find_active_days()
        self._count_active_days(days_before - days_after, sorted(days_after - days_before))

    def replace_vote(self, poi_key: int, old: PoiVote | None, new: PoiVote | None, is_erasure: bool = False) -> None:
        """Replace a user's vote, where None means that the user is not a visitor."""
        row = self._tables.statistics.edit_row(encode_poi_key(poi_key), self._cursor.offset)
        if not row or (old and not (row.value and row.value.visitor_count)):
            return
        statistics = row.value = row.value or PoiStatistics("")
        if not statistics.visitor_count:
            statistics.created_time, statistics.is_vacated = self._cursor.stream_time, False
        statistics.visitor_count += (new is not None) - (old is not None)
        old, new = old or _NO_VOTE, new or _NO_VOTE
        statistics.poi = statistics.poi or new.poi
        _replace_descriptions(statistics, old, new)
        statistics.private_vote_count = max(statistics.private_vote_count + new.is_private - old.is_private, 0)
        if new.is_private and not old.is_private and statistics.retained_private_vote_count:
            statistics.retained_private_vote_count -= 1
        elif is_erasure and not new.is_private and (old.is_private or self._is_private(old)):
            statistics.retained_private_vote_count += 1
        if statistics.visitor_count <= 0:
            retained_count = statistics.retained_private_vote_count
            remainder = PoiStatistics("", retained_private_vote_count=retained_count, is_vacated=is_erasure)
            row.value = remainder if retained_count or is_erasure else None

    def replace_names(self, old_names: tuple[str, ...], new_names: tuple[str, ...], is_app: bool) -> None:
        """Replace the app or POI category names that a user has sent."""
        if old_names == new_names:
            return
        old_set, new_set = set(old_names), set(new_names)
        for name in (name for name in old_names + new_names if (name in old_set) != (name in new_set)):
            if row := self._tables.categories.edit_row(encode_poi_key(hash_id(name)), self._cursor.offset):
                statistics, change = row.value or CategoryStatistics(name), 1 if name in new_set else -1
                if is_app:
                    statistics.app_user_count = max(statistics.app_user_count + change, 0)
                else:
                    statistics.poi_user_count = max(statistics.poi_user_count + change, 0)
                row.value = statistics if statistics.poi_user_count or statistics.app_user_count else None

    def retain_private_votes(self, poi_key: int, vote_count: int) -> None:
        """Add the private votes of visitors who were erased in another deployment, or under another POI id."""
        if vote_count and (row := self._tables.statistics.edit_row(encode_poi_key(poi_key), self._cursor.offset)):
            statistics = row.value = row.value or PoiStatistics("")
            total_count = statistics.retained_private_vote_count + vote_count
            statistics.retained_private_vote_count = min(total_count, ALWAYS_PRIVATE_VOTE_COUNT)

    def _is_private(self, vote: PoiVote) -> bool:
        """Classify `vote` under the current settings, which may have changed since it was counted."""
        return self._private_categories.has_private_name(vote.categories)

    def _edit_statistics(self, encoded_key: bytes) -> PoiStatistics | None:
        row = self._tables.statistics.edit_row(encoded_key, self._cursor.offset)
        return row.value if row and row.value and row.value.visitor_count else None

    def _count_active_days(self, removed_days: Collection[int], added_days: Collection[int]) -> None:
        if (removed_days or added_days) and (row := self._tables.daily_users.edit_row(b"", self._cursor.offset)):
            counts = row.value or {}
            for day in removed_days:
                decrement_count(counts, day)
            for day in added_days:
                if day not in counts and len(counts) >= MAX_TRAFFIC_DAYS:
                    del counts[min(counts, key=lambda other_day: (counts[other_day] > 1, other_day))]
                counts[day] = counts.get(day, 0) + 1
            row.value = counts or None


def _replace_descriptions(statistics: PoiStatistics, old: PoiVote, new: PoiVote) -> None:
    """Replace a user's votes for categories and for a position."""
    old_categories, old_position, legacy = old.categories, old.position, statistics.legacy_votes
    if legacy and old.has_legacy_categories and not new.has_legacy_categories:
        old_categories, legacy.category_voter_count = legacy.categories, legacy.category_voter_count - 1
        legacy.categories = legacy.categories if legacy.category_voter_count > 0 else ()
    if legacy and old.has_legacy_position and not new.has_legacy_position:
        old_position, legacy.position_voter_count = legacy.position, legacy.position_voter_count - 1
        legacy.position = legacy.position if legacy.position_voter_count > 0 else None
    for name in old_categories:
        if name not in new.categories:
            decrement_count(statistics.category_votes, name)
    for name in new.categories:
        if name not in old_categories:
            increment_count(statistics.category_votes, name, MAX_CATEGORY_COUNT)
    if old_position and old_position != new.position:
        decrement_count(statistics.position_votes, old_position)
    if new.position and old_position != new.position:
        increment_count(statistics.position_votes, new.position, MAX_POSITION_COUNT)


def _remove_visit(statistics: PoiStatistics, visit: CountedVisit) -> None:
    seconds, utc_offset_seconds, successor_key = visit
    statistics.remove_visit(seconds, utc_offset_seconds)
    decrement_count(statistics.successor_counts, successor_key)


def _find_latest_visits(history: bytes, encoded_poi_key: bytes, stop: int) -> list[int]:
    """Return the byte offsets of the latest `MAX_VISITS_PER_VISITOR` visits to a POI before `stop`, newest first."""
    starts: list[int] = []
    while (stop := history.rfind(encoded_poi_key, 0, stop)) >= 0:
        if not stop % VISIT_BYTES:
            starts.append(stop)
            if len(starts) == MAX_VISITS_PER_VISITOR:
                break
    return starts


def _read_visit(history: bytes, start: int) -> CountedVisit:
    _, seconds, utc_offset_seconds = VISIT_HEAD.unpack_from(history, start)
    next_start = start + VISIT_BYTES
    successor_key = VISIT_HEAD.unpack_from(history, next_start)[0] if next_start < len(history) else 0
    return seconds, utc_offset_seconds, successor_key
