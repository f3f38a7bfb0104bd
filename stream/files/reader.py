"""Reading of event files in time order, by external sort."""

import heapq
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import IO

import msgspec

from trailcast.errors import TrailcastError
from trailcast.stream.files.app_datasets import collapse_repeated_visits
from trailcast.stream.files.chunk import RejectedRow
from trailcast.stream.files.table import InputTable, open_tables
from trailcast.stream.files.validation import RowValidator
from trailcast.stream.schema.events import Event
from trailcast.stream.settings.input import InputSettings

MAX_BATCH_ROWS = 5000

# A run is sorted in memory. A chunk of text has a bounded size, so the chunk count limits runs of long rows.
MAX_RUN_ROWS, MAX_RUN_CHUNKS = 200_000, 300
_BLOCK_ROWS = 200

_KeyedRow = tuple[int, Event | RejectedRow]
_decode_block = msgspec.msgpack.Decoder(list[_KeyedRow]).decode
_get_sort_key, _get_row = itemgetter(0), itemgetter(1)


def read_events(paths: Sequence[str | Path], settings: InputSettings) -> Iterator[list[Event | RejectedRow]]:
    """Yield the rows of all `paths` in batches, merged in time order, using bounded memory.

    Every row is validated before the first batch is yielded. Rows with equal timestamps keep their file and row
    order. POI metadata without a timestamp is sorted first, and a correction without one after the preceding rows.
    """
    with open_tables(paths, settings) as tables:
        yield from read_table_events(tables)


def read_table_events(tables: Sequence[InputTable]) -> Iterator[list[Event | RejectedRow]]:
    """Return the batches of `read_events` for already opened `tables`."""
    batches = _sort_rows(tables)
    if any(table.preset.collapses_repeated_visits for table in tables):
        return collapse_repeated_visits(batches)
    return batches


def _sort_rows(tables: Sequence[InputTable]) -> Iterator[list[Event | RejectedRow]]:
    validator = RowValidator()
    runs: list[Iterator[_KeyedRow]] = []
    rows: list[_KeyedRow] = []
    # The file has no name, so a crash leaves no visits on disk.
    with tempfile.TemporaryFile() as spill_file:
        for chunk_count, (table, chunk) in enumerate(validator.read_chunks(tables), 1):
            rows += validator.validate_chunk(table, chunk)
            if len(rows) >= MAX_RUN_ROWS or chunk_count % MAX_RUN_CHUNKS == 0:
                rows.sort(key=_get_sort_key)
                runs.append(_read_run(spill_file, *_write_run(spill_file, rows)))
                rows = []
        rows.sort(key=_get_sort_key)
        sorted_rows = map(_get_row, heapq.merge(*runs, rows, key=_get_sort_key))
        while batch := list(islice(sorted_rows, MAX_BATCH_ROWS)):
            yield batch


def _write_run(file: IO[bytes], rows: list[_KeyedRow]) -> tuple[int, list[int]]:
    """Append `rows` to `file` in blocks, and return the first block's offset and each block's size."""
    offset, block_starts = file.tell(), range(0, len(rows), _BLOCK_ROWS)
    try:
        block_sizes = [file.write(msgspec.msgpack.encode(rows[start : start + _BLOCK_ROWS])) for start in block_starts]
        file.flush()
    except OSError as error:
        message = f"sorting the events failed: {error}; set TMPDIR to a directory with enough free space"
        raise TrailcastError(message) from None
    return offset, block_sizes


def _read_run(file: IO[bytes], offset: int, block_sizes: list[int]) -> Iterator[_KeyedRow]:
    for size in block_sizes:
        file.seek(offset)
        yield from _decode_block(file.read(size))
        offset += size
