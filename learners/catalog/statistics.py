"""One partition's statistics of a POI and of a category name, and a POI's metadata.

The statistics are sums of users' contributions, and every contribution can be subtracted again.
"""

from collections.abc import Hashable
from typing import Literal, TypeVar

import msgspec

from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR, is_weekend

FAST_DECAY_SECONDS = 2.0 * SECONDS_PER_DAY
WEEK_DECAY_SECONDS = 7.0 * SECONDS_PER_DAY
SLOW_DECAY_SECONDS = 30.0 * SECONDS_PER_DAY
QUARTER_DECAY_SECONDS = 90.0 * SECONDS_PER_DAY
MAX_VISITS_PER_VISITOR = 8
"""Only this many of a user's latest visits to a POI are counted in its statistics."""
MAX_SUCCESSOR_COUNT = 24
MAX_CATEGORY_COUNT = 64
MAX_POSITION_COUNT = 15
MAX_DAY_COUNT = 96
ALWAYS_PRIVATE_VOTE_COUNT = 2**30
"""The private votes of a POI that was private before votes were stored. It exceeds any visitor count."""

Coordinates = tuple[float, float]
"""Latitude and longitude in degrees."""
K = TypeVar("K", bound=Hashable)


def increment_count(counts: dict[K, int], key: K, max_size: int) -> None:
    """Count `key` in a table of at most `max_size` keys, whose counts never exceed the true ones.

    In a full table a new key decrements the lowest count, and replaces that entry if it reaches zero.

    >>> counts = {"a": 2, "b": 1}
    >>> increment_count(counts, "c", 2)
    >>> counts
    {'a': 2, 'c': 1}
    """
    if key in counts:
        counts[key] += 1
        return
    if len(counts) >= max_size:
        decrement_count(counts, min(counts, key=counts.__getitem__))
    if len(counts) < max_size:
        counts[key] = 1


def decrement_count(counts: dict[K, int], key: K) -> None:
    """Subtract one from the count of `key` if it has one, and remove the key at zero."""
    if (count := counts.get(key, 0)) > 1:
        counts[key] = count - 1
    elif count:
        del counts[key]


class LegacyVotes(msgspec.Struct, array_like=True, gc=False):
    """The categories and position of a version 1 row, and how many of its visitors still count as their voters."""

    categories: tuple[str, ...]
    category_voter_count: int
    position: Coordinates | None
    position_voter_count: int


class PoiStatistics(msgspec.Struct, array_like=True, gc=False):
    """One partition's statistics of one POI, in bounded size. The field order is a stored format, which `counts` reads.

    Attributes:
        poi: The id. It is empty if `visitor_count` is 0, or if only visits that were stored without it are counted.
        visit_count: The counted visits, at most `MAX_VISITS_PER_VISITOR` per visitor. The other counts use the same.
        first_visit_seconds: The UTC time of the first counted visit. After a subtraction it is only exact to the day.
        last_visit_seconds: The same for the last one.
        daily_counts: The visits on each of the latest `MAX_DAY_COUNT` UTC days that have any, by days since 1970.
        category_votes: The number of visitors who gave each category, in order of arrival.
        position_votes: The same for coordinates. Each visitor has one vote.
        private_vote_count: The current visitors who gave a private category.
        retained_private_vote_count: The private votes of erased visitors. A new private vote replaces one of these, so
            that one user cannot accumulate them.
        created_time: The stream time at which the row was created, in epoch milliseconds.
        is_vacated: Whether the partition's last visitor was erased. The row then holds only the retained votes.

    >>> statistics = PoiStatistics("p9")
    >>> statistics.add_visit(36_000, 3600)
    >>> statistics.visit_count, statistics.hourly_counts[11], statistics.daily_counts
    (1, 1, {0: 1})
    """

    poi: str
    visitor_count: int = 0
    visit_count: int = 0
    first_visit_seconds: int = 0
    last_visit_seconds: int = 0
    weekend_count: int = 0
    hourly_counts: list[int] = msgspec.field(default_factory=lambda: [0] * 24)
    daily_counts: dict[int, int] = {}
    successor_counts: dict[int, int] = {}
    category_votes: dict[str, int] = {}
    position_votes: dict[Coordinates, int] = {}
    private_vote_count: int = 0
    retained_private_vote_count: int = 0
    created_time: int = 0
    is_vacated: bool = False
    legacy_votes: LegacyVotes | None = None

    def add_visit(self, utc_seconds: int, utc_offset_seconds: int) -> None:
        """Count a visit at `utc_seconds`, in a time zone `utc_offset_seconds` east. Visits may arrive in any order."""
        if not self.visit_count or utc_seconds < self.first_visit_seconds:
            self.first_visit_seconds = utc_seconds
        if utc_seconds > self.last_visit_seconds:
            self.last_visit_seconds = utc_seconds
        self._count_local_time(utc_seconds + utc_offset_seconds, 1)
        daily_counts, day = self.daily_counts, utc_seconds // SECONDS_PER_DAY
        daily_counts[day] = daily_counts.get(day, 0) + 1
        if len(daily_counts) > MAX_DAY_COUNT:
            del daily_counts[min(daily_counts)]

    def remove_visit(self, utc_seconds: int, utc_offset_seconds: int) -> None:
        """Subtract a visit that `add_visit` counted."""
        self._count_local_time(utc_seconds + utc_offset_seconds, -1)
        daily_counts, day = self.daily_counts, utc_seconds // SECONDS_PER_DAY
        decrement_count(daily_counts, day)
        if utc_seconds <= self.first_visit_seconds or (
            day == self.first_visit_seconds // SECONDS_PER_DAY and day not in daily_counts
        ):
            self.first_visit_seconds = min(daily_counts, default=0) * SECONDS_PER_DAY
        if utc_seconds == self.last_visit_seconds or (
            day == self.last_visit_seconds // SECONDS_PER_DAY and day not in daily_counts
        ):
            self.last_visit_seconds = max(max(daily_counts, default=0) * SECONDS_PER_DAY, self.first_visit_seconds)

    def _count_local_time(self, local_seconds: int, change: int) -> None:
        hour_index = local_seconds // SECONDS_PER_HOUR
        self.visit_count += change
        self.hourly_counts[hour_index % 24] += change
        self.weekend_count += change * is_weekend(hour_index // 24)


class CategoryStatistics(msgspec.Struct, array_like=True, gc=False):
    """The number of one partition's users who sent `name` as a POI category, and as an app category."""

    name: str
    poi_user_count: int = 0
    app_user_count: int = 0


class PoiMetadata(msgspec.Struct, omit_defaults=True):
    """A POI's description, in which None and () mean unknown. The field names are a stored format.

    `summation` reads the encoded fields, which it distinguishes by their first two letters.

    Attributes:
        radius: The distance in meters within which a position belongs to the POI.
        had_private_category: Whether a `poi` event since the last deletion gave a private category.
        merged_into: The POI that has taken over this one's visits.
    """

    poi: str
    name: str | None = None
    categories: tuple[str, ...] = ()
    lat: float | None = None
    lon: float | None = None
    hidden: bool = False
    visibility: Literal["auto", "public", "private"] = "auto"
    tags: tuple[str, ...] = ()
    opening_hours: str | None = None
    radius: float | None = None
    had_private_category: bool = False
    merged_into: str | None = None
