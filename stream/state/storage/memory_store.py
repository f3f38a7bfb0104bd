"""The in-memory row store that a replay uses instead of RocksDB."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from trailcast.stream.state.storage.rows import ROW_HEADER, Row


class MemoryStore:
    """A dictionary of rows, with a heap of timers as the index of their due times."""

    def __init__(self) -> None:
        self.rows: dict[bytes, bytes] = {}
        self._timers: list[tuple[int, bytes]] = []
        self._due_times: dict[bytes, int] = {}
        self._sorted_keys: list[bytes] = []

    def get(self, key: bytes) -> bytes | None:
        return self.rows.get(key)

    def iterate_range(self, start_key: bytes, stop_key: bytes) -> Iterator[tuple[bytes, bytes]]:
        keys = self._sorted_keys = self._sorted_keys or sorted(self.rows)
        for index in range(bisect_left(keys, start_key), bisect_left(keys, stop_key)):
            if encoded := self.rows.get(keys[index]):
                yield keys[index], encoded

    def write_rows(self, rows: Iterable[Row]) -> None:
        for key, encoded in rows:
            if encoded is None:
                self.rows.pop(key, None)
            else:
                if self._sorted_keys and key not in self.rows:
                    self._sorted_keys = []
                self.rows[key] = encoded
                self._set_timer(key, ROW_HEADER.unpack_from(encoded)[1])

    def get_due_keys(self, stream_time: int, limit: int) -> list[bytes]:
        """Return up to `limit` keys that are due at `stream_time`, and clear their timers."""
        keys: list[bytes] = []
        while self._timers and self._timers[0][0] <= stream_time and len(keys) < limit:
            due_time, key = heapq.heappop(self._timers)
            if self._due_times.get(key) == due_time:
                del self._due_times[key]
                keys.append(key)
        return keys

    def _set_timer(self, key: bytes, due_time: int) -> None:
        # A timer that fires early is harmless: the sweep rewrites the row, which sets its current due time.
        if due_time and due_time < self._due_times.get(key, due_time + 1):
            self._due_times[key] = due_time
            heapq.heappush(self._timers, (due_time, key))
