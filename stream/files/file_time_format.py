"""Inference of what a single time value leaves open from all the times in a file."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice

from trailcast.errors import TrailcastError
from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.schema.events import EventValidationError
from trailcast.stream.schema.time_formats import TimeFormat, are_serial_dates, extract_numeric_date, infer_date_order
from trailcast.stream.schema.timestamps import get_raw_time
from trailcast.stream.schema.values import format_scalar

_SERIAL_DATE_SAMPLE_ROWS = 1000


class FileTimeFormat(TimeFormat):
    """The time format of one file.

    Args:
        file_name: The file's name in messages.
        read_chunks: Rereads the file, which is needed only for numeric dates and serial dates.
        strptime_format: As in `TimeFormat`.
        default_date_order: The order to use if several match all dates, or "" to raise an error.
    """

    def __init__(
        self,
        file_name: str,
        read_chunks: Callable[[], Iterator[RowChunk]],
        strptime_format: str,
        default_date_order: str,
    ) -> None:
        super().__init__(strptime_format)
        self._file_name = file_name
        self._read_chunks = read_chunks
        self._default_date_order = default_date_order

    def get_date_order(self, date_text: str) -> str:
        return self._date_order or super().get_date_order(date_text)

    def is_serial_date(self, number_text: str) -> bool:
        return self._uses_serial_dates

    @cached_property
    def _uses_serial_dates(self) -> bool:
        return are_serial_dates(text for _, text in islice(self._read_times(), _SERIAL_DATE_SAMPLE_ROWS))

    @cached_property
    def _date_order(self) -> str | None:
        """The order of day, month and year that matches the dates of all rows, or None if no date depends on one."""
        first_line_by_date: dict[str, int] = {}
        for line_number, text in self._read_times():
            if date_text := extract_numeric_date(text):
                first_line_by_date.setdefault(date_text, line_number)
        if not first_line_by_date:
            return None
        try:
            return infer_date_order(list(first_line_by_date), self._default_date_order)
        except EventValidationError as error:
            date_text, line_number = next(iter(first_line_by_date.items()))
            detail = error.detail.replace("the date", f"the date {date_text!r}")
            raise TrailcastError(f"{self._file_name} line {line_number}: {detail}") from None

    def _read_times(self) -> Iterator[tuple[int, str]]:
        for chunk in self._read_chunks():
            for line_number, record in zip(chunk.line_numbers, chunk.build_records(), strict=True):
                yield line_number, format_scalar(get_raw_time(record))
