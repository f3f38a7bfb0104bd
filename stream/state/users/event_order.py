"""Giving visits and corrections the effect of the order in which they were sent, when they arrive in another.

An event is *delayed* if it has waited in the `backfill` topic, or was forwarded from a merged user's partition. Later
events can overtake it. The timestamps of the input records, `sent_ms`, then decide. If those are equal or unknown, the
order of arrival does.
"""

from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import DAY_MS, EventValidationError, Retraction, Visit
from trailcast.stream.state.totals import Totals
from trailcast.stream.state.users.user import NO_TIME, UserState
from trailcast.stream.state.users.user_corrections import UserCorrectionHandler
from trailcast.stream.state.users.user_events import UserEventHandler
from trailcast.stream.state.users.user_merging import build_retraction_predicate

MAX_UNAPPLIED_VISITS = 100


def is_delayed_batch(batch: EventBatch) -> bool:
    """After a cut-over, the input includes the `backfill` topic of another prefix."""
    return batch.source.topic.endswith("backfill") if batch.source else batch.origin is not None


def needs_ordering(user: UserState, is_delayed: bool) -> bool:
    """Return whether the visits of `user` must pass through `EventOrderResolver.apply_visit`."""
    is_corrected = user.retractions or user.merged_into or user.erasure_cutoff != NO_TIME
    return bool(user.aliases or (is_delayed and is_corrected))


class EventOrderResolver:
    """Methods take the row key and the state that `UserEditor.open_user` returned for the event's user."""

    def __init__(self, user_events: UserEventHandler, corrections: UserCorrectionHandler) -> None:
        self._user_events, self._corrections = user_events, corrections

    def apply_visit(self, key: bytes, user: UserState, visit: Visit, is_delayed: bool) -> str | None:
        """Return the outcome, or None if the order is irrelevant and the caller must apply `visit`."""
        if is_delayed and _is_removed_by_later_correction(user, visit):
            return "erased"
        if into := user.merged_into:
            if not 0 < visit.sent_ms < user.merged_ms:
                return None
            # The visit belongs to the history that the merge moved, whose ids do not conflict with the target's.
            if (outcome := self._user_events.apply_visit(key, user, visit)) == "visit":
                self._corrections.move_user(key, user, into, user.merged_ms)
            return outcome
        if not user.aliases:
            return None
        try:
            if (outcome := self._user_events.apply_visit(key, user, visit)) == "duplicate":
                _retain_unapplied_visit(user, visit, outcome)
        except EventValidationError as error:
            if error.reason == "conflict":
                _retain_unapplied_visit(user, visit, "rejected")
            raise
        return outcome

    def apply_retraction(
        self, key: bytes, user: UserState, retraction: Retraction, is_delayed: bool, totals: Totals
    ) -> str:
        """Apply `retraction`, and then the later resends that were refused because they overtook it."""
        outcome = self._corrections.apply_retraction(key, user, retraction, is_delayed)
        if not user.unapplied_visits:
            return outcome
        is_retracted = build_retraction_predicate([self._corrections.build_mark(retraction)])
        candidates = [item for item in user.unapplied_visits if is_retracted(item[0])]
        user.unapplied_visits = tuple(item for item in user.unapplied_visits if item not in candidates)
        for visit, previous_outcome in candidates:
            if is_delayed and visit.sent_ms > retraction.sent_ms > 0 and self._reapply_visit(key, user, visit):
                counts = totals.outcome_counts
                counts[previous_outcome] = counts.get(previous_outcome, 0) - 1
                counts["applied"] = counts.get("applied", 0) + 1
        return outcome

    def _reapply_visit(self, key: bytes, user: UserState, visit: Visit) -> bool:
        try:
            return self.apply_visit(key, user, visit, is_delayed=True) == "visit"
        except EventValidationError:  # It conflicts with an earlier resend, and has already been reported.
            return False


def _is_removed_by_later_correction(user: UserState, visit: Visit) -> bool:
    if not visit.sent_ms:
        return False
    later_marks = [mark for mark in user.retractions if mark.sent_ms > visit.sent_ms]
    return visit.sent_ms < user.erasure_cutoff or bool(later_marks and build_retraction_predicate(later_marks)(visit))


def _retain_unapplied_visit(user: UserState, visit: Visit, outcome: str) -> None:
    """Keep `visit`, because a retraction of its id may still be on its way from a merged user's partition."""
    recent_items = [item for item in user.unapplied_visits if item[0].sent_ms > visit.sent_ms - DAY_MS]
    user.unapplied_visits = (*recent_items, (visit, outcome))[-MAX_UNAPPLIED_VISITS:]
