"""Chunks of input rows, and the record of a rejected row."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import msgspec

from trailcast.stream.schema.events import INPUT_FIELDS, EventRecord, EventValidationError
from trailcast.stream.schema.values import format_scalar


class RejectedRow(msgspec.Struct, array_like=True, tag=-1, frozen=True):
    """An invalid row. For Parquet and JSON arrays, `line` is the one-based record number."""

    file: str
    line: int
    reason: str
    field: str | None
    detail: str

    def __str__(self) -> str:
        return f"{self.file} line {self.line}: {self.detail}"


@dataclass
class RowChunk:
    """Consecutive rows of one file.

    Attributes:
        line_numbers: The line on which each row starts.
        columns: The cells of each field.
        errors: The first error of each invalid row, by row index.
        records: The rows of a format that has no columns.
    """

    line_numbers: Sequence[int]
    columns: dict[str, Sequence[Any]]
    errors: dict[int, EventValidationError] = field(default_factory=dict)
    records: list[EventRecord] | None = None

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def build_records(self) -> Iterable[EventRecord]:
        """Return one record per row."""
        if self.records is not None:
            return self.records
        field_count = max((index + 1 for index, name in enumerate(INPUT_FIELDS) if name in self.columns), default=1)
        columns = (self.columns.get(name) or repeat(None, self.row_count) for name in INPUT_FIELDS[:field_count])
        return map(EventRecord, *columns)

    def convert_to_text(self) -> "RowChunk":
        """Return the rows as the cells of a delimited file."""
        rows = map(msgspec.structs.astuple, self.build_records())
        columns: dict[str, Sequence[Any]] = {
            name: [
                "|".join(map(format_scalar, value)) if type(value) is list else format_scalar(value) for value in values
            ]
            for name, values in zip(INPUT_FIELDS, zip(*rows, strict=True), strict=False)
            if any(value is not None for value in values)
        }
        return RowChunk(self.line_numbers, columns, self.errors)

    def get_column(self, name: str) -> Sequence[Any]:
        """Return the column `name`, or empty cells if it is absent."""
        return self.columns.get(name) or [""] * self.row_count

    def map_rows(self, converter: Callable[..., Any], *columns: Sequence[Any], default: Any = "") -> list[Any]:
        """Apply `converter` to each row of `columns`. A row that fails is added to `errors` and yields `default`."""
        try:
            return list(map(converter, *columns))
        except EventValidationError:
            rows = enumerate(zip(*columns, strict=True))
            return [self._convert_row(row_index, converter, cells, default) for row_index, cells in rows]

    def filter_rows(self, mask: Sequence[object]) -> "RowChunk":
        """Return the rows whose `mask` element is truthy, and all invalid rows, which must still be reported."""
        indices = [index for index, is_selected in enumerate(mask) if is_selected or index in self.errors]
        return RowChunk(
            line_numbers=[self.line_numbers[index] for index in indices],
            columns={name: [cells[index] for index in indices] for name, cells in self.columns.items()},
            errors={new_index: self.errors[index] for new_index, index in enumerate(indices) if index in self.errors},
        )

    def _convert_row(self, row_index: int, converter: Callable[..., Any], cells: tuple[Any, ...], default: Any) -> Any:
        try:
            return converter(*cells)
        except EventValidationError as error:
            self.errors.setdefault(row_index, error)
            return default


ChunkTransform = Callable[[RowChunk], RowChunk]
