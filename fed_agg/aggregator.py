"""The round state machine: collect updates, merge them into a candidate, and serve or reject the candidate."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from trailcast.errors import UsageError
from trailcast.fed_agg.clipping import clip_updates, compute_norms
from trailcast.fed_agg.evaluation import CandidateEvaluation, compute_served_loss, is_significantly_worse
from trailcast.fed_agg.eviction import compute_last_updated_versions, evict_pois
from trailcast.fed_agg.merge import merge_updates, scale_weights
from trailcast.fed_agg.messages import (
    EvaluationResult,
    Model,
    ModelHeader,
    SenderState,
    Update,
    UpdateOutcome,
    validate_model_config,
)
from trailcast.fed_agg.settings import RoundSettings
from trailcast.fed_agg.validation import find_update_error, find_weights_error
from trailcast.learners.core.weights import Weights

MAX_STALENESS = 20
"""An update whose base is more than this many versions old is rejected."""
HALF_WEIGHT_STALENESS = 4
"""An update whose base is k versions old is scaled by 1 / (1 + k / HALF_WEIGHT_STALENESS)."""
ACTIVE_ROUND_COUNT = 3
"""A round waits for every sender that contributed to one of this many latest versions."""
FIRST_RESULT_TIMEOUT_SECONDS = 600
"""How long after `merge_deadline` a candidate waits for its first evaluation result."""
WORSE_CANDIDATE = "worse"
"""The key in `Aggregator.outcome_counts`, and in `report.json`, that counts candidates rejected by evaluation."""


class Aggregator:
    """Turns updates and evaluation results into versioned models. It does no I/O; callers pass `now` in seconds.

    A new model is the `candidate` until it becomes `served`. Versions only increase: after a rejection, the served
    weights are published under a new version, which tells the senders that their updates have been processed.

    Attributes:
        served: The model that workers should use.
        outcome_counts: Number of updates per `UpdateOutcome` value, plus `WORSE_CANDIDATE`.
        served_loss: The served model's mean loss in the last evaluation that had examples.
        replacement_version: The version that was served in place of the last rejected candidate.
    """

    def __init__(self, settings: RoundSettings, model_config: dict[str, str], served: Model | None = None) -> None:
        self._settings = settings
        self._model_config = model_config
        self.served = served or Model()
        validate_model_config("the served model", self.served.header.model_config, model_config)
        self.outcome_counts: Counter[str] = Counter()
        self.served_loss: float | None = None
        self.replacement_version: int | None = None
        self._pending_updates: dict[str, Update] = {}
        self._round_deadline = 0.0
        self._evaluation: CandidateEvaluation | None = None

    @property
    def candidate(self) -> Model | None:
        return self._evaluation.candidate if self._evaluation else None

    @property
    def latest(self) -> Model:
        return self.candidate or self.served

    def get_overdue_seconds(self, now: float) -> float:
        """Return by how long the evaluation of the candidate has exceeded `merge_deadline`, or 0."""
        return max(now - self._evaluation.deadline, 0) if self._evaluation else 0

    def submit_update(self, update: Update, now: float) -> None:
        """Queue `update` for the next merge, unless its sequence number has already been processed."""
        if update.header.sequence > self.latest.header.get_last_sequence(update.header.sender):
            if not self._pending_updates:
                self._round_deadline = now + self._settings.merge_deadline
            self._pending_updates[update.header.sender] = update

    def record_evaluation(self, result: EvaluationResult) -> None:
        """Record a sender's evaluation of the current candidate. Results for other versions are ignored."""
        if self._evaluation:
            self._evaluation.add_result(result)

    def advance_round(self, now: float, force: bool = False) -> Model | None:
        """Make at most one transition, and return the model that became the candidate or the served model.

        A candidate that no evaluator reports on is rejected after `FIRST_RESULT_TIMEOUT_SECONDS`. With `force`,
        neither missing updates nor missing results are waited for.
        """
        if self._evaluation:
            if force or self._evaluation.is_complete(now):
                return self._finish_evaluation(self._evaluation)
            return self.reject_candidate() if self.get_overdue_seconds(now) >= FIRST_RESULT_TIMEOUT_SECONDS else None
        if self._pending_updates and (force or self._has_quorum() or now >= self._round_deadline):
            return self.propose_candidate(self._merge_pending_updates(), now)
        return None

    def propose_candidate(self, candidate: Model, now: float) -> Model:
        """Start the evaluation of `candidate`, and return it."""
        self._evaluation = CandidateEvaluation(candidate, deadline=now + self._settings.merge_deadline)
        return candidate

    def reject_candidate(self) -> Model:
        """Discard the candidate, and serve the current weights under a new version."""
        header = self._build_next_header(self.served.weights, f"refusal of {self.latest.version}")
        header = replace(header, weights_version=self.served.header.weights_version)
        self.replacement_version = header.version
        return self._serve_model(self._assemble_model(header, self.served.weights))

    def install_model(self, model: Model) -> Model:
        """Serve the weights of `model` without evaluation, for an import or a rollback. Discards any candidate."""
        validate_model_config("the model to install", model.header.model_config, self._model_config)
        if error := find_weights_error(model.weights, self._model_config, base=Weights()):
            raise UsageError(f"the model to install has invalid weights ({error}); export or replay it again")
        header = self._build_next_header(model.weights, model.header.origin)
        header = replace(
            header,
            visit_count=max(model.header.visit_count, header.visit_count),
            min_base_version=header.version,
            installed_version=header.version,
            weights_version=model.header.weights_version or header.version,
        )
        return self._serve_model(self._assemble_model(header, model.weights, changes=[model.weights]))

    def serve_weights(self, weights: Weights, change: Weights, visit_count: int, origin: str) -> Model:
        """Serve `weights`, which include `change` from `visit_count` visits, without evaluation. The hub uses this."""
        header = self._build_next_header(weights, origin)
        header = replace(header, sender_states={}, visit_count=header.visit_count + visit_count)
        return self._serve_model(self._assemble_model(header, weights, changes=[change]))

    def rewrite_models(self, rewrite_model: Callable[[Model], Model]) -> list[Model]:
        """Apply `rewrite_model`, which keeps the version, to the served model and the candidate; return new results."""
        previous_models = self.served, self.candidate
        self.served = rewrite_model(self.served)
        if self._evaluation:
            self._evaluation.candidate = rewrite_model(self._evaluation.candidate)
        pairs = zip((self.served, self.candidate), previous_models, strict=True)
        return [model for model, previous in pairs if model and model is not previous]

    def build_next_model(self, weights: Weights, origin: str) -> Model:
        """Return `weights` as a model with the next version, limited to `max_places` POIs."""
        return self._assemble_model(self._build_next_header(weights, origin), weights)

    def _serve_model(self, model: Model) -> Model:
        self.served, self._evaluation = model, None
        return model

    def _finish_evaluation(self, evaluation: CandidateEvaluation) -> Model:
        if (served_loss := compute_served_loss(evaluation.results)) is not None:
            self.served_loss = served_loss
        if is_significantly_worse(evaluation.results):
            self.outcome_counts[WORSE_CANDIDATE] += 1
            return self.reject_candidate()
        return self._serve_model(evaluation.candidate)

    def _has_quorum(self) -> bool:
        header = self.served.header
        active_senders = {
            sender
            for sender, state in header.sender_states.items()
            if header.version - state.model_version < ACTIVE_ROUND_COUNT
        }
        return len(self._pending_updates) >= self._settings.shards and active_senders <= self._pending_updates.keys()

    def _merge_pending_updates(self) -> Model:
        """Validate, clip, discount and merge the pending updates, and record each sender's outcome."""
        served, version = self.served, self.served.version + 1
        updates, self._pending_updates = dict(sorted(self._pending_updates.items())), {}
        sender_states = {
            sender: state if version - state.model_version <= MAX_STALENESS else replace(state, update_norms=None)
            for sender, state in served.header.sender_states.items()
        }
        norms = {sender: state.update_norms for sender, state in sender_states.items() if state.update_norms}

        outcomes = self._find_invalid_updates(updates)
        valid_updates = {sender: update for sender, update in updates.items() if sender not in outcomes}
        terms, visit_count = [], served.header.visit_count
        for sender, clipped in clip_updates(valid_updates, norms, self._settings.round_visits).items():
            staleness = served.version - updates[sender].header.base_version
            discount = 1 / (1 + staleness / HALF_WEIGHT_STALENESS)
            terms.append((scale_weights(clipped.weights, discount), clipped.visit_count * discount))
            outcomes[sender] = UpdateOutcome.MERGED
            norms[sender] = compute_norms(clipped.weights, clipped.visit_count)
            visit_count += updates[sender].header.visit_count

        for sender, update in updates.items():
            outcome = outcomes.get(sender, UpdateOutcome.TOO_LARGE).value  # No outcome yet: clipping rejected it.
            self.outcome_counts[outcome] += 1
            sender_states[sender] = SenderState(
                sequence=update.header.sequence,
                model_version=version,
                outcome=outcome,
                is_evaluator=update.header.is_evaluator,
                update_norms=norms.get(sender),
            )

        weights = merge_updates(served.weights, terms, self._settings.merge_rule) if terms else served.weights
        header = replace(
            self._build_next_header(weights, "merge"),
            sender_states=sender_states,
            visit_count=visit_count,
            weights_version=version if terms else served.header.weights_version,
        )
        return self._assemble_model(header, weights, changes=[change for change, _ in terms])

    def _find_invalid_updates(self, updates: dict[str, Update]) -> dict[str, UpdateOutcome]:
        """Return the rejection reason of each invalid or stale update."""
        served, errors = self.served, {}
        min_base_version = max(served.header.min_base_version, served.version - MAX_STALENESS)
        accepted_arrays = served.weights  # Later updates must also match the shapes of new arrays in earlier ones.
        for sender, update in updates.items():
            if error := find_update_error(update, self._model_config, accepted_arrays):
                errors[sender] = error
            elif not min_base_version <= update.header.base_version <= served.version:
                errors[sender] = UpdateOutcome.STALE
            else:
                accepted_arrays = update.weights | accepted_arrays
        return errors

    def _build_next_header(self, weights: Weights, origin: str) -> ModelHeader:
        previous, version = self.latest.header, self.latest.version + 1
        # An untrained model is compatible with any settings, so it stores none.
        model_config = self._model_config if Model(weights=weights).is_trained else {}
        # Weights trained independently from scratch cannot be summed, so the first trained model outdates the rest.
        is_first_trained = bool(model_config) and not self.served.is_trained
        return replace(
            previous,
            version=version,
            weights_version=version,
            min_base_version=version if is_first_trained else previous.min_base_version,
            model_config=model_config,
            origin=origin,
        )

    def _assemble_model(self, header: ModelHeader, weights: Weights, changes: Iterable[Weights] = ()) -> Model:
        """Mark the POIs in `changes` as updated, and evict POIs beyond `max_places`."""
        versions = compute_last_updated_versions(weights, self.served.last_updated_versions, changes, header.version)
        model = Model(header=header, weights=weights, last_updated_versions=versions)
        return evict_pois(model, self._settings.max_places)
