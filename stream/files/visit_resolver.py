"""Resolution of positions and corrections to the visits that remain, for callers that run no partition."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from trailcast.stream.files.chunk import RejectedRow
from trailcast.stream.schema.events import (
    ErasureEvent,
    Event,
    PoiMerge,
    PoiMetadataEvent,
    Position,
    Retraction,
    UserMerge,
    Visit,
)
from trailcast.stream.stays import PoiIndex, StayState, detect_stays


class VisitResolver:
    """Applies events in time order, and holds all visits in memory."""

    def __init__(self) -> None:
        self._visits_by_user: dict[str, dict[str, Visit]] = defaultdict(dict)
        self._stay_states: dict[str, StayState] = defaultdict(StayState)
        self._poi_index = PoiIndex()
        self._circles_by_poi: dict[str, tuple[float | None, ...]] = {}
        self._user_aliases: dict[str, str] = {}
        self._poi_aliases: dict[str, str] = {}

    def apply_events(self, events: Iterable[Event | RejectedRow]) -> None:
        for event in events:
            if isinstance(event, PoiMetadataEvent):
                self._update_circle(event)
            elif isinstance(event, PoiMerge):
                _add_alias(self._poi_aliases, event.poi, event.into)
            elif not isinstance(event, RejectedRow):
                self._apply_user_event(_resolve_alias(self._user_aliases, event.user), event)

    def get_visits(self) -> list[Visit]:
        """Return the remaining visits, under the ids that their users and POIs were merged into."""
        return [
            replace(visit, user=user, poi=_resolve_alias(self._poi_aliases, visit.poi))
            for user, visits in self._visits_by_user.items()
            for visit in visits.values()
        ]

    def _apply_user_event(self, user: str, event: Event) -> None:
        visits = self._visits_by_user[user]
        match event:
            case Visit():
                visits.setdefault(event.id, event)
            case Position():
                self.apply_events(detect_stays(self._stay_states[user], event, self._poi_index))
            case ErasureEvent():
                visits.clear()
                self._stay_states.pop(user, None)
            case Retraction(from_ms=int(from_ms), to_ms=int(to_ms)):
                for visit in [visit for visit in visits.values() if from_ms <= visit.timestamp_ms < to_ms]:
                    del visits[visit.id]
            case Retraction():
                for visit_id in event.ids:
                    visits.pop(visit_id, None)
            case UserMerge() if _add_alias(self._user_aliases, user, event.into):
                self.apply_events(self._visits_by_user.pop(user).values())

    def _update_circle(self, event: PoiMetadataEvent) -> None:
        circle: tuple[float | None, ...] = event.lat, event.lon, event.radius
        if (stored := self._circles_by_poi.get(event.poi)) and not event.deleted:
            circle = tuple(old if new is None else new for old, new in zip(stored, circle, strict=True))
        lat, lon, radius = self._circles_by_poi[event.poi] = circle
        if lat is None or lon is None:
            self._poi_index.remove_poi(event.poi)
        else:
            self._poi_index.set_poi(event.poi, lat, lon, radius)


def _resolve_alias(aliases: dict[str, str], name: str) -> str:
    while name in aliases:
        name = aliases[name]
    return name


def _add_alias(aliases: dict[str, str], name: str, into: str) -> bool:
    """Record that `name` is merged `into` another id, and return False if both already are the same."""
    name, into = _resolve_alias(aliases, name), _resolve_alias(aliases, into)
    if name != into:
        aliases[name] = into
    return name != into
