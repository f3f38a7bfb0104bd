"""Applying several consecutive visits of a user in one step, while scoring is off.

No visit then affects another user or requests a prediction, so a batch can be applied user by user. In a backlog or a
backfill, that reads and updates each user's state once per run instead of once per visit. The result is that of
`UserEventHandler.apply_visit`, which handles every visit that is not the plain successor of the previous one.
"""

from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import encode_visit
from trailcast.stream.schema.events import EventValidationError, Visit
from trailcast.stream.state.users.event_records import ID_KEY_BYTES, build_visit_record
from trailcast.stream.state.users.user import NO_TIME, LatestVisit, UserState
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.visit_log import UNKNOWN_STAY_END, VisitDetails
from trailcast.stream.state.users.votes import MAX_VOTE_CATEGORIES
from trailcast.stream.state.users.windows import OpenDay


def accepts_runs(user: UserState) -> bool:
    """Return whether no statistics, correction or app event affects how the visits of `user` are applied."""
    is_corrected = user.erasure_cutoff != NO_TIME or user.erased_records or user.retractions
    return not (user.is_counted or is_corrected or user.merged_into or user.aliases or user.window.app_events)


def append_run(editor: UserEditor, key: bytes, user: UserState, visits: list[Visit]) -> int:
    """Apply the first `visits`, and return how many. `user` must satisfy `accepts_runs`.

    It stops when the user's row must be archived, and before a visit that is late, resent, ended or over a limit.
    """
    known_records = bytearray(editor.table.get_archive(key, user).event_records + user.event_records)
    known_size, window, day_count = len(known_records), user.window, len(user.window.days)
    latest_ms = user.latest_visit.timestamp_ms if user.latest_visit else NO_TIME
    app_gap_ms, is_held, all_details = editor.app_gap_ms, editor.cursor.held_at != 0, user.visits.details
    records: list[bytes] = []
    closed_days: list[OpenDay] = []
    for visit in visits[: editor.get_free_event_count(user)]:
        event_record, timestamp_ms, categories = build_visit_record(visit), visit.timestamp_ms, visit.poi_categories
        if (
            timestamp_ms < latest_ms
            or visit.end_ms is not None
            or len(categories) > MAX_VOTE_CATEGORIES
            or known_records.find(event_record[:ID_KEY_BYTES]) >= 0
        ):
            break
        try:
            closed_days += window.add_visit(visit, app_gap_ms, is_held)
        except EventValidationError:
            break
        known_records += event_record
        latest_ms, position = timestamp_ms, None if visit.lat is None or visit.lon is None else (visit.lat, visit.lon)
        records.append(encode_visit(hash_id(visit.poi), timestamp_ms, visit.utc_offset_seconds, visit.app_categories))
        all_details.append(VisitDetails(visit.id, timestamp_ms, categories, position, visit.sent_ms, visit.poi))
        if visit.app_categories:
            editor.add_app_names(user, visit.app_categories)
    if not records:
        return 0
    last = visits[len(records) - 1]
    user.user_id, user.newest_timestamp_ms = last.user, max(user.newest_timestamp_ms, latest_ms)
    user.latest_visit = LatestVisit(
        last.id, last.poi, last.time, latest_ms, last.utc_offset_seconds, last.app_categories
    )
    user.event_records += known_records[known_size:]
    user.visits.history += b"".join(records)
    user.visits.stay_ends += UNKNOWN_STAY_END * len(records)
    editor.cursor.open_day_count += len(window.days) + len(closed_days) - day_count
    editor.emit_trails(user, closed_days)
    if editor.needs_archiving(user):
        editor.archive_user(key, user)
    return len(records)
