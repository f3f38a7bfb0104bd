"""Opening the user of an event, and passing the event to its handler."""

from collections import defaultdict
from collections.abc import Callable

import msgspec

from trailcast.stream.schema import events
from trailcast.stream.schema.event_batches import compute_routing_hash
from trailcast.stream.schema.events import AppUse, Visit
from trailcast.stream.state.pois.poi_directory import PoiDirectory
from trailcast.stream.state.totals import Totals
from trailcast.stream.state.users.event_order import EventOrderResolver, needs_ordering
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.user_corrections import UserCorrectionHandler
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.user_events import UserEventHandler
from trailcast.stream.state.users.user_table import hash_user_id
from trailcast.stream.state.users.visit_runs import accepts_runs, append_run

MAX_EXCESS_USERS = 32
"""This many decoded users beyond a full row cache fit in the CPU's cache."""
MIN_RUN_LENGTH = 3
"""Fewer visits are faster to apply one by one."""
ActivityEvent = Visit | AppUse | events.Departure | events.Position
UserCorrection = events.ErasureEvent | events.Retraction | events.UserMerge


class UserDispatcher:
    """Methods that apply one event return its outcome, or None if it is not counted in this partition.

    Attributes:
        open_users: The row keys and states, by user id, of the users that the current batch has opened. The caller
            clears it after each batch, and before each entry that may replace a user's state or merge the user.
        is_batch_delayed: The result of `is_delayed_batch` for the current batch.
    """

    def __init__(self, editor: UserEditor, directory: PoiDirectory, corrections: UserCorrectionHandler) -> None:
        self.open_users: dict[str, tuple[bytes, UserState]] = {}
        self.is_batch_delayed = False
        self._editor, self._directory, self._corrections = editor, directory, corrections
        self._user_events = UserEventHandler(editor, directory)
        self._event_order = EventOrderResolver(self._user_events, corrections)

    def apply_activity(self, event: ActivityEvent) -> str | None:
        if not (opened := self.open_users.get(event.user)):
            if not (opened := self._open_user(event.user)):
                return None
            is_ordered = needs_ordering(opened[1], self.is_batch_delayed)
            if (
                is_ordered
                and isinstance(event, Visit)
                and (outcome := self._event_order.apply_visit(*opened, event, self.is_batch_delayed))
            ):
                return outcome
            if into := opened[1].merged_into:
                return self._forward_event(opened[1], into, event)
            # With no minimum, a timeout may be due between two events of one batch.
            if self._editor.min_timeout_ms and not is_ordered:
                self.open_users[event.user] = opened
        key, user = opened
        if isinstance(event, Visit):
            return self._user_events.apply_visit(key, user, event)
        if isinstance(event, AppUse):
            return self._user_events.apply_app_event(key, user, event)
        if isinstance(event, events.Departure):
            return self._user_events.apply_departure(key, user, event)
        return self._user_events.apply_position(key, user, event)

    def apply_correction(self, event: UserCorrection, totals: Totals) -> str | None:
        if not (opened := self._open_user(event.user)):
            return None
        key, user = opened
        if isinstance(event, events.UserMerge):
            return self._corrections.apply_merge(key, user, event)
        if user.merged_into:
            return self._forward_event(user, user.merged_into, event)
        if isinstance(event, events.ErasureEvent):
            return self._corrections.apply_erasure(key, user, event)
        return self._event_order.apply_retraction(key, user, event, self.is_batch_delayed, totals)

    def apply_runs(self, visits: list[Visit], after_run: Callable[[], None]) -> dict[str, int]:
        """Apply what `append_run` can of `visits`, and return how many of each user's first visits that was."""
        editor, applied_counts = self._editor, {}
        if not editor.min_timeout_ms or self._directory.merged_ids:
            return {}
        visits_by_user = defaultdict(list)
        for visit in visits:
            visits_by_user[visit.user].append(visit)
        for user_id, run in visits_by_user.items():
            if len(run) >= MIN_RUN_LENGTH and (opened := self._open_user(user_id)) and accepts_runs(opened[1]):
                start = 0
                while start < len(run) and (count := append_run(editor, *opened, run[start:])):
                    start += count
                applied_counts[user_id] = start
                after_run()
        return applied_counts

    def _open_user(self, user_id: str) -> tuple[bytes, UserState] | None:
        """Return the row key and the result of `UserEditor.open_user`, if that is not None."""
        if len(self._editor.table.states.excess_keys) >= MAX_EXCESS_USERS:
            self.open_users.clear()
            self._editor.table.release_excess_rows()
        if not (user := self._editor.open_user(key := hash_user_id(user_id))):
            return None
        if user.routing_hash is None:
            user.routing_hash = compute_routing_hash(user_id)
        return key, user

    def _forward_event(self, alias: UserState, into: str, event: ActivityEvent | UserCorrection) -> str | None:
        """Send the event of a merged user to the user `into`, whose partition counts it."""
        if not isinstance(event, events.Correction) and event.timestamp_ms <= alias.erasure_cutoff:
            return "erased"
        if isinstance(event, events.ErasureEvent):
            self._editor.effects.corrections.append(event)
        self._editor.effects.forward_entry(msgspec.structs.replace(event, user=into))
        return None
