"""`trailcast simulate`: write the events of a simulated city."""

import argparse
import dataclasses
import logging
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path

from tqdm import tqdm

from trailcast.stream.files.writer import COLUMN_NAMES, write_events
from trailcast.stream.schema.events import Event
from trailcast.stream.settings import Settings
from trailcast.stream.simulator import City, simulate_events

SETTINGS_GROUPS = ()
_VALUE_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "users": (int, "number of users"),
    "days": (int, "number of days"),
    "places": (int, "number of public POIs; each user also has a home"),
    "seed": (int, "random seed; equal seeds give equal events"),
    "start": (date.fromisoformat, "first day, as YYYY-MM-DD"),
    "visits_per_day": (float, "approximate mean visits per user per day"),
    "apps_per_visit": (float, "mean number of apps used at a visit"),
    "shift_day": (int, "day, counted from 0, on which a third of the POIs close and habits change"),
    "fix_minutes": (float, "write POI metadata and a GPS fix at this interval, instead of visits"),
}
_BOOLEAN_OPTIONS = {
    "app_events": "write each app after a visit's first as a separate event",
    "app_link": "correlate a visit's apps with the next visit's category",
    "departures": "write a departure event for each visit",
}

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = ".csv, .tsv or .jsonl, optionally with .gz, or .parquet; - prints JSON Lines"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=formats)
    for name, (parse_value, help_text) in _VALUE_OPTIONS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"), type=parse_value, metavar="X", help=f"{help_text} [%(default)s]"
        )
    for name, help_text in _BOOLEAN_OPTIONS.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            action=argparse.BooleanOptionalAction,
            help=f"{help_text} [{'on' if getattr(City, name) else 'off'}]",
        )
    parser.set_defaults(**dataclasses.asdict(City()))


def run(args: argparse.Namespace, settings: Settings) -> None:
    city = City(**{name: getattr(args, name) for name in (*_VALUE_OPTIONS, *_BOOLEAN_OPTIONS)})
    column_names = ("type", *COLUMN_NAMES, "accuracy") if city.departures or city.fix_minutes else COLUMN_NAMES
    write_events(args.out, _simulate_with_progress(city), column_names)


def _simulate_with_progress(city: City) -> Iterator[list[Event]]:
    event_count = 0
    with tqdm(desc="Simulating", unit=" events", unit_scale=True, delay=2, mininterval=1, leave=False) as progress:
        for batch in simulate_events(city):
            event_count += len(batch)
            progress.update(len(batch))
            yield batch
    log.info("Simulated %d events of %d users over %d days", event_count, city.users, city.days)
