"""The state machine of one partition of users. It performs no I/O besides reading its store, and reads no clock."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from typing import cast

from trailcast.learners.catalog.catalog import Catalog
from trailcast.stream.schema import event_batches as entries
from trailcast.stream.schema import events
from trailcast.stream.schema.event_batches import BatchEntry, EventBatch
from trailcast.stream.schema.events import EventValidationError, Visit
from trailcast.stream.schema.outputs import RejectedRecord, Trail
from trailcast.stream.settings import Settings
from trailcast.stream.state.cursor import CURSOR_CODEC, CURSOR_KEY, Cursor
from trailcast.stream.state.effect_buffer import EffectBuffer
from trailcast.stream.state.effects import Checkpoint, Effects
from trailcast.stream.state.pois.poi_directory import PoiDirectory
from trailcast.stream.state.record_counts import LOST_OUTCOME, build_loss_record, count_missing_records
from trailcast.stream.state.state_import import StateImporter
from trailcast.stream.state.storage.rows import USER_TAG, RowStore
from trailcast.stream.state.storage.table import CachedTable
from trailcast.stream.state.sweeper import Sweeper
from trailcast.stream.state.totals import UNAPPLIED_OUTCOMES, Totals
from trailcast.stream.state.users.event_order import is_delayed_batch
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.user_corrections import UserCorrectionHandler
from trailcast.stream.state.users.user_dispatcher import ActivityEvent, UserCorrection, UserDispatcher
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.state.users.user_merging import UserMerger
from trailcast.stream.state.users.user_table import hash_user_id


class Partition:
    """Applies event batches, and accumulates outputs for `take_effects` and changed rows for `take_changes`.

    Args:
        expires_users: Whether idle users are erased. A replay's stream time comes from its events, so it must not.

    Attributes:
        event_counts: Each input event under its type if it was applied, and otherwise under its outcome. `late` counts
            the applied visits that did not become the latest, and `stay` those that positions gave.
            The caller may clear it.
    """

    def __init__(self, index: int, store: RowStore, settings: Settings, expires_users: bool = True) -> None:
        self.index = index
        self._cursors = CachedTable(store, CURSOR_KEY, CURSOR_CODEC)
        self.cursor = self._cursors.read_value(b"") or Cursor()
        self._effects = EffectBuffer(index, settings.windows.partitions, self.cursor)
        self.event_counts = self._effects.event_counts
        self._editor = editor = UserEditor(store, settings, self.cursor, self._effects, expires_users)
        self.poi_tables = editor.poi_tables
        self._directory = PoiDirectory(store, editor, index, settings.windows.partitions)
        self._merger = UserMerger(editor, self._directory)
        self._corrections = UserCorrectionHandler(editor, self._merger)
        self._dispatcher = UserDispatcher(editor, self._directory, self._corrections)
        self._importer = StateImporter(editor, self._merger, self._corrections)
        self._sweeper = Sweeper(store, editor, self._directory)

    @property
    def changed_user_count(self) -> int:
        return self._editor.table.states.change_count

    @property
    def request_count(self) -> int:
        """The number of prediction requests that `take_effects` would return."""
        return len(self._effects.requests)

    @property
    def outcome_counts(self) -> dict[str, int]:
        """The outcomes of all input events since the partition was created. See `Totals`."""
        return (self.poi_tables.totals.read_value(b"") or Totals()).outcome_counts

    def get_user(self, user_id: str, has_details: bool = False) -> UserState | None:
        """Return `UserState.copy_with_archive` of a user, or None for an unknown, erased or merged user."""
        table = self._editor.table
        user = table.states.read_value(key := hash_user_id(user_id))
        if not user or not user.user_id:
            return None
        archive = table.get_archive(key, user, is_cached=False)
        return user.copy_with_archive(archive, self._editor.max_visits, self._editor.private_categories, has_details)

    def get_merge_target(self, user_id: str) -> str | None:
        """Return the user that `user_id` was merged into, who may have been merged in turn."""
        user = self._editor.table.states.read_value(hash_user_id(user_id))
        return user.merged_into if user else None

    def resolve_poi(self, poi: str) -> str:
        """Return the id under which visits to `poi` count."""
        return self._directory.resolve_poi(poi)

    def apply_batch(
        self, batch: EventBatch, batch_offset: int, timestamp_ms: int, after_run: Callable[[], None] = lambda: None
    ) -> None:
        """Apply the batch at `batch_offset` of this partition's log, which the broker appended at `timestamp_ms`.

        `after_run` is called after a user's run of visits, and may call `take_trails` while they are in the CPU cache.
        """
        cursor = self.cursor
        cursor.offset, cursor.stream_time = batch_offset, max(cursor.stream_time, timestamp_ms)
        self._mark_cursor_changed()
        if not batch.events:
            return
        totals = Totals()  # It is discarded if the stored row already includes this batch.
        if row := self.poi_tables.totals.edit_row(b"", batch_offset):
            totals = row.value = row.value or totals
        last_applied_offset = cursor.advance_sender(batch)
        outcomes: list[str] = []
        self._dispatcher.is_batch_delayed = is_delayed_batch(batch)
        if batch.source and (missing_count := count_missing_records(cursor, batch, last_applied_offset)):
            totals.outcome_counts[LOST_OUTCOME] = totals.outcome_counts.get(LOST_OUTCOME, 0) + missing_count
            self._effects.rejected.append(build_loss_record(batch.source, batch.offsets[-1], missing_count))
        apply_activity = self._dispatcher.apply_activity
        remaining_entries: Iterable[tuple[BatchEntry, int]] = zip(
            batch.events, batch.offsets or repeat(0), strict=False
        )
        if not self._editor.is_scoring and batch.offsets and batch.offsets[0] > last_applied_offset:
            remaining_entries = self._apply_runs(batch, outcomes, after_run)
        for entry, source_offset in remaining_entries:
            if source_offset <= last_applied_offset:
                continue
            try:
                if outcome := apply_activity(entry) if type(entry) is Visit else self._apply_entry(entry, totals):
                    outcomes.append(outcome)
            except EventValidationError as error:
                source = batch.source
                location = (source.topic, source.partition_index, source_offset) if source else (None, None, None)
                self._effects.rejected.append(RejectedRecord.from_error(error, *location))
                outcomes.append("rejected")
        self._dispatcher.open_users.clear()
        self._importer.flush_contributions()
        self._count_outcomes(outcomes, totals)

    def sweep_due_users(self, catalog: Catalog | None = None) -> int:
        """Do one step of each task of `Sweeper`, and return the number of rows examined.

        `catalog` must include the rows of all partitions. Without it, no POI is purged.
        """
        sweeper = self._sweeper
        row_count = sweeper.sweep_due_users() + sweeper.scan_merged_pois()
        if catalog is not None:
            row_count += sweeper.request_purges(catalog)
        if row_count:
            self._mark_cursor_changed()
        return row_count

    def close_open_days(self, row_keys: Iterable[bytes]) -> None:
        """Close all open stays and days of the users among `row_keys`, as at the end of a replay."""
        states = self._editor.table.states
        for key in row_keys:
            row = states.edit_row(key[1:], self.cursor.offset, force=True) if key[:1] == USER_TAG else None
            if row and (user := row.value):
                self._editor.close_all_windows(key[1:], user)
        self._mark_cursor_changed()

    def take_trails(self) -> list[Trail]:
        """Return and clear only the accumulated trails."""
        return self._effects.take_trails()

    def take_effects(self) -> Effects:
        """Return and clear the accumulated outputs."""
        return self._effects.take_effects()

    @property
    def unencoded_row_count(self) -> int:
        """The number of changed user and POI rows that `take_changes` would have to encode."""
        return len(self._editor.table.states.changed_rows) + len(self.poi_tables.statistics.changed_rows)

    def encode_changes(self, max_count: int) -> None:
        """Encode `max_count` changed rows ahead of `take_changes`. Batches may be applied between the two calls.

        `shrink_cache` may not, because it would evict these rows before the store has them.
        """
        statistics = self.poi_tables.statistics
        self._editor.table.encode_changes(max(max_count - len(statistics.changed_rows), 0))
        statistics.encode_changes(max_count)

    def take_changes(self) -> Checkpoint:
        """Return the rows that changed since the previous call."""
        return Checkpoint(
            poi_rows=self.poi_tables.take_changes(),
            user_rows=self._editor.table.take_changes() + self._directory.take_changes(),
            cursor_rows=self._cursors.take_changes(),
        )

    def shrink_cache(self, max_bytes: int) -> None:
        """Evict rows down to about `max_bytes`. Call it only directly after the store has written a checkpoint."""
        self._editor.table.shrink_cache(max_bytes * 3 // 4)
        self.poi_tables.shrink_cache(max_bytes * 7 // 32)
        self._directory.shrink_cache(max_bytes // 32)

    def _mark_cursor_changed(self) -> None:
        if row := self._cursors.edit_row(b"", self.cursor.offset, force=True):
            row.value = self.cursor

    def _count_outcomes(self, outcomes: list[str], totals: Totals) -> None:
        for outcome in dict.fromkeys(outcomes):
            count, total_key = outcomes.count(outcome), outcome if outcome in UNAPPLIED_OUTCOMES else "applied"
            self.event_counts[outcome] += count
            totals.outcome_counts[total_key] = totals.outcome_counts.get(total_key, 0) + count

    def _apply_runs(
        self, batch: EventBatch, outcomes: list[str], after_run: Callable[[], None]
    ) -> Iterable[tuple[BatchEntry, int]]:
        """Apply the runs among the visits at the start of `batch`, and return the other entries with their offsets."""
        is_visit = [type(entry) is Visit for entry in batch.events]
        visit_count = is_visit.index(False) if False in is_visit else len(is_visit)
        visits = cast(list[Visit], batch.events[:visit_count])
        applied_counts = self._dispatcher.apply_runs(visits, after_run)
        outcomes += ["visit"] * sum(applied_counts.values())
        for visit, source_offset in zip(visits, batch.offsets, strict=False):
            if count := applied_counts.get(visit.user):
                applied_counts[visit.user] = count - 1
            else:
                yield visit, source_offset
        yield from zip(batch.events[visit_count:], batch.offsets[visit_count:], strict=True)

    def _apply_entry(self, entry: BatchEntry, totals: Totals) -> str | None:
        """Apply `entry`, and return its key in `event_counts`, or None if it is not counted here."""
        if isinstance(entry, ActivityEvent):
            outcome = self._dispatcher.apply_activity(entry)
            return None if type(entry) is events.Departure and entry.visit_id is not None else outcome
        self._dispatcher.open_users.clear()
        if isinstance(entry, UserCorrection):
            return self._dispatcher.apply_correction(entry, totals)
        if isinstance(entry, events.PoiEvent):
            return self._apply_poi_event(entry, is_replica=False)
        self._apply_internal_entry(entry, totals)
        return None

    def _apply_poi_event(self, event: events.PoiEvent, is_replica: bool) -> str:
        if isinstance(event, events.PoiMerge):
            return self._directory.apply_merge(event, is_replica)
        return self._directory.apply_metadata(event, is_replica)

    def _apply_internal_entry(self, entry: BatchEntry, totals: Totals) -> None:
        match entry:
            case events.PoiEventReplica():
                with suppress(EventValidationError):  # The owner of the POI reports it.
                    self._apply_poi_event(entry.event, is_replica=True)
            case entries.RefreshRequest():
                if user := self.get_user(entry.user):
                    self._editor.request_prediction(user, user.history, user.stay_ends)
                else:
                    self._editor.announce_erasure(entry.user)
            case entries.TrailHold():
                self.cursor.set_hold(entry)
            case entries.UserTransfer():
                self._corrections.apply_transfer(entry)
            case entries.AliasErasure():
                self._corrections.erase_alias(entry)
            case entries.UserExpiry():
                self._editor.delete_expired_user(entry.key)
            case entries.UserRemap():
                self._merger.remap_user(entry.user)
            case entries.PoiPurge():
                self._directory.purge_poi(entry)
            case entries.ImportedUser():
                self._importer.import_user(entry, totals)
            case entries.ImportedPoi():
                self._directory.import_poi(entry)
            case entries.ImportedPrivateVotes():
                self._editor.contributions.retain_private_votes(entry.poi_key, entry.vote_count)
            case entries.ImportMarker():
                self._importer.mark_import(entry, totals)
            case entries.ImportedRow():
                self._importer.import_legacy_row(entry)
