"""A site's state machine: it joins attempts, uploads its masked change, and rebases its model onto the hub's.

A site merges its own shards and serves its own models, so it recommends and trains without the hub.

Invariant: a change enters at most one decodable sum. No sum is decodable without every site's self-mask seed, and a
site reveals its seed only after it has stored that the change is spent.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from trailcast.fed_agg.aggregator import MAX_STALENESS, Aggregator
from trailcast.fed_agg.erasure import collect_row_keys
from trailcast.fed_agg.federation.agreement import Agreement
from trailcast.fed_agg.federation.disclosure import Disclosure, count_visitors, prepare_disclosure
from trailcast.fed_agg.federation.encoding import VectorLayout
from trailcast.fed_agg.federation.identity import HUB_NAME, MIN_SITE_COUNT, Identity
from trailcast.fed_agg.federation.masking import KEY_BYTES, apply_mask, apply_pairwise_masks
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
from trailcast.fed_agg.federation.site_state import SiteState
from trailcast.fed_agg.merge import intersect_weights
from trailcast.fed_agg.messages import Model, validate_model_config
from trailcast.fed_agg.validation import find_weights_error
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.weights import Weights


class _HubView(NamedTuple):
    """The last accepted announcement. `weights` has the listed POIs' part of the hub's model."""

    announcement: Announcement
    installed_version: int
    public_indices: np.ndarray
    weights: Weights


class _Upload(NamedTuple):
    transcript_hash: bytes
    seed: bytes
    disclosure: Disclosure


@dataclass
class _Attempt:
    """An attempt in progress. Its secrets exist only in memory, so a restarted site cannot continue it."""

    open_message: Message
    join_deadline: float
    initial_visit_count: int
    private_key: X25519PrivateKey = field(default_factory=X25519PrivateKey.generate)
    join_message: Message | None = None
    upload: _Upload | None = None


class Site:
    """Callers pass `now` in seconds, and must store `state` before they send a returned message.

    `is_round_requested` is set when the hub opens an attempt. The caller clears it, and has the shards train.
    """

    def __init__(
        self,
        identity: Identity,
        agreement: Agreement,
        aggregator: Aggregator,
        state: SiteState,
        read_catalog: Callable[[], Catalog],
    ) -> None:
        self.state = state
        self.is_round_requested = False
        self._identity, self._agreement, self._aggregator = identity, agreement, aggregator
        self._read_catalog = read_catalog
        self._hub: _HubView | None = None
        self._attempt: _Attempt | None = None
        self._pending_rebase: tuple[int, _HubView] | None = None
        self._rng = np.random.default_rng()

    def receive_message(self, data: bytes, hub_model: Model, now: float) -> Message | None:
        """Process a message from the hub, which came with `hub_model`, and return the response if it has one.

        Raises `InvalidMessageError`, or `UsageError` if `hub_model` has other settings.
        """
        message, attempt = decode_value(data, Message), self._attempt
        if message.sender != HUB_NAME:
            raise InvalidMessageError("the message is not from the hub")
        verify_message(self._identity, message)
        if message.phase in (Phase.OPEN, Phase.CLOSE):
            self._accept_announcement(message, hub_model, now)
        elif self._hub and attempt and message.attempt_id == attempt.open_message.attempt_id:
            if message.phase == Phase.ROSTER and not attempt.upload:
                return self._upload_change(self._hub, attempt, message)
            if message.phase == Phase.COMMIT and attempt.upload and message.payload == attempt.upload.transcript_hash:
                return self._reveal_seed(self._hub, attempt, attempt.upload)
            raise InvalidMessageError(f"its {message.phase} is repeated or out of order")
        return None

    def join_attempt(self, now: float, force: bool = False) -> Message | None:
        """Return a join, once the site has evaluated the hub's model and has trained. `force` skips the training."""
        attempt, hub = self._attempt, self._hub
        if not attempt or not hub or attempt.join_message or self._pending_rebase:
            return None
        has_trained = self._aggregator.served.header.visit_count > attempt.initial_visit_count
        is_rebased = self.state.header.hub_version == hub.announcement.model_version
        if is_rebased and (force or has_trained or now >= attempt.join_deadline):
            public_key = attempt.private_key.public_key().public_bytes_raw()
            attempt.join_message = sign_message(self._identity, attempt.open_message.attempt_id, Phase.JOIN, public_key)
        return attempt.join_message

    def advance_rebase(self, now: float) -> Model | None:
        """Propose, and return, a candidate based on a new hub model. Call this after each `advance_round`."""
        if self._aggregator.candidate:
            return None
        if self._pending_rebase:
            (candidate_version, evaluated), self._pending_rebase = self._pending_rebase, None
            if self._aggregator.served.version == candidate_version:
                self.state = self.state.mark_synchronized(evaluated.weights)
            if evaluated.announcement.epoch == self.state.header.epoch:
                self.state = self.state.update_header(hub_version=evaluated.announcement.model_version)
        if not (hub := self._hub) or hub.announcement.model_version == self.state.header.hub_version:
            return None
        if not (hub.weights.dense or hub.weights.tables):
            self.state = self.state.update_header(hub_version=hub.announcement.model_version)
            return None
        self._discard_outdated_change(hub)
        weights = self.state.rebase_weights(self._aggregator.served.weights, hub.weights)
        weights = self._agreement.mark_public_pois(weights, hub.public_indices)
        candidate = self._aggregator.build_next_model(weights, f"hub model {hub.announcement.model_version}")
        self._pending_rebase = candidate.version, hub
        return self._aggregator.propose_candidate(candidate, now)

    def collect_hub_keys(self) -> np.ndarray:
        """Return the keys of the POIs and categories whose rows the site shares with the hub."""
        hub_weights = self._hub.weights if self._hub else Weights()
        return np.union1d(collect_row_keys(self.state.synchronized_weights), collect_row_keys(hub_weights))

    def _accept_announcement(self, message: Message, hub_model: Model, now: float) -> None:
        announcement, agreement = decode_value(message.payload, Announcement), self._agreement
        self._validate_announcement(announcement, hub_model)
        public_indices = agreement.find_public_indices(hub_model.weights, announcement.directory_size)
        weights = agreement.select_shared_weights(hub_model.weights, public_indices)
        self._hub = hub = _HubView(announcement, hub_model.header.installed_version, public_indices, weights)
        self._attempt = None
        if announcement.epoch != self.state.header.epoch:
            self._enter_epoch(hub)
        commit_sequence = announcement.commit_sequences.get(self._identity.name, 0)
        if commit_sequence > self.state.header.spent_sequence:
            # The site missed a commit, or its state is from a backup and does not show what it has spent since.
            spent_state = self._prepare_disclosure(hub, public_indices).spent_state
            self.state = spent_state.update_header(spent_sequence=commit_sequence)
        if message.phase == Phase.OPEN:
            visit_count = self._aggregator.served.header.visit_count
            self._attempt = _Attempt(message, now + announcement.timeout_seconds / 2, visit_count)
            self.is_round_requested = True

    def _validate_announcement(self, announcement: Announcement, hub_model: Model) -> None:
        header, agreement = self.state.header, self._agreement
        last_sequence = max(header.spent_sequence, self._hub.announcement.sequence if self._hub else 0)
        is_outdated = announcement.sequence <= last_sequence or announcement.model_version < header.hub_version
        if announcement.epoch < header.epoch or (announcement.epoch == header.epoch and is_outdated):
            raise InvalidMessageError("its announcement is replayed")
        if hash_model(hub_model) != announcement.model_hash:
            raise InvalidMessageError(f"model {hub_model.version} is not the one that the hub signed")
        validate_model_config("the hub's model", hub_model.header.model_config, agreement.model_config)
        if (size := len(agreement.poi_keys)) < announcement.directory_size:
            raise InvalidMessageError(f"--poi-directory has {size} POIs, and the hub's {announcement.directory_size}")
        if agreement.compute_hash(announcement.directory_size) != announcement.settings_hash:
            names = ", ".join("--" + name.replace("_", "-") for name in ("min_visitors", *agreement.model_config))
            raise InvalidMessageError(f"the hub has another --poi-directory or release, or differs in one of {names}")
        if error := find_weights_error(hub_model.weights, agreement.model_config, Weights()):
            raise InvalidMessageError(f"model {hub_model.version} has invalid weights ({error})")

    def _enter_epoch(self, hub: _HubView) -> None:
        """Start counting visitors anew. What the hub's model lacks becomes part of the unsent change again."""
        announcement, header = hub.announcement, self.state.header
        # The first sum after a site joins would expose its existing visitors, so it reports only later ones.
        poi_keys = self._agreement.poi_keys[: announcement.directory_size if announcement.sum_count else 0]
        is_upgrade = not header.epoch and header.hub_version <= announcement.model_version
        state = SiteState(
            header=header,
            synchronized_weights=intersect_weights(self.state.synchronized_weights, hub.weights),
            initial_counts=count_visitors(self._read_catalog(), poi_keys),
        )
        self.state = state.update_header(
            epoch=announcement.epoch,
            spent_sequence=0,
            hub_version=header.hub_version if is_upgrade else 0,
            visit_count=header.visit_count if hub.weights.dense else 0,
        )

    def _discard_outdated_change(self, hub: _HubView) -> None:
        """Discard the unsent change to those of the hub's weights that the site's are not based on."""
        state, served, hub_version = self.state, self._aggregator.served, self.state.header.hub_version
        is_stale = not hub_version or hub.announcement.model_version - hub_version > MAX_STALENESS
        is_replaced = hub.installed_version > hub_version or served.header.installed_version != (
            state.header.installed_version or 0
        )
        if is_stale or is_replaced:
            self.state = state.mark_synchronized(intersect_weights(served.weights, hub.weights)).update_header(
                installed_version=served.header.installed_version,
                visit_count=served.header.visit_count if hub.weights.dense else state.header.visit_count,
            )

    def _prepare_disclosure(self, hub: _HubView, poi_indices: np.ndarray) -> Disclosure:
        return prepare_disclosure(
            self.state,
            self._aggregator.served,
            self._read_catalog(),
            self._agreement,
            hub.announcement.directory_size,
            poi_indices,
            has_single_peer=len(self._identity.site_names) == MIN_SITE_COUNT,
        )

    def _upload_change(self, hub: _HubView, attempt: _Attempt, roster_message: Message) -> Message | None:
        self._attempt = None  # The keys mask one vector only, even if this roster is refused.
        joins = self._verify_roster(roster_message)
        if not attempt.join_message or joins.get(self._identity.name) != attempt.join_message:
            return None
        self._discard_outdated_change(hub)
        layout = VectorLayout(self._agreement, hub.public_indices, hub.announcement, len(joins))
        disclosure = self._prepare_disclosure(hub, layout.poi_indices)
        vector = layout.encode_contribution(disclosure.contribution, self._rng)
        transcript_hash, seed = hash_transcript(attempt.open_message, roster_message), secrets.token_bytes(KEY_BYTES)
        public_keys = {site: join.payload for site, join in joins.items()}
        try:
            apply_pairwise_masks(vector, self._identity.name, attempt.private_key, public_keys, transcript_hash)
        except ValueError:
            raise InvalidMessageError("its roster has an invalid X25519 key") from None
        apply_mask(vector, seed, transcript_hash)
        self._attempt = replace(attempt, upload=_Upload(transcript_hash, seed, disclosure))
        return sign_message(self._identity, roster_message.attempt_id, Phase.UPLOAD, vector.to_bytes())

    def _verify_roster(self, roster_message: Message) -> dict[str, Message]:
        """Return the roster's joins by site."""
        joins = {join.sender: join for join in decode_value(roster_message.payload, list[Message])}
        for join in joins.values():
            verify_message(self._identity, join)
            if join.sender == HUB_NAME or (join.attempt_id, join.phase) != (roster_message.attempt_id, Phase.JOIN):
                raise InvalidMessageError("its roster has an entry that is not a site's join of this attempt")
        if len(joins) < (min_size := self._identity.min_roster_size):
            raise InvalidMessageError(f"its roster has {len(joins)} sites, expected at least {min_size}")
        return joins

    def _reveal_seed(self, hub: _HubView, attempt: _Attempt, upload: _Upload) -> Message:
        self.state = upload.disclosure.spent_state.update_header(spent_sequence=hub.announcement.sequence)
        self._attempt = None
        if upload.disclosure.error:
            self._aggregator.outcome_counts[upload.disclosure.error.value] += 1
        return sign_message(self._identity, attempt.open_message.attempt_id, Phase.REVEAL, upload.seed)
