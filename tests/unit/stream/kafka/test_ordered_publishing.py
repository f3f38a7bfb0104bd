"""Events are published in separate requests where only their timestamps can give their order."""

from tests.support.partition import NOW_MS, make_visit
from trailcast.stream.kafka.admin.ordered_publishing import split_dependent_events
from trailcast.stream.schema.events import Retraction


def test_retraction_is_separated_from_visits_that_it_covers_under_another_user_id():
    events = [
        make_visit("1", NOW_MS, "old"),
        make_visit("2", NOW_MS, "other"),
        Retraction("old", ids=("1",)),
        make_visit("1", NOW_MS, "new"),
        Retraction("old", from_ms=0, to_ms=NOW_MS),
        make_visit("3", NOW_MS, "old"),
    ]
    assert list(split_dependent_events(events)) == [events[:3], events[3:4], events[4:]]
