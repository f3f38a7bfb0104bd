"""Several replays as the sites of one federation, in one process, with event time as the clock."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.federation.agreement import Agreement, DirectoryEntry
from trailcast.fed_agg.federation.hub import Hub, HubState, HubStateHeader
from trailcast.fed_agg.federation.identity import HUB_NAME, Identity
from trailcast.fed_agg.federation.protocol import InvalidMessageError, Message, Phase
from trailcast.fed_agg.federation.site import Site
from trailcast.fed_agg.federation.site_state import SiteState, SiteStateHeader
from trailcast.fed_agg.merge import add_weights
from trailcast.fed_agg.messages import Model
from trailcast.learners.core.weights import Rows, Weights
from trailcast.stream.offline.replay import Replay
from trailcast.stream.settings import Settings

_ROUND_DEADLINE_SECONDS = 30 * 86_400
"""As in a replay, the number of visits decides the rounds. The default deadline is meant for wall-clock time."""


def create_identities(site_names: list[str]) -> dict[str, Identity]:
    """Return new identities of the hub and the sites, by name, that all trust each other."""
    private_keys = {name: Ed25519PrivateKey.generate() for name in (HUB_NAME, *site_names)}
    public_keys = {name: key.public_key() for name, key in private_keys.items()}
    return {name: Identity(name, key, public_keys) for name, key in private_keys.items()}


class Member:
    """A site. With `learns_noise`, standard normal noise is added to its weights in each round, with no evaluation."""

    def __init__(self, identity: Identity, agreement: Agreement, settings: Settings) -> None:
        self.name, self.learns_noise = identity.name, False
        self.replay = replay = Replay(settings)
        state = SiteState(SiteStateHeader(site=identity.name))
        self.site = Site(identity, agreement, replay.aggregator, state, lambda: replay.recommender.catalog)
        self.hub_model_counts: Counter[str] = Counter()
        self._rng = np.random.default_rng(settings.random.seed)

    def receive_message(self, message: Message, hub_model: Model, now: float) -> Message | None:
        response = self.site.receive_message(message.to_bytes(), hub_model, now)
        while candidate := self.site.advance_rebase(now):
            is_accepted = self.replay.evaluate_candidate(candidate) is candidate
            self.hub_model_counts["accepted" if is_accepted else "rejected"] += 1
        if self.site.is_round_requested:
            self.site.is_round_requested = False
            self.replay.run_round()
            if self.learns_noise:
                self._add_noise()
        return response or self.site.join_attempt(now, force=True)

    def _add_noise(self) -> None:
        def draw_noise(array: np.ndarray) -> np.ndarray:
            return self._rng.standard_normal(array.shape, np.float32)

        aggregator = self.replay.aggregator
        weights = aggregator.served.weights
        noise = Weights(
            dense={name: draw_noise(array) for name, array in weights.dense.items()},
            tables={name: Rows(keys, draw_noise(values)) for name, (keys, values) in weights.tables.items()},
        )
        self.replay.serve_model(aggregator.serve_weights(add_weights(weights, noise), noise, 0, "noise"))


class Federation:
    """Messages are signed, masked and serialized as in the service.

    With `dropout_probability`, each site misses each attempt, and in each attempt one site withholds its seed.
    """

    def __init__(
        self, site_count: int, settings: Settings, directory: list[DirectoryEntry], dropout_probability: float = 0
    ) -> None:
        identities = create_identities([f"site-{index}" for index in range(site_count)])
        agreement = Agreement(directory, settings.get_model_config(), settings.privacy)
        self._aggregator = Aggregator(settings.rounds, settings.get_model_config())
        rounds = replace(settings.rounds, round_deadline=_ROUND_DEADLINE_SECONDS)
        self._hub = Hub(identities.pop(HUB_NAME), agreement, rounds, self._aggregator, HubState(HubStateHeader(1)))
        self.members = [Member(identity, agreement, settings) for identity in identities.values()]
        self._dropout_probability, self._rng = dropout_probability, np.random.default_rng(settings.random.seed)
        self._present_members = self.members
        self._upload_bytes = 0

    def advance_clock(self, now: float) -> None:
        """Exchange the messages that are due at `now`, in epoch seconds."""
        while message := self._hub.advance_attempt(now):
            self._deliver_message(message, now)

    def get_statistics(self) -> dict[str, Any]:
        honest_members = [member for member in self.members if not member.learns_noise]
        return {
            "attempts": dict(Counter(result.outcome.value for result in self._hub.results)),
            "hub models at sites without noise": dict(sum((m.hub_model_counts for m in honest_members), Counter())),
            "screened": [member.replay.aggregator.outcome_counts["too-large"] for member in self.members],
            "shared POIs": len(self._aggregator.served.last_updated_versions.keys),
            "last upload bytes": self._upload_bytes,
        }

    def _deliver_message(self, message: Message, now: float) -> None:
        if message.phase == Phase.OPEN:
            self._present_members = [m for m in self.members if self._rng.random() >= self._dropout_probability]
        members = self._present_members
        if message.phase == Phase.COMMIT and self._rng.random() < self._dropout_probability:
            members = [members[index] for index in self._rng.permutation(len(members))[1:]]
        for member in members:
            if response := member.receive_message(message, self._aggregator.served, now):
                data = response.to_bytes()
                self._upload_bytes = len(data) if response.phase == Phase.UPLOAD else self._upload_bytes
                with suppress(InvalidMessageError):  # The join of a suspended site.
                    self._hub.receive_message(member.name, data)
