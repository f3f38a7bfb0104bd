"""Applying `forget`, `retract` and the `merge` of users. Methods that apply an event return its outcome."""

import math

import msgspec

from trailcast.stream.schema.event_batches import AliasErasure, UserAddress, UserTransfer, compute_routing_hash
from trailcast.stream.schema.events import ErasureEvent, EventValidationError, Retraction, UserMerge
from trailcast.stream.state.state_export import encode_user
from trailcast.stream.state.users.event_records import EVENT_RECORD_BYTES, ID_KEY_BYTES, hash_event_id, split_records
from trailcast.stream.state.users.history_edits import remove_event_records, remove_visits
from trailcast.stream.state.users.user import NO_TIME, RetractionMark, UserState
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.user_merging import UserMerger, add_retraction_marks, build_retraction_predicate
from trailcast.stream.state.users.user_table import USER_CODEC, hash_user_id

_MAX_ERASED_RECORD_BYTES = 1000 * EVENT_RECORD_BYTES


class UserCorrectionHandler:
    """Methods for events take the row key and the state that `UserEditor.open_user` returned for the event's user."""

    def __init__(self, editor: UserEditor, merger: UserMerger) -> None:
        self._editor = editor
        self._merger = merger

    def apply_erasure(self, key: bytes, user: UserState, event: ErasureEvent) -> str:
        """Replace the user's row with one that only drops the erased events if they are delivered again."""
        editor, stream_time = self._editor, self._editor.cursor.stream_time
        cutoff_ms = max(stream_time if event.timestamp_ms is None else event.timestamp_ms, user.erasure_cutoff)
        empty_user = editor.clear_user(key, user, event.user, is_erasure=True)
        erased_records = user.erased_records
        if user.newest_timestamp_ms > cutoff_ms:
            erased_records += user.event_records
            if len(user.event_records) > _MAX_ERASED_RECORD_BYTES or user.counted_after_seconds >= 0 or user.stay:
                cutoff_ms = max(cutoff_ms, min(user.newest_timestamp_ms, stream_time))
        empty_user.erasure_cutoff, empty_user.erased_records = cutoff_ms, erased_records[-_MAX_ERASED_RECORD_BYTES:]
        empty_user.window = user.window.build_erased_window(cutoff_ms)
        editor.erase_aliases(user, cutoff_ms)
        editor.effects.corrections.append(msgspec.structs.replace(event, timestamp_ms=cutoff_ms))
        return "forget"

    def build_mark(self, event: Retraction) -> RetractionMark:
        return RetractionMark(
            timestamp_ms=self._editor.cursor.stream_time if event.timestamp_ms is None else event.timestamp_ms,
            id_keys=b"".join(map(hash_event_id, event.ids)),
            from_ms=NO_TIME if event.from_ms is None else event.from_ms,
            to_ms=NO_TIME if event.ids else -NO_TIME if event.to_ms is None else event.to_ms,
            sent_ms=event.sent_ms,
        )

    def apply_retraction(self, key: bytes, user: UserState, event: Retraction, is_delayed: bool) -> str:
        """With `is_delayed`, the visits that were sent after `event` remain."""
        editor, mark = self._editor, self.build_mark(event)
        is_covered = build_retraction_predicate([mark])
        max_sent_ms = event.sent_ms if is_delayed and event.sent_ms else math.inf
        add_retraction_marks(user, [mark])
        with editor.rewrite_user(key, user):
            removed_count = remove_visits(
                user, lambda visit: visit.sent_ms <= max_sent_ms and is_covered(visit), editor.private_categories
            )
            resent_keys = {hash_event_id(visit.id) for visit in user.visits.details if visit.sent_ms > max_sent_ms}
            remove_event_records(user, set(split_records(mark.id_keys, ID_KEY_BYTES)) - resent_keys)
        if removed_count:
            editor.announce_rewrite(key, user)
        editor.effects.corrections.append(event)
        return "retract"

    def apply_merge(self, key: bytes, user: UserState, event: UserMerge) -> str:
        if user.merged_into == event.into or event.user == event.into:
            return "duplicate"
        if user.merged_into:
            raise EventValidationError("conflict", "into", "the user has already been merged into another user")
        self.move_user(key, user, event.into, event.timestamp_ms)
        self._editor.effects.corrections.append(event)
        return "merge"

    def move_user(self, key: bytes, user: UserState, into: str, requested_ms: int | None) -> None:
        """Send the user's state to the user `into`, and leave a row that forwards later events."""
        editor = self._editor
        user.aliases += (UserAddress(key, user.routing_hash),)
        state = encode_user(user, editor.table.get_archive(key, user), editor.poi_tables)
        editor.effects.forward_entry(UserTransfer(into, state, requested_ms, (key,)))
        alias = editor.clear_user(key, user, user.user_id, is_erasure=False)
        alias.merged_into, alias.erasure_cutoff = into, user.erasure_cutoff
        alias.merged_ms, alias.retractions = requested_ms or 0, user.retractions
        alias.erased_records, alias.window = (
            user.erased_records,
            msgspec.structs.replace(user.window, days=[], app_events=[]),
        )

    def apply_transfer(self, transfer: UserTransfer) -> None:
        """Merge a transferred user into the target, following the target's own merge if there was one."""
        editor, key, path = self._editor, hash_user_id(transfer.user), transfer.path
        if not (user := editor.open_user(key)):
            return
        other, requested_ms = USER_CODEC.decode(transfer.state), transfer.requested_ms
        later_marks = [
            mark for mark in user.retractions if requested_ms is not None and mark.timestamp_ms >= requested_ms
        ]
        # Merges may form a cycle. All transfers on it stop at its smallest key, so that they end in one user.
        if user.merged_into and not (key in path and key == min(path[path.index(key) :])):
            remove_visits(other, build_retraction_predicate(later_marks), editor.private_categories)
            requested_ms = requested_ms and max(requested_ms, user.merged_ms)
            state = USER_CODEC.encode(other)
            editor.effects.forward_entry(UserTransfer(user.merged_into, state, requested_ms, (*path, key)))
            return
        user.merged_into = None
        if requested_ms is not None and requested_ms < user.erasure_cutoff:
            editor.erase_aliases(other, user.erasure_cutoff)  # The erasure overtook the transfer.
            other.aliases = ()
        other.aliases = tuple(address for address in other.aliases if address.key != key)
        user.routing_hash = compute_routing_hash(transfer.user)
        counts = self._merger.merge_state(key, user, transfer.user, other, later_marks, is_same_user=False)
        if counts["added_visits"]:
            editor.announce_rewrite(key, user)

    def erase_alias(self, erasure: AliasErasure) -> None:
        row = self._editor.table.edit_row(erasure.address.key, self._editor.cursor.offset)
        if row and (user := row.value) and user.merged_into:
            user.merged_into, user.erasure_cutoff = None, max(user.erasure_cutoff, erasure.cutoff_ms)
            user.merged_ms, user.retractions = 0, ()
            user.window = user.window.build_erased_window(user.erasure_cutoff)
            self._editor.cursor.erased_at = self._editor.cursor.stream_time
