"""Publishing events so that their records' timestamps give the order of a retraction and of the visits that it covers.

Kafka keeps the order of one user's events. After a merge, a user has several ids, whose events go to different
partitions, and workers compare the timestamps instead.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trailcast.stream.kafka.client.publisher import Publisher
from trailcast.stream.schema.events import Event, Retraction, Visit

_TIMESTAMP_STEP_SECONDS = 0.002
"""Kafka's timestamps have a resolution of one millisecond."""
_ANY_VISIT = None
"""Stands for the ids that a retraction by time covers."""


async def publish_in_order(publisher: Publisher, events: Sequence[Event]) -> None:
    for index, group in enumerate(split_dependent_events(events)):
        if index:
            await asyncio.sleep(_TIMESTAMP_STEP_SECONDS)
        await publisher.publish_events(group)


def split_dependent_events(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    """Yield consecutive groups, in none of which a retraction may cover a visit that has another user id."""
    if Retraction not in set(map(type, events)):
        yield events
        return
    start = 0
    users_by_key: dict[tuple[bool, str | None], set[str]] = defaultdict(set)
    for index, event in enumerate(events):
        if not isinstance(event, Visit | Retraction):
            continue
        is_visit = isinstance(event, Visit)
        visit_ids = (event.id, _ANY_VISIT) if isinstance(event, Visit) else event.ids or (_ANY_VISIT,)
        if any(user != event.user for key in visit_ids for user in users_by_key.get((not is_visit, key), ())):
            yield events[start:index]
            start = index
            users_by_key.clear()
        for visit_id in visit_ids:
            users_by_key[is_visit, visit_id].add(event.user)
    yield events[start:]
