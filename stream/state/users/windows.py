"""One user's open days: the trail of each visit, the parent visit of each app event, and the end of each day.

`app_gap_ms` is the longest time after a visit at which an app event is still assigned to it.
`open_stay_ms` is the time of a visit whose departure is expected, if there is one.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable
from operator import attrgetter
from struct import Struct

import msgspec
import numpy as np

from trailcast.stream.schema.events import DAY_MS, MAX_CATEGORIES, EventValidationError, Visit

MAX_DAY_VISITS = 5000
MAX_DAY_BYTES = 900_000
"""A trail must fit in a Kafka record, 1 MB by default."""
_MAX_UNMEASURED_VISITS = 8
"""With the longest ids, POI categories and joined app categories, all escaped, a visit takes under 110,000 bytes."""
MAX_OPEN_DAYS = 4
MAX_UNASSIGNED_APP_EVENTS = 128
"""This many recent app events can still be assigned to a visit that arrives later. Older ones are finalized."""
_MAX_APP_EVENT_BYTES = 2**17
"""Events with long category lists are finalized earlier, to keep the unassigned ones near this size."""
_SMALL_APP_EVENT_CHARACTERS = _MAX_APP_EVENT_BYTES // MAX_UNASSIGNED_APP_EVENTS // 4
_DAYLIGHT_SAVING_MS = 3_600_000
"""A local day may end one hour later than the UTC offset of its last visit implies."""
_MAX_DEPARTURE_WAIT_MS = 12 * 3_600_000
"""A day whose last stay is still open ends this much later, so that an overnight stay has its end in the trail."""
_NO_DAY_INDEX = -(2**31)
_JSON_KEY_BYTES = len('"id":"poi":"time":"poi_categories":"app_categories":"end":"2024-03-04T09:40:00.123000-08:00"')
_PART_COUNT_ENTRY = Struct("<ii")
_MAX_PART_COUNT_BYTES = 25_000 * _PART_COUNT_ENTRY.size

_get_timestamp_ms = attrgetter("timestamp_ms")
_encode_json = msgspec.json.Encoder().encode


class OpenDay(msgspec.Struct, array_like=True, eq=False, gc=False):
    """`day_index` counts local days from 1970-01-01.

    `size_bytes` is an upper bound on the trail's JSON size. It is 0 until it is first needed, which for most days is
    never, because `_MAX_UNMEASURED_VISITS` visits of the largest size fit in a trail.
    """

    day_index: int
    visits: list[Visit]
    size_bytes: int = 0
    part: int = 0

    def measure_size(self) -> int:
        self.size_bytes = self.size_bytes or sum(map(_estimate_size, self.visits))
        return self.size_bytes

    def reserve_visit(self, visit: Visit) -> None:
        """Add the size of `visit`, or raise `EventValidationError` if the day is full."""
        size_bytes = self.measure_size() + _estimate_size(visit)
        if len(self.visits) >= MAX_DAY_VISITS or size_bytes > MAX_DAY_BYTES:
            raise EventValidationError(
                "limit",
                "user",
                f"daily limit exceeded: visit_count={len(self.visits) + 1} (maximum {MAX_DAY_VISITS}), "
                f"size_bytes={size_bytes} (maximum {MAX_DAY_BYTES})",
            )
        self.size_bytes = size_bytes


class Window(msgspec.Struct, array_like=True, gc=False):
    """Open days, and app events that are not yet assigned to a visit, as (timestamp in ms, categories).

    `part_counts` holds int32 pairs of (day index, trails emitted), so that no trail id is used twice.
    """

    days: list[OpenDay] = []
    app_events: list[tuple[int, tuple[str, ...]]] = []
    part_counts: bytes = b""
    newest_closed_day: int = _NO_DAY_INDEX

    def add_visit(self, visit: Visit, app_gap_ms: int, is_held: bool = False) -> list[OpenDay]:
        """Add `visit` to its local day. Opening a day closes the earlier ones, which are returned, unless `is_held`."""
        day_index = (visit.timestamp_ms + visit.utc_offset_seconds * 1000) // DAY_MS
        days = self.days
        if len(days) >= MAX_OPEN_DAYS and sum(map(OpenDay.measure_size, days)) > MAX_OPEN_DAYS * MAX_DAY_BYTES:
            # Only days that a hold kept open can reach this size.
            return self.close_days(days, app_gap_ms) + self.add_visit(visit, app_gap_ms)
        days_to_close = []
        for day in days:
            if day.day_index < day_index:
                days_to_close.append(day)
            elif day.day_index == day_index:
                visits = day.visits
                if day.size_bytes or len(visits) >= _MAX_UNMEASURED_VISITS:
                    day.reserve_visit(visit)
                if visits[-1].timestamp_ms <= visit.timestamp_ms:
                    visits.append(visit)
                else:
                    insort(visits, visit, key=_get_timestamp_ms)
                return []
        if not days_to_close and len(days) >= MAX_OPEN_DAYS:
            days_to_close = days[1:2]  # A backfill is arriving newest first. The current day stays open.
        days.append(OpenDay(day_index, [visit]))
        return [] if is_held else self.close_days(days_to_close, app_gap_ms)

    def add_app_event(self, timestamp_ms: int, categories: tuple[str, ...], app_gap_ms: int) -> None:
        self.app_events.append((timestamp_ms, categories))
        is_large = sum(map(len, categories)) > _SMALL_APP_EVENT_CHARACTERS
        while len(self.app_events) > MAX_UNASSIGNED_APP_EVENTS or (
            is_large and len(_encode_json(self.app_events)) > _MAX_APP_EVENT_BYTES
        ):
            oldest_ms, oldest_categories = self.app_events.pop(0)
            if parent := self._find_parent_visit(oldest_ms, app_gap_ms):
                _assign_app_categories(*parent, oldest_categories)

    def find_app_categories(self, visit: Visit, app_gap_ms: int) -> list[str]:
        """Return the categories of the unassigned app events that would belong to `visit` as the latest visit."""
        visit_ms, end_ms = visit.timestamp_ms, visit.end_ms
        return [
            name
            for timestamp_ms, categories in self.app_events
            if timestamp_ms >= visit_ms and is_during_visit(timestamp_ms, visit_ms, end_ms, app_gap_ms)
            for name in categories
        ]

    def set_visit_end(self, visit_id: str, timestamp_ms: int, end_ms: int) -> None:
        """Set the end of the visit `visit_id`, which began at `timestamp_ms`, if its day is still open."""
        for day in self.days:
            start = bisect_left(day.visits, timestamp_ms, key=_get_timestamp_ms)
            for index in range(start, bisect_right(day.visits, timestamp_ms, key=_get_timestamp_ms)):
                if day.visits[index].id == visit_id:
                    day.visits[index] = msgspec.structs.replace(day.visits[index], end_ms=end_ms)

    def replace_visits(self, replace_visit: Callable[[Visit], Visit | None]) -> None:
        """Replace each open visit with its result, which must have the same time. None removes the visit."""
        days, self.days = self.days, []
        for day in days:
            part = None
            for visit in filter(None, map(replace_visit, day.visits)):
                size_bytes = _estimate_size(visit)
                if part is None or part.size_bytes + size_bytes > MAX_DAY_BYTES:  # Longer ids may overfill the day.
                    self.days.append(part := OpenDay(day.day_index, []))
                part.visits.append(visit)
                part.size_bytes += size_bytes

    def merge_part_counts(self, other: "Window") -> None:
        """Raise the part counts to those of `other`, a window of the same user in another deployment."""
        counts = dict(_PART_COUNT_ENTRY.iter_unpack(self.part_counts))
        for day_index, count in _PART_COUNT_ENTRY.iter_unpack(other.part_counts):
            counts[day_index] = max(count, counts.get(day_index, 0))
        self.part_counts = b"".join(_PART_COUNT_ENTRY.pack(*entry) for entry in counts.items())
        self.newest_closed_day = max(self.newest_closed_day, other.newest_closed_day)

    def get_earliest_end_time(self, app_gap_ms: int, open_stay_ms: int | None) -> int:
        """Return the stream time at which the first of the open days ends."""
        return min(_compute_end_time(day, app_gap_ms, open_stay_ms) for day in self.days)

    def close_ended_days(self, stream_time: int, app_gap_ms: int, open_stay_ms: int | None) -> list[OpenDay]:
        ended_days = [day for day in self.days if _compute_end_time(day, app_gap_ms, open_stay_ms) <= stream_time]
        return self.close_days(ended_days, app_gap_ms)

    def close_days(self, days: list[OpenDay], app_gap_ms: int) -> list[OpenDay]:
        """Finalize the app events of `days`, assign their part numbers, remove them and return them."""
        if days and self.app_events:
            self._assign_app_events(days, app_gap_ms)
        if days is self.days:
            days = days.copy()
        for day in days:
            self.days.remove(day)
            day.part = self._allocate_part(day.day_index)
        return days

    def build_erased_window(self, cutoff_ms: int) -> "Window":
        """Return an empty window with only the part counts of days that a visit after `cutoff_ms` could reopen."""
        entries = np.frombuffer(self.part_counts, "<i4").reshape(-1, 2)
        retained = entries[entries[:, 0] >= cutoff_ms // DAY_MS - 1]
        return Window(part_counts=retained.tobytes(), newest_closed_day=int(retained[:, 0].max(initial=_NO_DAY_INDEX)))

    def _assign_app_events(self, days: list[OpenDay], app_gap_ms: int) -> None:
        unassigned = []
        for app_event in self.app_events:
            if (parent := self._find_parent_visit(app_event[0], app_gap_ms)) and parent[0] in days:
                _assign_app_categories(*parent, app_event[1])
            else:
                unassigned.append(app_event)
        self.app_events = unassigned

    def _find_parent_visit(self, timestamp_ms: int, app_gap_ms: int) -> tuple[OpenDay, int] | None:
        """Return the day and index of the latest open visit before `timestamp_ms`, if that is during the visit."""
        parent, earliest_ms = None, timestamp_ms - app_gap_ms
        for day in self.days:
            index = bisect_right(day.visits, timestamp_ms, key=_get_timestamp_ms) - 1
            if index >= 0 and day.visits[index].timestamp_ms >= earliest_ms:
                parent, earliest_ms = (day, index), day.visits[index].timestamp_ms
        end_ms = parent[0].visits[parent[1]].end_ms if parent else None
        return parent if is_during_visit(timestamp_ms, earliest_ms, end_ms, app_gap_ms) else None

    def _allocate_part(self, day_index: int) -> int:
        if day_index <= self.newest_closed_day:
            entries = np.frombuffer(self.part_counts, "<i4").reshape(-1, 2).copy()
            for index in np.flatnonzero(entries[:, 0] == day_index):
                entries[index, 1] += 1
                self.part_counts = entries.tobytes()
                return int(entries[index, 1]) - 1
        else:
            self.newest_closed_day = day_index
        self.part_counts = self.part_counts[-_MAX_PART_COUNT_BYTES:] + _PART_COUNT_ENTRY.pack(day_index, 1)
        return 0


def is_during_visit(timestamp_ms: int, visit_ms: int, end_ms: int | None, app_gap_ms: int) -> bool:
    """Return whether an app event at `timestamp_ms` belongs to a visit at `visit_ms` that ended at `end_ms`."""
    return visit_ms <= timestamp_ms <= visit_ms + app_gap_ms and (end_ms is None or timestamp_ms <= end_ms)


def merge_categories(existing: tuple[str, ...], added: tuple[str, ...] | list[str]) -> tuple[str, ...]:
    """Return the ordered union of two lists of categories, truncated to `MAX_CATEGORIES`.

    >>> merge_categories(("Music",), ("Maps", "Music"))
    ('Music', 'Maps')
    """
    return tuple(dict.fromkeys((*existing, *added)))[:MAX_CATEGORIES]


def _estimate_size(visit: Visit) -> int:
    return len(_encode_json(visit)) + _JSON_KEY_BYTES


def _assign_app_categories(day: OpenDay, visit_index: int, categories: tuple[str, ...]) -> None:
    """Add `categories` to a visit, unless the trail would then exceed `MAX_DAY_BYTES`."""
    visit = day.visits[visit_index]
    if (merged := merge_categories(visit.app_categories, categories)) == visit.app_categories:
        return
    if day.size_bytes:
        added_bytes = len(_encode_json(merged)) - len(_encode_json(visit.app_categories))
        if day.size_bytes + added_bytes > MAX_DAY_BYTES:
            return
        day.size_bytes += added_bytes
    day.visits[visit_index] = msgspec.structs.replace(visit, app_categories=merged)


def _compute_end_time(day: OpenDay, app_gap_ms: int, open_stay_ms: int | None) -> int:
    last_visit = day.visits[-1]
    midnight_ms = (day.day_index + 1) * DAY_MS - last_visit.utc_offset_seconds * 1000
    delay_ms = _MAX_DEPARTURE_WAIT_MS if last_visit.timestamp_ms == open_stay_ms else 0
    return max(midnight_ms + _DAYLIGHT_SAVING_MS + delay_ms, last_visit.timestamp_ms + app_gap_ms + 1)
