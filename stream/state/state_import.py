"""Importing the users of another deployment, a replay or a backup into a partition."""

from collections.abc import Mapping

from trailcast.stream.schema.event_batches import ImportedRow, ImportedUser, ImportMarker
from trailcast.stream.state.pois.bulk_contributions import add_contributions
from trailcast.stream.state.pois.contributions import Contribution
from trailcast.stream.state.storage.table import CachedTable
from trailcast.stream.state.totals import ImportReport, Totals
from trailcast.stream.state.users.history_edits import apply_erasure_cutoff, remove_visits
from trailcast.stream.state.users.user import NO_TIME, UserState
from trailcast.stream.state.users.user_corrections import UserCorrectionHandler
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.user_merging import UserMerger, add_retraction_marks, build_retraction_predicate
from trailcast.stream.state.users.user_table import USER_CODEC


class StateImporter:
    """The result does not depend on whether a user's live events precede or follow the import."""

    def __init__(self, editor: UserEditor, merger: UserMerger, corrections: UserCorrectionHandler) -> None:
        self._editor = editor
        self._merger = merger
        self._corrections = corrections
        self._pending_contributions: list[Contribution] = []

    def flush_contributions(self) -> None:
        """Add the new users to the statistics. Call it at the end of each batch."""
        if self._pending_contributions:
            add_contributions(self._editor.poi_tables, self._editor.cursor, self._pending_contributions)
            self._pending_contributions = []

    def import_user(self, entry: ImportedUser, totals: Totals) -> None:
        """Merge `entry` into the stored user, and count the result in `totals`."""
        editor, key = self._editor, entry.address.key
        if not (user := editor.open_user(key)):
            return
        other, is_new = USER_CODEC.decode(entry.state), not user.user_id
        is_blank = user == UserState(last_event_time=editor.cursor.stream_time, is_counted=editor.is_scoring)
        # Votes from version 1 must be rebuilt, which the general merge does.
        if entry.user and other.counted_after_seconds < 0 and is_blank:
            other.last_event_time = other.last_event_time if entry.is_restore else user.last_event_time
            _add_counts(totals, {"new_users": 1, "added_visits": len(other.visits)})
            self._pending_contributions.append(self._merger.install_imported_state(key, other))
            if entry.retrain:
                editor.send_history(key, other)
            return
        if not is_blank:
            self.flush_contributions()
        user.routing_hash = user.routing_hash if entry.address.routing_hash is None else entry.address.routing_hash
        live_marks = [mark for mark in user.retractions if mark not in other.retractions]
        is_corrected = self._apply_imported_corrections(key, user, other)
        counts = self._merger.merge_state(key, user, entry.user, other, live_marks, is_same_user=True)
        if is_corrected:
            editor.announce_rewrite(key, user)
        elif entry.retrain:
            editor.send_history(key, user)
        if entry.user:
            counts["erased_users" if not user.user_id else "new_users" if is_new else "merged_users"] += 1
        _add_counts(totals, counts)
        if entry.is_restore and is_new:
            user.last_event_time = other.last_event_time
        into = user.merged_into or other.merged_into
        if into and user.user_id:
            self._corrections.move_user(key, user, into, None)
        else:
            user.merged_into, user.merged_ms = into, user.merged_ms or other.merged_ms

    def mark_import(self, marker: ImportMarker, totals: Totals) -> None:
        if marker.is_complete:
            totals.import_report = ImportReport(marker.import_id, True, totals.import_report.counts)
        else:
            totals.import_report = ImportReport(marker.import_id)

    def import_legacy_row(self, imported: ImportedRow) -> None:
        """Apply an entry that version 1 wrote to the log. Rows arrive sorted by key, and never replace stored ones."""
        editor, tag, key = self._editor, imported.key[:1], imported.key[1:]
        users, poi_tables = editor.table, editor.poi_tables
        tables: tuple[CachedTable, ...] = (
            users.states,
            users.archives,
            poi_tables.statistics,
            poi_tables.metadata,
            poi_tables.legacy_names,
        )
        table = next(table for table in tables if table.tag == tag)
        if table is users.archives and users.states.read_value(key):
            return
        if (row := table.edit_row(key, editor.cursor.offset)) and row.value is None:
            row.value = value = table.decode_row(imported.row)
            if isinstance(value, UserState):
                value.last_event_time = editor.cursor.stream_time
                editor.request_prediction(value, *value.get_full_history(users.get_archive(key, value)))

    def _apply_imported_corrections(self, key: bytes, user: UserState, other: UserState) -> bool:
        """Apply the erasure and the retractions of `other` to `user`, and return whether they removed a visit.

        A retraction does not remove the visits that `other` received again after it.
        """
        editor = self._editor
        marks = [mark for mark in other.retractions if mark not in user.retractions]
        user.erased_records = user.erased_records or other.erased_records
        add_retraction_marks(user, marks)
        if not marks and other.erasure_cutoff == NO_TIME:
            return False
        is_retracted = build_retraction_predicate(marks)
        resent_visits = {(details.id, details.timestamp_ms) for details in other.visits.details}
        with editor.rewrite_user(key, user, is_erasure=other.erasure_cutoff > user.erasure_cutoff):
            removed_count = apply_erasure_cutoff(user, other.erasure_cutoff, editor.private_categories)
            removed_count += remove_visits(
                user,
                lambda visit: is_retracted(visit) and (visit.id, visit.timestamp_ms) not in resent_visits,
                editor.private_categories,
            )
        return removed_count > 0


def _add_counts(totals: Totals, counts: Mapping[str, int]) -> None:
    total_counts = totals.import_report.counts
    for name, count in counts.items():
        if count:
            total_counts[name] = total_counts.get(name, 0) + count
