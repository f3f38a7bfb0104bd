"""A partition's durable counts of event outcomes and of imported users.

The row is written before the users' rows, so batches that are applied again after a crash are counted exactly once.
"""

import msgspec

from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.storage.rows import ROW_HEADER

TOTALS_KEY = b"t"
UNAPPLIED_OUTCOMES = frozenset(("duplicate", "erased", "skipped", "rejected", "lost"))


class ImportReport(msgspec.Struct, array_like=True):
    """The progress of the latest import.

    The keys of `counts` are `new_users`, `merged_users`, `erased_users`, `added_visits`, `duplicate_visits`,
    `conflicting_visits`, `erased_visits` and `retracted_visits`. A missing key means 0.
    """

    import_id: str = ""
    is_complete: bool = False
    counts: dict[str, int] = {}


class Totals(msgspec.Struct, array_like=True):
    """`outcome_counts` counts each input event once: as `applied`, or under one of `UNAPPLIED_OUTCOMES`."""

    outcome_counts: dict[str, int] = {}
    import_report: ImportReport = msgspec.field(default_factory=ImportReport)


TOTALS_CODEC: VersionedCodec[Totals] = VersionedCodec("a partition totals row", 1, Totals)


def decode_totals(encoded_row: bytes) -> Totals:
    return TOTALS_CODEC.decode(encoded_row, ROW_HEADER.size)
