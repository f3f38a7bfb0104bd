"""A RocksDB store that holds one partition while a command processes it, so that memory use stays bounded."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from trailcast.stream.state.storage.rocksdb_store import RocksDbStore, open_database
from trailcast.stream.state.storage.rows import Row

AnyRow = TypeVar("AnyRow", bound=tuple[Any, ...])
_POSITION_KEY = b"\xfdposition"
_BYTES_PER_CHUNK = 2**22
_ROW_OVERHEAD_BYTES = 200


@contextmanager
def open_temporary_store(parent_directory: Path | None = None) -> Iterator[RocksDbStore]:
    """Yield an empty store in `parent_directory` (default: `TMPDIR`), and delete it afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="trailcast-", dir=parent_directory) as directory,
        closing(open_database(Path(directory))) as database,
    ):
        yield RocksDbStore(database, _POSITION_KEY, changelog_topic_id="")


def load_rows(store: RocksDbStore, rows: Iterable[Row]) -> None:
    for chunk in split_rows(rows):
        store.write_rows(chunk, store.position)


def split_rows(rows: Iterable[AnyRow]) -> Iterator[list[AnyRow]]:
    """Group `rows`, which begin with a key and a value, into lists that take about 4 MiB of memory."""
    chunk: list[AnyRow] = []
    size_bytes = 0
    for row in rows:
        chunk.append(row)
        size_bytes += len(row[1] or b"") + _ROW_OVERHEAD_BYTES
        if size_bytes > _BYTES_PER_CHUNK:
            yield chunk
            chunk, size_bytes = [], 0
    if chunk:
        yield chunk
