"""The hub's state machine: it opens attempts, sums the masked uploads, and merges each sum into its model."""

import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trailcast.errors import UsageError
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.federation.agreement import Agreement
from trailcast.fed_agg.federation.encoding import Contribution, InvalidSumError, VectorLayout
from trailcast.fed_agg.federation.identity import Identity
from trailcast.fed_agg.federation.masking import KEY_BYTES, apply_mask
from trailcast.fed_agg.federation.protocol import (
    Announcement,
    InvalidMessageError,
    Message,
    Phase,
    decode_value,
    hash_model,
    hash_transcript,
    sign_message,
    verify_message,
)
from trailcast.fed_agg.federation.schedule import RoundSchedule
from trailcast.fed_agg.merge import add_weights
from trailcast.fed_agg.serialization import deserialize_arrays, serialize_arrays
from trailcast.fed_agg.settings import RoundSettings

_ATTEMPT_ID_BYTES = 16
_MIN_UPLOAD_BYTES_PER_SECOND = 250_000
"""The upload phase gets time for this transfer rate, in addition to `merge_deadline`."""
_TOTALS_ARRAY = "visitor_totals"


class AttemptOutcome(StrEnum):
    """How an attempt ended. The values are metric labels."""

    SUMMED = "summed"
    TOO_FEW_SITES = "too-few-sites"
    ABORTED = "aborted"
    """It ended before the commit, so the sites keep their changes."""
    VOID = "void"
    """It ended after the commit, so the sites' changes are spent and lost."""


class AttemptResult(NamedTuple):
    outcome: AttemptOutcome
    detail: str = ""


class HubStateHeader(msgspec.Struct, frozen=True):
    """The stored fields of `Announcement`, and the hash of the directory that the visitor totals refer to."""

    epoch: int
    sequence: int = 0
    sum_count: int = 0
    commit_sequences: dict[str, int] = {}
    directory_hash: bytes = b""


@dataclass(frozen=True)
class HubState:
    """The hub's persistent state. `visitor_totals` has the sum of all reported counts of each listed POI."""

    header: HubStateHeader
    visitor_totals: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def to_bytes(self) -> bytes:
        return serialize_arrays(self.header, {_TOTALS_ARRAY: self.visitor_totals})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = deserialize_arrays(data, "the hub's state", HubStateHeader)
        return cls(header, arrays[_TOTALS_ARRAY])


@dataclass
class _Attempt:
    """An attempt in progress. It is never stored, so another hub process starts a new one."""

    open_message: Message
    announcement: Announcement
    expected_sites: set[str]
    deadline: float
    expected_phase: Phase = Phase.JOIN
    responders: set[str] = field(default_factory=set)
    joins: dict[str, Message] = field(default_factory=dict)


class _Summation:
    """The running sum of an attempt's uploads."""

    def __init__(self, layout: VectorLayout, transcript_hash: bytes) -> None:
        self.layout, self.transcript_hash, self.vector = layout, transcript_hash, layout.create_vector()


class Hub:
    """Callers pass `now` in seconds. They store `state` and the served model before, or with, each returned message.

    `results` has the attempts that ended since the caller last cleared it.
    """

    def __init__(
        self, identity: Identity, agreement: Agreement, settings: RoundSettings, aggregator: Aggregator, state: HubState
    ) -> None:
        self._identity, self._agreement, self._settings, self._aggregator = identity, agreement, settings, aggregator
        self.state = _extend_directory(state, agreement)
        self.results: list[AttemptResult] = []
        self._schedule = RoundSchedule(settings)
        self._attempt: _Attempt | None = None
        self._summation: _Summation | None = None
        self._announced_version: int | None = None

    @property
    def max_payload_bytes(self) -> int:
        """The size of the largest payload that a site may send now."""
        return self._summation.vector.byte_count if self._summation else KEY_BYTES

    def receive_message(self, site: str, data: bytes) -> None:
        """Process a message from the channel of `site`. Raises `InvalidMessageError`, and then changes nothing."""
        message, attempt = decode_value(data, Message), self._attempt
        if message.sender != site:
            raise InvalidMessageError("the message names another sender")
        verify_message(self._identity, message)
        if not attempt or (message.attempt_id, message.phase) != (
            attempt.open_message.attempt_id,
            attempt.expected_phase,
        ):
            raise InvalidMessageError(f"its {message.phase} is late or replayed")
        # A site that restarts has a new key, so it may join again.
        if site not in attempt.expected_sites or (site in attempt.responders and message.phase != Phase.JOIN):
            raise InvalidMessageError(f"its {message.phase} is repeated, or the site is not part of the attempt")
        expected_size = self.max_payload_bytes if message.phase == Phase.UPLOAD else KEY_BYTES
        if len(message.payload) != expected_size:
            raise InvalidMessageError(f"its {message.phase} has {len(message.payload)} bytes, expected {expected_size}")
        attempt.responders.add(site)
        if not (summation := self._summation):
            attempt.joins[site] = message
        elif message.phase == Phase.UPLOAD:
            summation.vector.add_bytes(message.payload)
        else:
            apply_mask(summation.vector, message.payload, summation.transcript_hash, is_subtracted=True)

    def advance_attempt(self, now: float) -> Message | None:
        """Make at most one transition, and return the message that replaces the hub's previous one."""
        attempt, is_announced = self._attempt, self._announced_version == self._aggregator.served.version
        if not attempt:
            if not is_announced:
                return self._announce_state(Phase.CLOSE)[0]
            return self._open_attempt(now) if now >= self._schedule.next_open_time else None
        missing_sites = attempt.expected_sites - attempt.responders
        if not is_announced:
            return self._cancel_attempt(attempt, "a model was installed")
        if missing_sites and now < attempt.deadline:
            return None
        if not (summation := self._summation):
            return self._publish_roster(attempt, now)
        if missing_sites:
            self._schedule.record_stalls(missing_sites)
            return self._cancel_attempt(attempt, f"no {attempt.expected_phase} from {', '.join(sorted(missing_sites))}")
        if attempt.expected_phase == Phase.UPLOAD:
            return self._commit_attempt(attempt, summation, now)
        return self._merge_sum(attempt, summation)

    def _announce_state(self, phase: Phase) -> tuple[Message, Announcement]:
        self._update_header(sequence=self.state.header.sequence + 1)
        header, model, directory_size = self.state.header, self._aggregator.served, len(self.state.visitor_totals)
        self._announced_version = model.version
        announcement = Announcement(
            epoch=header.epoch,
            sequence=header.sequence,
            sum_count=header.sum_count,
            commit_sequences=header.commit_sequences,
            model_version=model.version,
            model_hash=hash_model(model),
            directory_size=directory_size,
            settings_hash=self._agreement.compute_hash(directory_size),
            round_size=self._settings.compute_round_size(model.header.visit_count),
            timeout_seconds=self._settings.merge_deadline,
        )
        attempt_id, payload = secrets.token_bytes(_ATTEMPT_ID_BYTES), msgspec.msgpack.encode(announcement)
        return sign_message(self._identity, attempt_id, phase, payload), announcement

    def _open_attempt(self, now: float) -> Message:
        message, announcement = self._announce_state(Phase.OPEN)
        sites = self._schedule.start_attempt(self._identity.site_names, now)
        self._attempt = _Attempt(message, announcement, sites, deadline=now + self._settings.merge_deadline)
        return message

    def _publish_roster(self, attempt: _Attempt, now: float) -> Message:
        if (site_count := len(attempt.joins)) < (min_count := self._identity.min_roster_size):
            self._schedule.postpone_attempt()
            return self._close_attempt(AttemptOutcome.TOO_FEW_SITES, f"{site_count} joined, expected {min_count}")
        payload = msgspec.msgpack.encode([attempt.joins[site] for site in sorted(attempt.joins)])
        message = sign_message(self._identity, attempt.open_message.attempt_id, Phase.ROSTER, payload)
        weights, announcement = self._aggregator.served.weights, attempt.announcement
        public_indices = self._agreement.find_public_indices(weights, announcement.directory_size)
        layout = VectorLayout(self._agreement, public_indices, announcement, site_count)
        self._summation = _Summation(layout, hash_transcript(attempt.open_message, message))
        self._start_phase(attempt, Phase.UPLOAD, now + self.max_payload_bytes / _MIN_UPLOAD_BYTES_PER_SECOND)
        return message

    def _commit_attempt(self, attempt: _Attempt, summation: _Summation, now: float) -> Message:
        commits = dict.fromkeys(sorted(attempt.expected_sites), attempt.announcement.sequence)
        self._update_header(commit_sequences=self.state.header.commit_sequences | commits)
        self._start_phase(attempt, Phase.REVEAL, now)
        return sign_message(self._identity, attempt.open_message.attempt_id, Phase.COMMIT, summation.transcript_hash)

    def _start_phase(self, attempt: _Attempt, phase: Phase, start_time: float) -> None:
        attempt.expected_phase, attempt.deadline = phase, start_time + self._settings.merge_deadline
        attempt.expected_sites, attempt.responders = attempt.responders, set()

    def _merge_sum(self, attempt: _Attempt, summation: _Summation) -> Message:
        try:
            total = summation.layout.decode_sum(summation.vector)
        except InvalidSumError as error:
            return self._cancel_attempt(attempt, str(error))
        header = replace(self.state.header, sum_count=self.state.header.sum_count + 1)
        self.state = HubState(header, self.state.visitor_totals + total.visitor_counts)
        self._serve_sum(total, len(attempt.responders))
        next_round_size = self._settings.compute_round_size(self._aggregator.served.header.visit_count)
        self._schedule.record_sum(attempt.responders, total.visit_count, next_round_size)
        return self._close_attempt(AttemptOutcome.SUMMED)

    def _serve_sum(self, total: Contribution, site_count: int) -> None:
        """Serve the weights plus the change in `total`, with the new list of public POIs, if either has changed."""
        agreement, served, totals = self._agreement, self._aggregator.served, self.state.visitor_totals
        previous_indices = agreement.find_public_indices(served.weights, len(totals))
        public_indices = np.union1d(previous_indices, np.flatnonzero(totals >= agreement.min_visitor_count))
        has_new_pois = served.is_trained and len(public_indices) > len(previous_indices)
        if total.change.dense or total.change.tables or has_new_pois:
            weights = agreement.mark_public_pois(add_weights(served.weights, total.change), public_indices)
            self._aggregator.serve_weights(weights, total.change, total.visit_count, f"sum of {site_count} sites")

    def _cancel_attempt(self, attempt: _Attempt, reason: str) -> Message:
        if attempt.expected_phase != Phase.REVEAL:
            return self._close_attempt(AttemptOutcome.ABORTED, reason)
        self._schedule.record_void()
        return self._close_attempt(AttemptOutcome.VOID, reason)

    def _close_attempt(self, outcome: AttemptOutcome, detail: str = "") -> Message:
        self.results.append(AttemptResult(outcome, detail))
        self._attempt = self._summation = None
        return self._announce_state(Phase.CLOSE)[0]

    def _update_header(self, **fields: object) -> None:
        self.state = HubState(replace(self.state.header, **fields), self.state.visitor_totals)


def _extend_directory(state: HubState, agreement: Agreement) -> HubState:
    """Add zero totals for the POIs that were appended to the directory. Any other change raises `UsageError`."""
    stored_size, size = len(state.visitor_totals), len(agreement.poi_keys)
    if stored_size and agreement.hash_directory(stored_size) != state.header.directory_hash:
        raise UsageError(
            f"--poi-directory differs from the {stored_size} POIs that this hub has used; restore the ids, categories "
            "and order of those rows, and append new POIs after them"
        )
    header = replace(state.header, directory_hash=agreement.hash_directory(size))
    return HubState(header, np.pad(state.visitor_totals, (0, size - stored_size)))
