"""Merging a user's state from elsewhere, which is another user or another deployment, into a stored user."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from trailcast.stream.schema.event_batches import AliasErasure
from trailcast.stream.schema.events import EventValidationError, Visit
from trailcast.stream.state.pois.contributions import Contribution
from trailcast.stream.state.pois.poi_directory import PoiDirectory
from trailcast.stream.state.users.archive import EMPTY_ARCHIVE
from trailcast.stream.state.users.event_records import ID_KEY_BYTES, get_visit_id_key, hash_event_id, split_records
from trailcast.stream.state.users.history_edits import (
    VisitPredicate,
    apply_erasure_cutoff,
    merge_visits,
    remap_pois,
    remove_visits,
)
from trailcast.stream.state.users.user import NO_TIME, RetractionMark, UserState
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.user_table import hash_user_id
from trailcast.stream.state.users.votes import PoiVote
from trailcast.stream.state.users.windows import OpenDay, Window

MAX_ALIASES = 1000
_MAX_RETRACTION_MARKS = 100
_MAX_RETRACTED_IDS = 8000


def add_retraction_marks(user: UserState, marks: Iterable[RetractionMark]) -> None:
    retained_marks = list(dict.fromkeys((*user.retractions, *marks)))[-_MAX_RETRACTION_MARKS:]
    while sum(len(mark.id_keys) for mark in retained_marks) > _MAX_RETRACTED_IDS * ID_KEY_BYTES:
        del retained_marks[0]
    user.retractions = tuple(retained_marks)


def build_retraction_predicate(marks: Sequence[RetractionMark]) -> VisitPredicate:
    id_keys = {key for mark in marks for key in split_records(mark.id_keys, ID_KEY_BYTES)}
    return lambda visit: (
        hash_event_id(visit.id) in id_keys or any(mark.from_ms <= visit.timestamp_ms < mark.to_ms for mark in marks)
    )


class UserMerger:
    def __init__(self, editor: UserEditor, directory: PoiDirectory) -> None:
        self._editor = editor
        self._directory = directory
        self._has_private_name = lru_cache(maxsize=4096)(editor.private_categories.has_private_name)

    def merge_state(
        self,
        key: bytes,
        user: UserState,
        user_id: str,
        other: UserState,
        retractions: Sequence[RetractionMark],
        is_same_user: bool,
    ) -> Counter[str]:
        """Merge `other`, whose archive is unpacked, into `user`, and return counts with the keys of `ImportReport`.

        The visits of `other` that the erasure of `user` or `retractions` cover are dropped.
        """
        editor, counts = self._editor, Counter[str]()
        other.unpack_archive(EMPTY_ARCHIVE, editor.private_categories)  # Casts its deferred votes.
        self._remap_pois(other)
        counts["erased_visits"] = self._drop_erased_visits(user, other)
        if retractions:
            is_retracted = build_retraction_predicate(retractions)
            counts["retracted_visits"] = remove_visits(other, is_retracted, editor.private_categories)
        with editor.rewrite_user(key, user):
            self._remap_pois(user)
            known_visits = {(details.id, details.timestamp_ms) for details in user.visits.details}
            counts += merge_visits(user, other, is_same_user, editor.private_categories)
            closed_days = self._merge_windows(user, user_id, other.window, known_visits, is_same_user)
        user.stay = user.stay or other.stay
        if user_id and user.has_events:
            user.user_id = user_id
        editor.cursor.open_day_count += len(closed_days)
        editor.emit_trails(user, closed_days)
        aliases = tuple(dict.fromkeys(user.aliases + other.aliases))
        user.aliases = aliases[-MAX_ALIASES:]
        for address in aliases[:-MAX_ALIASES]:
            editor.effects.forward_entry(AliasErasure(address, NO_TIME))
        return counts

    def install_imported_state(self, key: bytes, other: UserState) -> Contribution:
        """Store `other`, whose archive is unpacked, as a new user. This is `merge_state` with an empty user.

        Returns the user's contribution, which the caller must add to the statistics.
        """
        editor = self._editor
        editor.table.states.cache_row(key).value = other
        editor.cursor.open_day_count += len(other.window.days)
        for poi_key, vote in other.votes.items():
            if vote.is_private != self._has_private_name(vote.categories):  # The settings may differ.
                other.votes[poi_key] = msgspec.structs.replace(vote, is_private=not vote.is_private)
        exceeds_limits = editor.needs_archiving(other) or len(other.visits) > editor.max_visits
        if exceeds_limits or self._directory.merged_ids or not other.is_counted:
            other.is_counted = False
            with editor.rewrite_user(key, other):
                self._remap_pois(other)
        other.is_counted, other.expiry_request_time = editor.is_scoring, 0
        if other.has_archive:
            archive = editor.table.get_archive(key, other)
            other = other.copy_with_archive(archive, editor.max_visits, editor.private_categories)
        return Contribution.from_user(other)

    def remap_user(self, user_id: str) -> None:
        """Move the user's visits from merged POIs to their replacements. The user's idle time continues."""
        editor, key = self._editor, hash_user_id(user_id)
        if (row := editor.table.edit_row(key, editor.cursor.offset)) and (user := row.value):
            editor.close_ended_windows(key, user)
            with editor.rewrite_user(key, user):
                has_changed = self._remap_pois(user)
            if has_changed:
                editor.request_prediction(user, *user.get_full_history(editor.table.get_archive(key, user)))

    def _remap_pois(self, user: UserState) -> bool:
        if new_ids := self._directory.find_merged_pois(user.votes):
            remap_pois(user, new_ids, self._editor.private_categories)
        return bool(new_ids)

    def _drop_erased_visits(self, user: UserState, other: UserState) -> int:
        """Remove from `other` what the erasure of `user` covers, and return the number of visits removed."""
        private_categories, votes = self._editor.private_categories, other.votes.copy()
        removed_count = apply_erasure_cutoff(other, user.erasure_cutoff, private_categories)
        if erased_ids := set(map(get_visit_id_key, split_records(user.erased_records))):
            removed_count += remove_visits(
                other, lambda visit: hash_event_id(visit.id) in erased_ids, private_categories
            )
        for poi_key, vote in votes.items():
            if poi_key not in other.votes:
                self._record_erased_visitor(poi_key, vote)
        return removed_count

    def _record_erased_visitor(self, poi_key: int, vote: PoiVote) -> None:
        """Leave what the erasure would have left, so that the POI stays private or its imported metadata is purged."""
        self._editor.contributions.replace_vote(poi_key, None, vote)
        self._editor.contributions.replace_vote(poi_key, vote, None, is_erasure=True)

    def _merge_windows(
        self, user: UserState, user_id: str, other: Window, known_visits: set[tuple[str, int]], is_same_user: bool
    ) -> list[OpenDay]:
        """Add the open visits of `other` that are not in `known_visits`, and return the days that this closes."""
        window, app_gap_ms = user.window, self._editor.app_gap_ms
        if is_same_user:
            window.merge_part_counts(other)
        for app_event in other.app_events:
            if app_event not in window.app_events:
                window.add_app_event(*app_event, app_gap_ms)
        other.replace_visits(
            lambda visit: (
                None if (visit.id, visit.timestamp_ms) in known_visits else msgspec.structs.replace(visit, user=user_id)
            )
        )
        if not window.days:
            window.days = other.days
            return []
        return [closed for day in other.days for visit in day.visits for closed in self._add_visit(window, visit)]

    def _add_visit(self, window: Window, visit: Visit) -> list[OpenDay]:
        app_gap_ms, is_held = self._editor.app_gap_ms, bool(self._editor.cursor.held_at)
        try:
            return window.add_visit(visit, app_gap_ms, is_held)
        except EventValidationError:  # The day is full, so the visit begins its next part.
            return window.close_days(window.days, app_gap_ms) + window.add_visit(visit, app_gap_ms, is_held)
