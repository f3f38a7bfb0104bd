"""Writing of events as CSV, TSV, JSON Lines or Parquet."""

import csv
import gzip
import io
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, cast

from trailcast.errors import UsageError
from trailcast.stream.schema.events import Event, build_record, encode_event

COLUMN_NAMES = ("id", "user", "poi", "time", "poi_categories", "app_categories", "lat", "lon")
"""The columns that visits and app events need."""
DELIMITERS_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}  # None selects JSON Lines.


def write_events(path: Path, batches: Iterable[list[Event]], column_names: Sequence[str] = COLUMN_NAMES) -> None:
    """Write events in the format of the suffix of `path`. `-` writes JSON Lines to stdout."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if str(path) == "-":
        _write_text(sys.stdout.buffer, None, batches, column_names)
    elif name.endswith(".parquet"):
        _write_parquet(path, batches, column_names)
    elif suffix not in DELIMITERS_BY_SUFFIX:
        raise UsageError(f"{path}: the suffix must be .csv, .tsv or .jsonl, optionally followed by .gz, or .parquet")
    else:
        with gzip.GzipFile(path, "wb", compresslevel=3, mtime=0) if name.endswith(".gz") else path.open("wb") as file:
            _write_text(cast(IO[bytes], file), DELIMITERS_BY_SUFFIX[suffix], batches, column_names)


def _write_text(
    file: IO[bytes], delimiter: str | None, batches: Iterable[list[Event]], column_names: Sequence[str]
) -> None:
    if delimiter:
        file.write(f"{delimiter.join(column_names)}\n".encode())
    for batch in batches:
        if delimiter:
            text = io.StringIO()
            csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
                _build_row(event, column_names) for event in batch
            )
            file.write(text.getvalue().encode())
        else:
            file.write(b"\n".join([*map(encode_event, batch), b""]))


def _build_row(event: Event, column_names: Sequence[str]) -> list[object]:
    record = build_record(event)
    return ["|".join(value) if type(value := getattr(record, name)) is tuple else value for name in column_names]


def _write_parquet(path: Path, batches: Iterable[list[Event]], column_names: Sequence[str]) -> None:
    import duckdb

    column_types = dict.fromkeys(column_names, "VARCHAR") | {"lat": "DOUBLE", "lon": "DOUBLE"}
    path.touch()
    with tempfile.TemporaryDirectory(prefix="trailcast-") as directory, duckdb.connect() as database:
        write_events(csv_path := Path(directory, "events.csv"), batches, column_names)
        rows = database.read_csv(str(csv_path), header=True, columns=column_types, auto_detect=False)
        rows.write_parquet(str(path.absolute()), use_tmp_file=False)
