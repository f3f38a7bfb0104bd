"""Validation of file rows as events, with per-file error counts."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from trailcast.errors import TrailcastError
from trailcast.stream.files.chunk import RejectedRow, RowChunk
from trailcast.stream.files.table import InputTable
from trailcast.stream.schema.events import Event, EventRecord, EventValidationError, PoiMetadataEvent, Visit
from trailcast.stream.schema.timestamps import get_raw_time
from trailcast.stream.schema.validation import MAX_FUTURE_MS, reject_future_event, validate_record

MIN_SORT_KEY = -(2**62)
MAX_LOGGED_ROWS_PER_FILE = 5

log = logging.getLogger(__name__)


class RowValidator:
    """Converts rows to events, and assigns each row a sort key in epoch milliseconds."""

    def __init__(self) -> None:
        self.now_ms = round(time.time() * 1000)
        self._file_max_timestamp_ms = MIN_SORT_KEY
        self._previous_files_max_timestamp_ms = MIN_SORT_KEY
        self._error_counts_by_field: Counter[str | None] = Counter()
        self._first_rejected_row_by_field: dict[str | None, RejectedRow] = {}

    def read_chunks(self, tables: Sequence[InputTable]) -> Iterator[tuple[InputTable, RowChunk]]:
        """Yield every chunk of `tables`, for the caller to pass to `validate_chunk`.

        Raises:
            TrailcastError: Over half of a file's rows were invalid, or all files are empty.
        """
        total_row_count = 0
        with tqdm(desc="Reading", unit=" rows", unit_scale=True, delay=2, mininterval=1, leave=False) as progress:
            for table in tables:
                self._start_file()
                row_count = 0
                for chunk in table.read_chunks():
                    row_count += chunk.row_count
                    progress.update(chunk.row_count)
                    yield table, chunk
                self._check_error_rate(table, row_count)
                total_row_count += row_count
        if not total_row_count:
            raise TrailcastError(f"there are no events in {', '.join(table.name for table in tables)}")

    def validate_chunk(self, table: InputTable, chunk: RowChunk) -> Iterator[tuple[int, Event | RejectedRow]]:
        """Yield the sort key and the event or rejection of each row."""
        errors, time_parser, max_timestamp_ms = chunk.errors, table.time_parser, self.now_ms + MAX_FUTURE_MS
        for row_index, record in enumerate(chunk.build_records()):
            try:
                if row_index in errors:
                    raise errors[row_index]
                event = validate_record(record, time_parser)
                # Nearly all rows are past visits, for which this avoids three calls.
                if type(event) is Visit and (event.end_ms or event.timestamp_ms) <= max_timestamp_ms:
                    if (sort_key := event.timestamp_ms) > self._file_max_timestamp_ms:
                        self._file_max_timestamp_ms = sort_key
                else:
                    reject_future_event(event, self.now_ms)
                    sort_key = self._assign_sort_key(event, record, table)
                yield sort_key, event
            except EventValidationError as error:
                rejected_row = RejectedRow(
                    file=table.name,
                    line=chunk.line_numbers[row_index],
                    reason=error.reason,
                    field=error.field,
                    detail=error.detail,
                )
                self._record_rejection(rejected_row)
                yield self._file_max_timestamp_ms, rejected_row

    def record_timestamp(self, timestamp_ms: int) -> None:
        """Record the timestamp of a valid row. Later rows without a timestamp are sorted after it."""
        if timestamp_ms > self._file_max_timestamp_ms:
            self._file_max_timestamp_ms = timestamp_ms

    def _start_file(self) -> None:
        self._previous_files_max_timestamp_ms = max(self._previous_files_max_timestamp_ms, self._file_max_timestamp_ms)
        self._file_max_timestamp_ms = MIN_SORT_KEY
        self._error_counts_by_field.clear()
        self._first_rejected_row_by_field.clear()

    def _assign_sort_key(self, event: Event, record: EventRecord, table: InputTable) -> int:
        if isinstance(event, PoiMetadataEvent):
            timestamp_ms = table.time_parser.parse_optional_time(record, get_raw_time(record), "time")
            return MIN_SORT_KEY if timestamp_ms is None else timestamp_ms
        if event.timestamp_ms is None:
            if self._file_max_timestamp_ms == MIN_SORT_KEY:
                return self._previous_files_max_timestamp_ms
            return self._file_max_timestamp_ms
        self.record_timestamp(event.timestamp_ms)
        return event.timestamp_ms

    def _record_rejection(self, row: RejectedRow) -> None:
        if self._error_counts_by_field.total() < MAX_LOGGED_ROWS_PER_FILE:
            log.warning("%s", row)
        self._error_counts_by_field[row.field] += 1
        self._first_rejected_row_by_field.setdefault(row.field, row)

    def _check_error_rate(self, table: InputTable, row_count: int) -> None:
        error_count = self._error_counts_by_field.total()
        if 2 * error_count > row_count:
            [(field, _)] = self._error_counts_by_field.most_common(1)
            row = self._first_rejected_row_by_field[field]
            hint = ""
            if field and "--" not in row.detail:  # Some details already name a flag.
                hint = f" (pass --columns {field}=NAME to read another column, or {field}= to ignore this one)"
            raise TrailcastError(
                f"{table.name}: {error_count} of {row_count} rows are invalid (maximum 50%), so no events were read. "
                f"Line {row.line}: {row.detail}{hint}"
            )
        if error_count:
            log.warning("%s: %d of %d rows are invalid and were skipped", table.name, error_count, row_count)
        elif not row_count:
            log.warning("%s has no rows", table.name)
