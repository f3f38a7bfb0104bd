"""The events that a benchmark runs on: a real city from a data directory or, without one, a simulated city."""

import itertools
from pathlib import Path

from trailcast.stream import files
from trailcast.stream.schema.events import Event
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.simulator import City, simulate_events

SIMULATED_CITY = City(users=1000, days=36, places=4000, apps_per_visit=0)


def load_city_events(directory: Path | None, name: str) -> tuple[str, list[Event]]:
    """A label for the city, and its events."""
    if directory is None:
        return "simulated city", list(itertools.chain.from_iterable(simulate_events(SIMULATED_CITY)))
    rows = itertools.chain.from_iterable(files.read_events([directory / f"{name}.csv.gz"], InputSettings()))
    return name, [row for row in rows if not isinstance(row, files.RejectedRow)]
