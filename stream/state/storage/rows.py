"""The layout of a state row, and the interface of the stores that hold rows."""

from collections.abc import Iterator
from struct import Struct
from typing import Protocol

Row = tuple[bytes, bytes | None]
"""A key and its encoded value. A value of None deletes the key."""

ROW_HEADER = Struct(">qq")
"""The prefix of every value: the offset of the last batch applied to it, and its due time in ms (0: never due)."""
USER_TAG = b"u"
"""The first key byte of users' rows. No other row has a due time."""


class RowStore(Protocol):
    def get(self, key: bytes) -> bytes | None: ...

    def iterate_range(self, start_key: bytes, stop_key: bytes, /) -> Iterator[tuple[bytes, bytes]]:
        """Yield the rows with keys in [`start_key`, `stop_key`), in key order."""

    def get_due_keys(self, stream_time: int, limit: int, /) -> list[bytes]:
        """Return up to `limit` keys of rows whose due time is at or before `stream_time`, in epoch milliseconds."""
