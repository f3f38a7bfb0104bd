"""Rules for delimited text, whose cells do not record whether a value was a string, a number or null."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain

from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.schema.events import EventValidationError
from trailcast.stream.schema.records import SURROGATE_PATTERN, validate_encoding
from trailcast.stream.schema.values import parse_id

ID_FIELDS = ("id", "user", "poi", "into")

# Most null markers, such as NA, are also plausible ids.
_NULL_ID_MARKERS = frozenset({"\\N", "#N/A"})
_ROUNDED_ID_PATTERN = re.compile(r"-?\d([.,]\d+E|(\.\d+)?e)\+\d\d")
_FLOAT_ID_PATTERN = re.compile(rf"-?\d+\.0|{_ROUNDED_ID_PATTERN.pattern}|\\N|#N/A|", re.ASCII)
_FREE_TEXT_FIELDS = ("name", "opening_hours")


class CellCleaner:
    """Restores the values that the cells of one file were printed from. `read_chunks` rereads the file."""

    def __init__(self, read_chunks: Callable[[], Iterator[RowChunk]]) -> None:
        self._read_chunks = read_chunks
        self._is_float_column = cache(self._scan_for_floats)

    def clean_chunk(self, chunk: RowChunk) -> None:
        """Reject the rows with undecodable bytes or rounded ids, clear null ids, and convert float ids."""
        for field, cells in chunk.columns.items():
            # Searching the concatenated column avoids a call per cell for valid input.
            text = "".join(chain.from_iterable(set(cells)) if field.endswith("categories") else cells)
            if not text.isascii() and SURROGATE_PATTERN.search(text):
                cells = chunk.map_rows(partial(_validate_cell_encoding, field), cells)
            if field in ID_FIELDS and any(marker in text for marker in ("E+", "e+", *_NULL_ID_MARKERS)):
                cells = chunk.map_rows(partial(_parse_id_cell, field), cells)
            if field in ID_FIELDS and ".0" in text and _are_float_ids(cells) and self._is_float_column(field):
                cells = chunk.map_rows(partial(_parse_float_id, field), cells)
            chunk.columns[field] = [cell or None for cell in cells] if field in _FREE_TEXT_FIELDS else cells

    def _scan_for_floats(self, field: str) -> bool:
        """Return whether all ids of `field` in the file are written as floats, such as 7.0."""
        return all(_are_float_ids(chunk.get_column(field)) for chunk in self._read_chunks())


def _are_float_ids(cells: Sequence[str]) -> bool:
    return all(map(_FLOAT_ID_PATTERN.fullmatch, cells))


def _validate_cell_encoding(field: str, cell: str | tuple[str, ...]) -> str | tuple[str, ...]:
    validate_encoding(field, "".join(cell))
    return cell


def _parse_id_cell(field: str, cell: str) -> str:
    if _ROUNDED_ID_PATTERN.fullmatch(cell):
        detail = f"{field} is a number that a spreadsheet or a dataframe has rounded; save the column as text"
        raise EventValidationError("invalid", field, detail)
    return "" if cell in _NULL_ID_MARKERS else cell


def _parse_float_id(field: str, cell: str) -> str:
    return cell and parse_id(float(cell), field)
