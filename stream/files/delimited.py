"""Parsing of CSV and other delimited text, with the line number of each row."""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.files.source import OVERSIZED_LINE, FileSource, LineReader, build_line_limit_error
from trailcast.stream.schema.events import EventValidationError

DELIMITERS = ",;\t|"
MAX_LINES_PER_ROW = 50


class Header(NamedTuple):
    """The layout of a delimited file. `line_count` is the number of lines before the first data row."""

    line_count: int
    delimiter: str
    column_names: Sequence[str]


class _UnterminatedRow(list[str]):
    """The placeholder for a row with an unterminated quote."""


def find_header(lines: Sequence[str], score_names: Callable[[Sequence[str]], int]) -> Header:
    """Select the line and delimiter whose column names maximize `score_names`, which skips titles and comments."""

    def rank_header(header: Header) -> tuple[int, bool, int, int]:
        column_count = len(header.column_names)
        return score_names(header.column_names), column_count > 1, -header.line_count, column_count

    candidates = (
        Header(line_count=line_number, delimiter=delimiter, column_names=_split_line(line, delimiter))
        for line_number, line in enumerate(lines, 1)
        for delimiter in DELIMITERS
    )
    return max(candidates, key=rank_header)


def read_chunks(
    source: FileSource, encoding: str, header: Header, column_indices: Mapping[str, int]
) -> Iterator[RowChunk]:
    """Yield the nonblank rows of `source`, with one column per field in `column_indices`."""
    column_count = len(header.column_names)
    with source.open_lines(encoding) as reader:
        for _ in range(header.line_count):
            reader.read_line()
        while lines := reader.read_block():
            first_line_number = reader.line_count - len(lines) + 1
            line_indices, cells, errors = _parse_lines(lines, reader, header.delimiter, column_count)
            if lines[line_indices[-1]] is OVERSIZED_LINE:
                errors[len(line_indices) - 1] = build_line_limit_error()
            chunk = RowChunk(
                line_numbers=[first_line_number + line_index for line_index in line_indices],
                columns={
                    field: list(map(str.strip, cells[index::column_count])) for field, index in column_indices.items()
                },
                errors=errors,
            )
            if not any(map(all, chunk.columns.values())):  # A column without empty cells rules out blank rows.
                row_starts = range(0, len(cells), column_count)
                chunk = chunk.filter_rows(
                    ["".join(cells[start : start + column_count]).strip() for start in row_starts]
                )
            if chunk.row_count:
                yield chunk


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _parse_lines(
    lines: list[str], line_reader: LineReader, delimiter: str, column_count: int
) -> tuple[Sequence[int], list[str], dict[int, EventValidationError]]:
    """Parse `lines`, which is extended from `line_reader` if its last row is incomplete.

    Returns:
        The index into `lines` at which each row starts, all cells in row-major order, and the errors by row index.
    """
    line_indices: Sequence[int] = range(len(lines))
    text = delimiter.join(lines)
    if '"' not in text and set(map(str.count, lines, repeat(delimiter))) == {column_count - 1}:
        return line_indices, text.split(delimiter), {}  # Twice as fast as the csv module.
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        rows = []
    if len(rows) != len(lines):
        line_indices, rows = _parse_rows_individually(lines, line_reader, delimiter, column_count)
    errors = {
        row_index: error
        for row_index, row in enumerate(rows)
        if len(row) != column_count and (error := _resize_row(row, column_count))
    }
    return line_indices, list(chain.from_iterable(rows)), errors


def _resize_row(row: list[str], column_count: int) -> EventValidationError | None:
    """Pad or truncate `row` to `column_count` cells, and return its error if it is malformed.

    Missing and surplus empty cells are valid, because spreadsheets drop or add them at the end of a row.
    """
    cell_count = len(row)
    surplus_text = "".join(row[column_count:]).strip()
    row[:] = (row + [""] * column_count)[:column_count]
    if isinstance(row, _UnterminatedRow):
        return EventValidationError("malformed", None, "a quote is not closed, or a cell is too long")
    if surplus_text:
        detail = f"the row has {cell_count} cells, expected {column_count}; quote cells that contain the delimiter"
        return EventValidationError("malformed", None, detail)
    return None


def _parse_rows_individually(
    lines: list[str], line_reader: LineReader, delimiter: str, column_count: int
) -> tuple[list[int], list[list[str]]]:
    """Parse rows with multiline cells or unbalanced quotes. An unbalanced quote invalidates only its own row.

    `lines` is extended from `line_reader` as needed. Returns each row's start index in `lines`, and the rows.
    """

    def iterate_lines(start: int) -> Iterator[str]:
        for index in range(start, start + MAX_LINES_PER_ROW):
            if index == len(lines):
                lines.extend(line_reader.read_line())
            yield from lines[index : index + 1]

    line_indices, rows, line_index = [], [], 0
    while line_index < len(lines):
        line_indices.append(line_index)
        reader = csv.reader(iterate_lines(line_index), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            row = next(reader)
            if reader.line_num > 1 and len(row) != column_count:
                raise csv.Error("unbalanced quotes in two rows were parsed as one multiline cell")
            rows.append(row)
            line_index += reader.line_num
        except csv.Error:
            line = lines[line_index]
            rows.append((line.count('"') % 2 == 0 and _split_line(line, delimiter)) or _UnterminatedRow())
            line_index += 1
    return line_indices, rows
