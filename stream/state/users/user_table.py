"""The two rows of each user, which a checkpoint replaces as one unit.

A crash may end a checkpoint after any row. A new archive is therefore first written inside the user's row, then to its
own row, and then the user's row is written again without it. Every prefix of these three is a consistent state.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from xxhash import xxh3_128_digest

from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.legacy_rows import ArchiveV1, UserStateV1, rewind_archive, upgrade_archive, upgrade_user
from trailcast.stream.state.storage.rows import USER_TAG, Row, RowStore
from trailcast.stream.state.storage.table import CachedRow, CachedTable
from trailcast.stream.state.users.archive import EMPTY_ARCHIVE, Archive
from trailcast.stream.state.users.user import UserState

ARCHIVE_TAG = b"h"
USER_CODEC: VersionedCodec[UserState] = VersionedCodec("a user state row", 2, UserState, (UserStateV1, upgrade_user))
_ARCHIVE_CODEC: VersionedCodec[Archive] = VersionedCodec("a user archive row", 2, Archive, (ArchiveV1, upgrade_archive))


def hash_user_id(user_id: str) -> bytes:
    """Return a user's row key. It is a hash, so that the row left by an erasure does not contain the id."""
    return xxh3_128_digest(user_id.encode())


class UserTable:
    """Users by row key. `get_due_time` returns the stream time at which a sweep must examine a user."""

    def __init__(self, store: RowStore, get_due_time: Callable[[UserState], int] | None = None) -> None:
        self.states = CachedTable(store, USER_TAG, USER_CODEC, get_due_time)
        self.archives = CachedTable(store, ARCHIVE_TAG, _ARCHIVE_CODEC)
        self._combined_rows: dict[bytes, bytes] = {}

    def edit_row(self, key: bytes, batch_offset: int) -> CachedRow[UserState] | None:
        """Return the user's row, marked as changed, or None if it already includes the batch at `batch_offset`."""
        if row := self.states.edit_row(key, batch_offset):
            return row
        if (user := self.states.read_value(key)) and user.pending_archive:
            self.states.edit_row(key, batch_offset, force=True)  # Completes the checkpoint that a crash ended.
        return None

    def get_archive(self, key: bytes, user: UserState, is_cached: bool = True) -> Archive:
        """Return the archive of `user`, whose row key is `key`. It stays in the cache only if `is_cached` is set."""
        if not user.has_archive:
            return EMPTY_ARCHIVE
        if user.pending_archive:
            return user.pending_archive
        archive = (self.archives.cache_row(key).value if is_cached else self.archives.read_value(key)) or EMPTY_ARCHIVE
        return rewind_archive(archive, user.legacy_sizes) if user.legacy_sizes else archive

    def iterate_stored_users(self, start_key: bytes = b"") -> Iterator[tuple[bytes, UserState, Archive]]:
        """Yield the rows of the last checkpoint from `start_key`, in key order, without caching them."""
        for key, user in self.states.iterate_stored_values(start_key):
            yield key, user, self.get_archive(key, user, is_cached=False)

    def delete_user(self, key: bytes, row: CachedRow[UserState]) -> None:
        """Delete `row`, which `edit_row` returned for `key`, and its archive."""
        if row.value and (row.value.has_archive or row.value.pending_archive):
            self._write_archive(key, EMPTY_ARCHIVE, row.batch_offset)
        row.value = None

    def encode_changes(self, max_count: int | None = None) -> None:
        """Encode the rows of the first `max_count` changed users, as `CachedTable.encode_changes` does."""
        for key, row in islice(self.states.changed_rows.items(), max_count):
            if (user := row.value) and user.pending_archive:
                self._combined_rows[USER_TAG + key] = self.states.encode_row(user, row.batch_offset)
                self._write_archive(key, user.pending_archive if user.has_archive else EMPTY_ARCHIVE, row.batch_offset)
                user.pending_archive = None
        self.archives.encode_changes()
        self.states.encode_changes(max_count)

    def take_changes(self) -> list[Row]:
        """Return the changed rows in write order."""
        self.encode_changes()
        combined_rows, self._combined_rows = self._combined_rows, {}
        return [*combined_rows.items(), *self.archives.take_changes(), *self.states.take_changes()]

    def release_excess_rows(self) -> None:
        """See `CachedTable.release_excess_rows`. A new archive stays in the cache until the checkpoint."""
        self.states.release_excess_rows(lambda user: not user.pending_archive)
        self.archives.release_excess_rows()

    def shrink_cache(self, max_bytes: int) -> None:
        self.states.shrink_cache(max_bytes // 2)
        self.archives.shrink_cache(max_bytes // 2)

    def _write_archive(self, key: bytes, archive: Archive, batch_offset: int) -> None:
        if row := self.archives.edit_row(key, batch_offset, force=True):
            row.value = None if archive is EMPTY_ARCHIVE else archive
