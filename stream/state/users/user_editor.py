"""The steps that all changes of a user share: timeouts, rewriting the history, erasure, and the resulting outputs."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.schema.event_batches import AliasErasure
from trailcast.stream.schema.events import DAY_MS, Departure, Visit
from trailcast.stream.schema.training_records import Erasure
from trailcast.stream.settings import Settings
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.effect_buffer import EffectBuffer
from trailcast.stream.state.effects import PredictionRequest
from trailcast.stream.state.pois.contributions import Contribution, ContributionWriter
from trailcast.stream.state.pois.poi_statistics import PoiTables
from trailcast.stream.state.storage.rows import RowStore
from trailcast.stream.state.users.archiving import extend_archive
from trailcast.stream.state.users.event_records import EVENT_RECORD_BYTES
from trailcast.stream.state.users.history_edits import trim_history
from trailcast.stream.state.users.trails import build_history_trails, build_trail, build_training_trail
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.user_table import UserTable
from trailcast.stream.state.users.visit_log import STAY_END, VISIT_BYTES
from trailcast.stream.state.users.votes import add_names
from trailcast.stream.state.users.windows import OpenDay
from trailcast.stream.stays.detector import MAX_FIX_GAP_MS, close_stays

ARCHIVE_EVENT_COUNT = 32
"""A user's events and visits move to the archive when the user's own row holds this many."""
_EXPIRY_RETRY_MS = 600_000


class UserEditor:
    """Owns a partition's users, and keeps the statistics in `poi_tables` consistent with them.

    Methods take a user's row key and state. All changes belong to the batch at `cursor`.
    """

    def __init__(
        self, store: RowStore, settings: Settings, cursor: Cursor, effects: EffectBuffer, expires_users: bool
    ) -> None:
        windows = settings.windows
        self.cursor, self.effects = cursor, effects
        self.private_categories = PrivateCategories(settings.privacy.private_categories)
        self.table = UserTable(store, self._compute_due_time)
        self.poi_tables = PoiTables(store, self.private_categories)
        self.contributions = ContributionWriter(self.poi_tables, cursor, self.private_categories)
        self.is_scoring = settings.recommendations.score
        self.app_gap_ms = round(windows.app_gap * 1000)
        self.max_visits = windows.history
        self._max_event_count = windows.duplicate_horizon
        self._grace_ms = round(windows.grace * 1000)
        self._idle_timeout_ms = round(windows.idle_days * DAY_MS) if expires_users else None
        self.min_timeout_ms = min(self._grace_ms, MAX_FIX_GAP_MS, round(windows.idle_days * DAY_MS))

    def open_user(self, key: bytes) -> UserState | None:
        """Return a user's state for editing, after its timeouts, or None if it already includes the current batch."""
        if not (row := self.table.edit_row(key, self.cursor.offset)):
            return None
        user = row.value = row.value or UserState(last_event_time=self.cursor.stream_time, is_counted=self.is_scoring)
        if self.cursor.stream_time >= user.last_event_time + self.min_timeout_ms:
            if self.is_expired(user):
                user = row.value = self._expire_user(key, user)
            else:
                self.close_ended_windows(key, user)
        user.last_event_time = self.cursor.stream_time
        if self.is_scoring and not user.is_counted:
            with self.rewrite_user(key, user):
                user.is_counted = True
        return user

    @contextmanager
    def rewrite_user(self, key: bytes, user: UserState, is_erasure: bool = False) -> Iterator[None]:
        """Unpack the archive for arbitrary changes. Afterwards, enforce the limits and update the statistics."""
        user.unpack_archive(self.table.get_archive(key, user), self.private_categories)
        before, open_day_count = Contribution.from_user(user), len(user.window.days)
        yield
        self.cursor.open_day_count += len(user.window.days) - open_day_count
        is_large = self.needs_archiving(user)
        trim_history(user, self.max_visits, self._max_event_count)
        self.contributions.replace_contribution(before, Contribution.from_user(user), is_erasure)
        if is_large:
            user.build_archive()

    def needs_archiving(self, user: UserState) -> bool:
        is_full = len(user.event_records) >= ARCHIVE_EVENT_COUNT * EVENT_RECORD_BYTES
        return is_full or len(user.visits.details) > ARCHIVE_EVENT_COUNT

    def get_free_event_count(self, user: UserState) -> int:
        """Return the number of further visits after which `needs_archiving` holds."""
        stored_count = max(len(user.event_records) // EVENT_RECORD_BYTES, len(user.visits.details) - 1)
        return max(ARCHIVE_EVENT_COUNT - stored_count, 1)

    def add_app_names(self, user: UserState, names: tuple[str, ...]) -> None:
        old_names = user.app_category_names
        user.app_category_names = add_names(old_names, names)
        if user.is_counted and user.app_category_names is not old_names:
            self.contributions.replace_names(old_names, user.app_category_names, is_app=True)

    def archive_user(self, key: bytes, user: UserState) -> None:
        """Move the user's recent events and visits to the archive, and subtract the visits that this evicts."""
        archive = self.table.get_archive(key, user)
        if not (new_archive := extend_archive(archive, user, self.max_visits, self._max_event_count)):
            with self.rewrite_user(key, user):
                return
        if user.is_counted:
            history = archive.history + user.history
            evicted_count = len(history) // VISIT_BYTES - self.max_visits
            self.contributions.remove_first_visits(history, evicted_count, user.counted_after_seconds)
        user.set_archive(new_archive)

    def clear_user(self, key: bytes, user: UserState, user_id: str, is_erasure: bool) -> UserState:
        """Withdraw all data of the user `user_id`, and return the empty state that replaces `user`."""
        user.unpack_archive(self.table.get_archive(key, user), self.private_categories)
        self.cursor.open_day_count -= len(user.window.days)
        self.contributions.replace_contribution(Contribution.from_user(user), Contribution(), is_erasure)
        if is_erasure and user.counted_after_seconds >= 0:
            self._erase_legacy_names(user)
        if user_id:
            self.announce_erasure(user_id)
        empty_user = self.table.states.cache_row(key).value = user.create_empty_state()
        return empty_user

    def announce_erasure(self, user_id: str) -> None:
        """Delete the user's recommendation and the learners' records."""
        self.effects.erased_users.append(user_id)
        self._discard_outputs(user_id)

    def erase_aliases(self, user: UserState, cutoff_ms: int) -> None:
        """Remove the id of `user` from the rows of the users that were merged into it."""
        for address in user.aliases:
            self.effects.forward_entry(AliasErasure(address, cutoff_ms))

    def announce_rewrite(self, key: bytes, user: UserState) -> None:
        """Replace the learners' records and the recommendation of a user whose history was corrected."""
        if not user.latest_visit:
            if user.user_id:
                self.announce_erasure(user.user_id)
            user.user_id = user.user_id if user.has_events else ""
            return
        self._discard_outputs(user.user_id)
        self.send_history(key, user)
        self.request_prediction(user, *user.get_full_history(self.table.get_archive(key, user)))

    def send_history(self, key: bytes, user: UserState) -> None:
        """Send the stored visits to the learners, except those of open days, which follow when the days close."""
        if self.is_scoring:
            unpacked_user = msgspec.structs.replace(user)
            unpacked_user.unpack_archive(self.table.get_archive(key, user), self.private_categories)
            self.effects.training_records += build_history_trails(unpacked_user)

    def request_prediction(
        self,
        user: UserState,
        history: bytes,
        stay_ends: bytes,
        previous_history: bytes = b"",
        visit: Visit | None = None,
    ) -> None:
        if self.is_scoring and user.latest_visit:
            if len(history) > (max_bytes := self.max_visits * VISIT_BYTES):
                history, stay_ends = history[-max_bytes:], stay_ends[-self.max_visits * STAY_END.size :]
            latest, names = user.latest_visit, user.poi_category_names
            request = PredictionRequest(user.user_id, latest, history, previous_history, visit, stay_ends, names)
            self.effects.requests.append(request)

    def emit_trails(self, user: UserState, closed_days: list[OpenDay]) -> None:
        self.cursor.open_day_count -= len(closed_days)
        for day in closed_days:
            trail = build_trail(user.user_id, day)
            self.effects.trails.append(trail)
            if self.is_scoring:
                self.effects.training_records.append(build_training_trail(trail, day))

    def close_ended_windows(self, key: bytes, user: UserState) -> None:
        """Close the days and the stays whose time is over, in the order in which they became due."""
        now_ms, stay_timeout_ms = self.cursor.timeout_time, user.last_event_time + MAX_FIX_GAP_MS
        if user.stay and now_ms >= stay_timeout_ms:
            self._close_ended_days(user, stay_timeout_ms)
            self._close_stays(key, user)
        self._close_ended_days(user, now_ms)

    def close_all_windows(self, key: bytes, user: UserState) -> None:
        self._close_stays(key, user)
        self.emit_trails(user, user.window.close_days(user.window.days, self.app_gap_ms))

    def is_expired(self, user: UserState) -> bool:
        idle_ms = self.cursor.timeout_time - user.last_event_time
        return self._idle_timeout_ms is not None and idle_ms >= self._idle_timeout_ms

    def delete_expired_user(self, key: bytes) -> None:
        """Erase the user and delete the row, unless an event has arrived since a sweep found the user idle."""
        if (row := self.table.edit_row(key, self.cursor.offset)) and row.value and self.is_expired(row.value):
            self._expire_user(key, row.value)
            self.table.delete_user(key, row)

    def _close_ended_days(self, user: UserState, now_ms: int) -> None:
        if now_ms >= user.last_event_time + self._grace_ms:
            self.emit_trails(user, user.window.close_ended_days(now_ms, self.app_gap_ms, user.open_stay_ms))

    def _close_stays(self, key: bytes, user: UserState) -> None:
        """Discard the undecided fixes, and end the open stays. A sweep calls this, so it changes no statistics."""
        latest_visit = user.latest_visit
        for event in close_stays(user.stay) if user.stay else ():
            if isinstance(event, Departure):
                user.end_visit(event)
        if user.latest_visit is not latest_visit:
            self.request_prediction(user, *user.get_full_history(self.table.get_archive(key, user)))

    def _expire_user(self, key: bytes, user: UserState) -> UserState:
        self.close_ended_windows(key, user)
        self.close_all_windows(key, user)
        self.erase_aliases(user, user.erasure_cutoff)
        return self.clear_user(key, user, user.user_id, is_erasure=True)

    def _discard_outputs(self, user_id: str) -> None:
        self.cursor.erased_at = self.cursor.stream_time
        self.effects.discard_requests(user_id)
        if self.is_scoring:
            self.effects.training_records.append(Erasure(hash_id(user_id)))

    def _erase_legacy_names(self, user: UserState) -> None:
        """Delete the version 1 names that `user` may have sent. They return when other users send them again."""
        table = self.poi_tables.legacy_names
        if table.cache_row(b"").value and (row := table.edit_row(b"", self.cursor.offset)) and (names := row.value):
            app_keys = set(decode_visits(user.history)["apps"].ravel().tolist())
            app_keys.update(hash_category(name) for _, categories in user.window.app_events for name in categories)
            names.app_categories = {name for name in names.app_categories if hash_category(name) not in app_keys}
            names.poi_categories = set()

    def _compute_due_time(self, user: UserState) -> int:
        """Return the earliest stream time at which a sweep has work to do for `user`, or 0 for none."""
        due_times = []
        if self._idle_timeout_ms is not None:
            retry_time = user.expiry_request_time and user.expiry_request_time + _EXPIRY_RETRY_MS
            due_times.append(max(user.last_event_time + self._idle_timeout_ms, retry_time))
        if user.window.days:
            end_time = user.window.get_earliest_end_time(self.app_gap_ms, user.open_stay_ms)
            due_times.append(max(end_time, user.last_event_time + self._grace_ms))
        if (stay := user.stay) and (stay.late or stay.live.stay or stay.live.cluster or stay.live.outlier):
            due_times.append(user.last_event_time + MAX_FIX_GAP_MS)
        return min(due_times, default=0)
