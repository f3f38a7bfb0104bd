"""Opening hours in the time zone of a POI."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from opening_hours import OpeningHours
from tzfpy import get_tz

_CACHED_SCHEDULE_COUNT = 65_536


class Schedule(NamedTuple):
    """OpenStreetMap opening hours. `position` selects the time zone, public holidays and sunrise, if it is known."""

    expression: str
    zone_name: str | None = None
    position: tuple[float, float] | None = None

    @classmethod
    def from_position(cls, expression: str, position: tuple[float, float] | None) -> "Schedule":
        """Round the position to a tenth of a degree, so that nearby POIs with equal hours share one schedule."""
        if position is None:
            return cls(expression)
        lat, lon = position
        return cls(expression, get_tz(lon, lat) or None, (round(lat, 1), round(lon, 1)))

    def is_open(self, utc_seconds: int, utc_offset_seconds: int) -> bool:
        """Return whether the POI is open at `utc_seconds`. `utc_offset_seconds` applies if its zone is unknown.

        >>> schedule = Schedule.from_position("Mo-Fr 08:00-18:00", (35.68, 139.77))
        >>> schedule.is_open(1_709_510_400, 0), schedule.is_open(1_709_553_600, 0)  # Monday, 09:00 and 21:00 in Tokyo.
        (True, False)
        """
        instant = datetime.fromtimestamp(utc_seconds, UTC)
        if self.zone_name:
            local_time = instant.astimezone(ZoneInfo(self.zone_name))
        else:
            local_time = instant + timedelta(seconds=utc_offset_seconds)
        return _parse_schedule(self).is_open(local_time.replace(tzinfo=None))


@lru_cache(_CACHED_SCHEDULE_COUNT)
def _parse_schedule(schedule: Schedule) -> OpeningHours:
    zone = ZoneInfo(schedule.zone_name) if schedule.zone_name else None
    return OpeningHours(schedule.expression, timezone=zone, coords=schedule.position)
