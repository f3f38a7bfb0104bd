"""The POI ids of the catalog's rows, in one buffer. A list of strings would take about 60 more bytes for each."""

from array import array
from functools import lru_cache

_LENGTH_BIT_COUNT = 20
_LENGTH_MASK = 2**_LENGTH_BIT_COUNT - 1
_CACHED_ID_COUNT = 16_384


class IdColumn:
    """`get_id` returns the id of a row, or "" for a free row.

    >>> ids = IdColumn()
    >>> ids.extend_rows(3)
    >>> ids.set_id(1, "café".encode())
    >>> len(ids), ids.get_id(0), ids.get_id(1)
    (3, '', 'café')
    """

    def __init__(self) -> None:
        self._text = bytearray()
        self._spans = array("q")  # The start in `_text`, shifted left by `_LENGTH_BIT_COUNT`, plus the length.
        self._unused_byte_count = 0
        self.get_id = lru_cache(_CACHED_ID_COUNT)(self._decode_id)

    def __len__(self) -> int:
        return len(self._spans)

    def extend_rows(self, row_count: int) -> None:
        """Append free rows until there are `row_count`."""
        self._spans.frombytes(bytes(self._spans.itemsize * max(row_count - len(self), 0)))

    def set_id(self, row: int, encoded_id: bytes | memoryview) -> None:
        """Replace the id of `row` with the UTF-8 `encoded_id`."""
        self._unused_byte_count += self._spans[row] & _LENGTH_MASK
        self._append_id(row, encoded_id)
        self.get_id.cache_clear()
        if self._unused_byte_count > len(self) + len(self._text) // 2:
            self._compact_text()

    def _append_id(self, row: int, encoded_id: bytes | bytearray | memoryview) -> None:
        self._spans[row] = len(self._text) << _LENGTH_BIT_COUNT | len(encoded_id)
        self._text += encoded_id

    def _get_slice(self, row: int) -> slice:
        start = (span := self._spans[row]) >> _LENGTH_BIT_COUNT
        return slice(start, start + (span & _LENGTH_MASK))

    def _decode_id(self, row: int) -> str:
        return self._text[self._get_slice(row)].decode()

    def _compact_text(self) -> None:
        text, self._text, self._unused_byte_count = self._text, bytearray(), 0
        for row in range(len(self)):
            self._append_id(row, text[self._get_slice(row)])
