"""The work that time or another partition makes due: closing days, idle expiry, POI merges and POI purges.

A sweep may run at any time between two batches. It closes days directly, because an event first does the same for its
own user. All other work changes shared statistics, so a sweep only requests it, through the partition's log.
"""

from itertools import chain, islice

from trailcast.learners.catalog.catalog import Catalog
from trailcast.stream.schema.event_batches import PoiPurge, UserExpiry, UserRemap
from trailcast.stream.state.cursor import CURSOR_KEY
from trailcast.stream.state.pois.poi_directory import PoiDirectory
from trailcast.stream.state.pois.poi_statistics import encode_poi_key
from trailcast.stream.state.storage.rows import ROW_HEADER, RowStore
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.visit_log import VisitLog

MAX_SWEEP_USERS = 2000


class Sweeper:
    """Each method returns the number of rows that it examined, at most `MAX_SWEEP_USERS`."""

    def __init__(self, store: RowStore, editor: UserEditor, directory: PoiDirectory) -> None:
        self._store, self._editor, self._directory = store, editor, directory
        self._scanned_merge_offset = -1
        self._next_scan_key = b""
        self._requested_purges: set[int] = set()

    def sweep_due_users(self) -> int:
        editor, cursor = self._editor, self._editor.cursor
        keys = self._store.get_due_keys(cursor.timeout_time, MAX_SWEEP_USERS)
        for key in keys:
            if (row := editor.table.states.edit_row(key[1:], cursor.offset, force=True)) and (user := row.value):
                editor.close_ended_windows(key[1:], user)
                if editor.is_expired(user):
                    user.expiry_request_time = cursor.stream_time
                    editor.effects.append_sweep_entry(UserExpiry(key[1:]))
        return len(keys)

    def scan_merged_pois(self) -> int:
        """Continue the search for the visitors of merged POIs. It starts once the store has the merge's checkpoint."""
        editor, cursor = self._editor, self._editor.cursor
        if cursor.pending_merge_offset < 0:
            return 0
        if not self._next_scan_key:
            cursor_row = self._store.get(CURSOR_KEY)
            if not cursor_row or ROW_HEADER.unpack_from(cursor_row)[0] < cursor.pending_merge_offset:
                return 0
            self._scanned_merge_offset = cursor.pending_merge_offset
        merged_keys, user_count = self._directory.merged_ids.keys(), 0
        for key, user, archive in islice(editor.table.iterate_stored_users(self._next_scan_key), MAX_SWEEP_USERS):
            self._next_scan_key, user_count = key + b"\0", user_count + 1
            unvoted_keys = [] if user.is_counted else VisitLog(archive.history + user.history).get_poi_keys()
            if not merged_keys.isdisjoint(chain(user.votes, archive.list_voted_keys(), unvoted_keys)):
                editor.effects.append_sweep_entry(UserRemap(user.user_id))
        if user_count < MAX_SWEEP_USERS:
            self._next_scan_key = b""
            if cursor.pending_merge_offset == self._scanned_merge_offset:
                cursor.pending_merge_offset = -1
        return max(user_count, 1)

    def request_purges(self, catalog: Catalog) -> int:
        """Request the deletion of this partition's rows of the POIs that have no visitor left in any partition."""
        vacated_pois, statistics = catalog.get_vacated_pois(), self._editor.poi_tables.statistics
        self._requested_purges.intersection_update(vacated_pois)
        purges = (
            PoiPurge(poi_key, poi)
            for poi_key, poi in vacated_pois.items()
            if poi_key not in self._requested_purges
            and (value := statistics.read_value(encode_poi_key(poi_key)))
            and value.is_vacated
        )
        requested = list(islice(purges, MAX_SWEEP_USERS))
        for purge in requested:
            self._requested_purges.add(purge.poi_key)
            self._editor.effects.append_sweep_entry(purge)
        return len(requested)
