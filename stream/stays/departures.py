"""Splitting of completed visits, so that a replay learns of each departure only when it happens."""

import heapq
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from trailcast.stream.schema.events import Departure, Event, Visit


def split_departures(events: Iterable[Event]) -> Iterator[Event]:
    """Yield the time-ordered `events` with each visit's end removed, and a `Departure` at the time of that end.

    A departure precedes the later events that have the same timestamp.
    """
    pending: list[tuple[int, int, Departure]] = []
    for index, event in enumerate(events):
        while pending and pending[0][0] <= (getattr(event, "timestamp_ms", 0) or 0):
            yield heapq.heappop(pending)[2]
        if type(event) is Visit and event.end_ms is not None:
            heapq.heappush(pending, (event.end_ms, index, Departure(event.user, event.end_ms, event.id)))
            yield replace(event, end_ms=None)
        else:
            yield event
    yield from (departure for _, _, departure in sorted(pending))
