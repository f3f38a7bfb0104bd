"""`trailcast publish`: publish events from files to the service's input topic."""

import argparse
import asyncio
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trailcast.ops.commands.deployment import prepare_deployment
from trailcast.stream import files
from trailcast.stream.kafka.admin import acls
from trailcast.stream.kafka.admin.ordered_publishing import publish_in_order
from trailcast.stream.kafka.client.publisher import Publisher
from trailcast.stream.schema.events import Event
from trailcast.stream.settings import Settings

SETTINGS_GROUPS = ("inputs", "kafka")
BACKFILL_EVENT_COUNT = 10_000
_Batch = Sequence[Event | files.RejectedRow]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="files of events; - is standard input")
    parser.add_argument(
        "--backfill",
        action=argparse.BooleanOptionalAction,
        help=f"let live events overtake these (default: if the files hold over {BACKFILL_EVENT_COUNT:,} events)",
    )


def run(args: argparse.Namespace, settings: Settings) -> None:
    batches: Iterator[_Batch] = iter(files.read_events(args.files, settings.inputs))
    backfill = args.backfill
    if backfill is None and Path("-") not in args.files:  # Reading ahead would delay a stream.
        backfill, batches = _detect_backfill(batches)
    names = settings.kafka.topic_names
    topic = names.backfill if backfill else names.events
    with (
        prepare_deployment(settings, topic, creates_all_topics=False),
        acls.checked_access(settings.kafka, acls.Acl("topic", topic, ("Write",))),
    ):
        published_count, skipped_count = asyncio.run(_publish_batches(batches, settings, bool(backfill)))
    print(
        f"published {published_count:,} events" + (f"; skipped {skipped_count:,} invalid rows" if skipped_count else "")
    )


def _detect_backfill(batches: Iterator[_Batch]) -> tuple[bool, Iterator[_Batch]]:
    """Return whether there are over `BACKFILL_EVENT_COUNT` rows, and an iterator over all of `batches`."""
    first_batches, row_count = [], 0
    while row_count <= BACKFILL_EVENT_COUNT and (batch := next(batches, None)) is not None:
        first_batches.append(batch)
        row_count += len(batch)
    return row_count > BACKFILL_EVENT_COUNT, itertools.chain(first_batches, batches)


async def _publish_batches(batches: Iterable[_Batch], settings: Settings, backfill: bool) -> tuple[int, int]:
    """Return the number of published events and the number of invalid rows skipped."""
    published_count = row_count = 0
    async with Publisher(settings, backfill) as publisher:
        for batch in batches:
            events = [event for event in batch if not isinstance(event, files.RejectedRow)]
            await publish_in_order(publisher, events)
            published_count, row_count = published_count + len(events), row_count + len(batch)
    return published_count, row_count - published_count
