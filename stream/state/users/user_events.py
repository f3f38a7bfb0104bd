"""Applying a user's visits, app events, departures and positions. Methods return the event's outcome."""

from bisect import bisect_right
from operator import attrgetter

import msgspec
import numpy as np

from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import decode_visits, encode_visit
from trailcast.stream.schema.events import AppUse, Departure, Position, Visit
from trailcast.stream.state.pois.contributions import Contribution
from trailcast.stream.state.pois.poi_directory import PoiDirectory
from trailcast.stream.state.users.archive import Archive
from trailcast.stream.state.users.event_records import build_app_record, build_visit_record, is_duplicate_event
from trailcast.stream.state.users.history_edits import redate_future_visits
from trailcast.stream.state.users.user import NO_TIME, LatestVisit, UserState
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.visit_log import (
    UNKNOWN_STAY_END,
    VISIT_BYTES,
    VISIT_HEAD,
    VisitDetails,
    encode_stay_end,
    merge_histories,
)
from trailcast.stream.state.users.votes import MAX_VOTE_CATEGORIES, PoiVote, add_names, extend_vote, limit_categories
from trailcast.stream.state.users.windows import is_during_visit, merge_categories
from trailcast.stream.stays import StayState, detect_stays

MAX_CLOCK_SKEW_MS = 600_000
"""An event that is dated more than this after its arrival is dated in the future."""
_MAX_UTC_OFFSET_MS = 14 * 3_600_000
_get_timestamp_ms = attrgetter("timestamp_ms")


class UserEventHandler:
    """Methods take the row key and the state that `UserEditor.open_user` returned for the event's user."""

    def __init__(self, editor: UserEditor, directory: PoiDirectory) -> None:
        self._editor = editor
        self._directory = directory

    def apply_visit(self, key: bytes, user: UserState, visit: Visit) -> str:
        """Apply a visit, unless it is erased or a duplicate.

        Nearly all events take this path, so it tests for each rare case before it calls the method for that case.
        """
        editor, event_record, timestamp_ms = self._editor, build_visit_record(visit), visit.timestamp_ms
        if (user.erasure_cutoff != NO_TIME or user.erased_records) and self._is_erased(user, visit, event_record):
            return "erased"
        archive = user.pending_archive or editor.table.get_archive(key, user)
        if is_duplicate_event(event_record, user.event_records, archive.event_records):
            return self._apply_resent_visit(key, user, visit)
        user.user_id = visit.user
        if self._directory.merged_ids:
            visit = msgspec.structs.replace(visit, poi=self._directory.resolve_poi(visit.poi))

        # 1. The open day. This step may reject the visit, so it comes first.
        cursor, window = editor.cursor, user.window
        day_count = len(window.days)
        if closed_days := window.add_visit(visit, editor.app_gap_ms, cursor.held_at != 0):
            editor.emit_trails(user, closed_days)
            day_count -= len(closed_days)
        cursor.open_day_count += len(window.days) - day_count
        is_late = user.latest_visit is not None and timestamp_ms < user.latest_visit.timestamp_ms
        if is_late:
            is_late = self._check_late_visit(key, user, timestamp_ms)
            archive = editor.table.get_archive(key, user)

        # 2. The vote for the POI, which is deferred while no statistics depend on it.
        poi_key, categories = hash_id(visit.poi), visit.poi_categories
        position = None if visit.lat is None or visit.lon is None else (visit.lat, visit.lon)
        if len(categories) > MAX_VOTE_CATEGORIES:
            categories = limit_categories(categories, editor.private_categories)
        if user.is_counted:
            details = VisitDetails(visit.id, timestamp_ms, categories, position, visit.sent_ms)
            vote = user.votes.get(poi_key) or archive.find_vote(poi_key)
            if not (vote and vote.poi and vote.categories == categories and (vote.position or not position)):
                self._extend_vote(user, poi_key, visit.poi, vote, details)
        else:
            details = VisitDetails(visit.id, timestamp_ms, categories, position, visit.sent_ms, visit.poi)

        # 3. The history, the POI statistics and the prediction.
        stay_end = UNKNOWN_STAY_END
        if visit.end_ms is not None:
            stay_end, user.has_departures = encode_stay_end(visit.end_ms), True
        if is_late:
            self._insert_late_visit(user, archive, poi_key, visit, stay_end, details)
        else:
            apps, utc_offset_seconds, visits = visit.app_categories, visit.utc_offset_seconds, user.visits
            if window.app_events and (names := window.find_app_categories(visit, editor.app_gap_ms)):
                apps = merge_categories(apps, names)
            user.latest_visit = LatestVisit(
                visit.id, visit.poi, visit.time, timestamp_ms, utc_offset_seconds, apps, visit.end_ms
            )
            visits.history += encode_visit(poi_key, timestamp_ms, utc_offset_seconds, apps)
            visits.stay_ends += stay_end
            visits.details.append(details)
            if user.is_counted:
                history, stay_ends = merge_histories(
                    archive.history, archive.stay_ends, visits.history, visits.stay_ends
                )
                editor.contributions.add_latest_visit(history, user.counted_after_seconds, vote is None)
                editor.request_prediction(user, history, stay_ends, history[-2 * VISIT_BYTES : -VISIT_BYTES], visit)
        self._record_event(key, user, visit, event_record)
        return "visit"

    def apply_app_event(self, key: bytes, user: UserState, event: AppUse) -> str:
        """Add an app event to the window, and request a prediction if the latest visit gained a category."""
        editor, event_record = self._editor, build_app_record(event)
        if self._is_erased(user, event, event_record):
            return "erased"
        archive = editor.table.get_archive(key, user)
        if is_duplicate_event(event_record, user.event_records, archive.event_records):
            return "duplicate"
        user.user_id, latest = event.user, user.latest_visit
        user.window.add_app_event(event.timestamp_ms, event.app_categories, editor.app_gap_ms)
        if latest and is_during_visit(event.timestamp_ms, latest.timestamp_ms, latest.end_ms, editor.app_gap_ms):
            self._extend_latest_visit(user, archive, latest, event.app_categories)
        self._record_event(key, user, event, event_record)
        return "app"

    def apply_departure(self, key: bytes, user: UserState, departure: Departure) -> str:
        """End the visit that `departure` names, or else the latest visit that began before it."""
        editor, latest = self._editor, user.latest_visit
        if departure.timestamp_ms <= user.erasure_cutoff:
            return "erased"
        if not latest:
            return "skipped"
        if departure.visit_id not in (None, latest.id) or departure.timestamp_ms < latest.timestamp_ms:
            with editor.rewrite_user(key, user):
                return user.end_visit(departure)
        if (outcome := user.end_visit(departure)) == "departure":
            editor.request_prediction(user, *user.get_full_history(editor.table.get_archive(key, user)))
        return outcome

    def apply_position(self, key: bytes, user: UserState, position: Position) -> str:
        """Add a fix to the stay detector, and apply the visits and departures that it establishes."""
        editor = self._editor
        if position.timestamp_ms <= user.erasure_cutoff:
            return "erased"
        user.user_id, user.stay = position.user, user.stay or StayState()
        user.newest_timestamp_ms = max(user.newest_timestamp_ms, position.timestamp_ms)
        for event in detect_stays(user.stay, position, self._directory.get_poi_index()):
            if isinstance(event, Departure):
                self.apply_departure(key, user, event)
            elif self.apply_visit(key, user, event) == "visit":
                editor.effects.event_counts["stay"] += 1
        return "position"

    def _is_erased(self, user: UserState, event: Visit | AppUse, record: bytes) -> bool:
        timestamp_ms = event.timestamp_ms
        if event.has_assumed_zone and timestamp_ms > self._editor.cursor.stream_time + MAX_CLOCK_SKEW_MS:
            timestamp_ms -= _MAX_UTC_OFFSET_MS  # A local time east of UTC was read as UTC.
        return timestamp_ms <= user.erasure_cutoff or user.erased_records.find(record) >= 0

    def _record_event(self, key: bytes, user: UserState, event: Visit | AppUse, event_record: bytes) -> None:
        if event.app_categories:
            self._editor.add_app_names(user, event.app_categories)
        user.event_records += event_record
        if event.timestamp_ms > user.newest_timestamp_ms:
            user.newest_timestamp_ms = event.timestamp_ms
        if self._editor.needs_archiving(user):
            self._editor.archive_user(key, user)

    def _apply_resent_visit(self, key: bytes, user: UserState, visit: Visit) -> str:
        """Apply the end of a visit that is already stored."""
        if visit.end_ms is None:
            return "duplicate"
        outcome = self.apply_departure(key, user, Departure(visit.user, visit.end_ms, visit.id))
        return outcome if outcome == "departure" else "duplicate"

    def _check_late_visit(self, key: bytes, user: UserState, timestamp_ms: int) -> bool:
        """Return whether a visit at `timestamp_ms` precedes the latest, once visits in the future have been redated."""
        future_ms = self._editor.cursor.stream_time + MAX_CLOCK_SKEW_MS
        if user.latest_visit and user.latest_visit.timestamp_ms > future_ms >= timestamp_ms:
            with self._editor.rewrite_user(key, user):
                redate_future_visits(user, future_ms, timestamp_ms)
        return user.latest_visit is not None and timestamp_ms < user.latest_visit.timestamp_ms

    def _insert_late_visit(
        self, user: UserState, archive: Archive, poi_key: int, visit: Visit, stay_end: bytes, details: VisitDetails
    ) -> None:
        previous_history, _ = user.get_full_history(archive)
        record = encode_visit(poi_key, visit.timestamp_ms, visit.utc_offset_seconds, visit.app_categories)
        index = bisect_right(user.visits.details, visit.timestamp_ms, key=_get_timestamp_ms)
        user.visits.insert_visit(min(index, len(user.visits) - 1), record, stay_end, details)
        history, stay_ends = user.get_full_history(archive)
        if user.is_counted:
            self._count_late_visit(user, previous_history, history, poi_key)
        self._editor.effects.event_counts["late"] += 1
        self._editor.request_prediction(user, history, stay_ends, b"", visit)

    def _extend_vote(
        self, user: UserState, poi_key: int, poi: str, old_vote: PoiVote | None, details: VisitDetails
    ) -> None:
        """Extend the user's vote with what a visit says of its POI."""
        editor = self._editor
        vote = extend_vote(old_vote, poi, details.poi_categories, details.position, editor.private_categories)
        if vote is not old_vote:
            user.votes[poi_key], old_names = vote, user.poi_category_names
            user.poi_category_names = add_names(old_names, vote.categories)
            if user.poi_category_names is not old_names:
                editor.contributions.replace_names(old_names, user.poi_category_names, is_app=False)
            editor.contributions.replace_vote(poi_key, old_vote, vote)

    def _count_late_visit(self, user: UserState, previous_history: bytes, history: bytes, poi_key: int) -> None:
        """Update the statistics of the late visit's POI, and of the POI before it, whose successor has changed."""
        previous_keys = decode_visits(previous_history)["poi"]
        is_shifted = np.append(previous_keys != decode_visits(history)["poi"][:-1], True)
        poi_keys = dict.fromkeys((poi_key, int(previous_keys[max(int(is_shifted.argmax()) - 1, 0)])))
        before, after = (Contribution(records, user.counted_after_seconds) for records in (previous_history, history))
        self._editor.contributions.replace_visits(before, after, poi_keys)

    def _extend_latest_visit(
        self, user: UserState, archive: Archive, latest: LatestVisit, app_categories: tuple[str, ...]
    ) -> None:
        if (categories := merge_categories(latest.app_categories, app_categories)) == latest.app_categories:
            return
        user.latest_visit = msgspec.structs.replace(latest, app_categories=categories)
        poi_key, _, _ = VISIT_HEAD.unpack_from(user.history, -VISIT_BYTES)
        record = encode_visit(poi_key, latest.timestamp_ms, latest.utc_offset_seconds, categories)
        user.visits.history = user.history[:-VISIT_BYTES] + record
        self._editor.request_prediction(user, *user.get_full_history(archive))
