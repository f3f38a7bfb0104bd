"""Messages between shards, sites and the aggregator: updates, evaluation results and versioned models.

`msgspec.field(name=...)` gives a field's stored name, which is part of the format and of `trailcast model show`.
"""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

import msgspec
import numpy as np

from trailcast.errors import UsageError
from trailcast.fed_agg.serialization import (
    Arrays,
    MalformedDataError,
    deserialize_arrays,
    extract_section,
    flatten_weights,
    serialize_arrays,
    unflatten_weights,
)
from trailcast.learners.core.weights import Rows, Weights

_LAST_UPDATED_SECTION = "touched"


class UpdateOutcome(StrEnum):
    """Whether an update was merged, or why it was rejected. The values are stored and are metric labels."""

    MERGED = "merged"
    STALE = "stale"
    MALFORMED = "malformed"
    CONFIG_MISMATCH = "settings"
    SHAPE_MISMATCH = "shape"
    NON_FINITE = "non-finite"
    TOO_LARGE = "too-large"


class UpdateHeader(msgspec.Struct, frozen=True):
    """Metadata of an update.

    Attributes:
        sender: Name of the shard or site.
        sequence: The sender's update counter, starting at 1.
        base_version: Version of the model that the update is a difference from.
        visit_count: Number of visits that the update was trained on.
        model_config: The sender's values of the settings that weights depend on.
        is_evaluator: Whether the sender has held-out visits and will evaluate the resulting candidate.
    """

    sender: str
    sequence: int
    base_version: int = msgspec.field(name="base")
    visit_count: int = msgspec.field(name="visits")
    model_config: dict[str, str] = msgspec.field(name="shape")
    is_evaluator: bool = msgspec.field(name="checks", default=True)


@dataclass(frozen=True)
class Update:
    """A sender's weight changes. `read_error` is set, and `weights` is empty, if they could not be read."""

    header: UpdateHeader
    weights: Weights
    read_error: UpdateOutcome | None = None

    def to_bytes(self) -> bytes:
        """Serialize as float16, whose rounding error is far below the noise of one round's training."""
        return serialize_arrays(self.header, flatten_weights(self.weights, np.float16))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = deserialize_arrays(data, "an update", UpdateHeader)
        return cls(header, unflatten_weights(arrays))


class EvaluationResult(msgspec.Struct, frozen=True):
    """Sums over a shard's held-out examples. A loss difference is the candidate's loss minus the served model's."""

    sender: str
    candidate_version: int = msgspec.field(name="candidate")
    example_count: int = msgspec.field(name="examples", default=0)
    loss_difference_sum: float = msgspec.field(name="excess", default=0.0)
    squared_loss_difference_sum: float = msgspec.field(name="excess_squares", default=0.0)
    served_loss_sum: float = msgspec.field(name="served_loss", default=0.0)


class UpdateNorms(msgspec.Struct, frozen=True):
    """The norms of an update's arrays, and the visit count that the update was weighted by."""

    visit_count: int = msgspec.field(name="visits")
    norms: dict[str, float]

    def extrapolate_norm(self, name: str, visit_count: int) -> float:
        """Scale the norm `name` up to `visit_count` visits, assuming that training steps add like a random walk."""
        return self.norms[name] * math.sqrt(max(visit_count / max(self.visit_count, 1), 1))


class SenderState(msgspec.Struct, frozen=True):
    """The last update from one sender that the aggregator processed.

    Attributes:
        sequence: That update's sequence number.
        model_version: Version of the model whose round processed it.
        outcome: An `UpdateOutcome` value. It is typed as a string so that unknown values still decode.
        is_evaluator: Whether the sender evaluates candidates.
        update_norms: Norms of the sender's last merged update, until they are too old to clip other senders by.
    """

    sequence: int
    model_version: int = msgspec.field(name="model")
    outcome: str = UpdateOutcome.MERGED.value
    is_evaluator: bool = msgspec.field(name="checks", default=True)
    update_norms: UpdateNorms | None = msgspec.field(name="sizes", default=None)


class ModelHeader(msgspec.Struct, frozen=True):
    """Metadata of a model.

    Attributes:
        version: The model number. Version 0 is the untrained model.
        model_config: Values of the settings that the weights depend on; empty for an untrained model.
        sender_states: The last processed update of each sender.
        visit_count: Total number of visits that the model was trained on.
        min_base_version: Updates based on an earlier version are stale, because this version replaced the weights.
        installed_version: Version of the last import or rollback.
        weights_version: The first version that had exactly these weights.
        origin: How the model was produced. For display only.
    """

    version: int = msgspec.field(name="number", default=0)
    model_config: dict[str, str] = msgspec.field(name="shape", default_factory=dict)
    sender_states: dict[str, SenderState] = msgspec.field(name="merged", default_factory=dict)
    visit_count: int = msgspec.field(name="visits", default=0)
    min_base_version: int = msgspec.field(name="since", default=0)
    installed_version: int = msgspec.field(name="installed", default=0)
    weights_version: int = msgspec.field(name="weights_of", default=0)
    origin: str = "untrained"

    @property
    def is_merge_result(self) -> bool:
        """Whether a round of updates produced this version, rather than a rejection, an install or the hub."""
        return any(state.model_version == self.version for state in self.sender_states.values())

    def get_last_sequence(self, sender: str) -> int:
        """Return the sequence number of the last processed update from `sender`, or 0 if there is none."""
        return self.sender_states[sender].sequence if sender in self.sender_states else 0

    def get_rejected_updates(self) -> dict[str, SenderState]:
        """Return the state of each sender whose update was rejected in the round that produced this version."""
        return {
            sender: state
            for sender, state in self.sender_states.items()
            if state.model_version == self.version and state.outcome != UpdateOutcome.MERGED
        }


def validate_model_config(source_name: str, actual_config: dict[str, str], expected_config: dict[str, str]) -> None:
    """Raise `UsageError` if a setting stored with `source_name` differs from the configured `expected_config`."""
    for name, actual in actual_config.items():
        if (expected := expected_config.get(name)) != actual:
            flag = "--" + name.replace("_", "-")
            raise UsageError(
                f"{source_name} was created with {flag} {actual!r}, not {expected!r}; "
                f"restore {flag}, or start a new service under another --prefix"
            )


def _create_empty_versions() -> Rows:
    return Rows(keys=np.zeros(0, np.int64), values=np.zeros(0, np.int64))


@dataclass(frozen=True)
class Model:
    """A versioned set of weights. `last_updated_versions` maps each POI key to the last version that changed it."""

    header: ModelHeader = field(default_factory=ModelHeader)
    weights: Weights = field(default_factory=Weights)
    last_updated_versions: Rows = field(default_factory=_create_empty_versions)

    @property
    def version(self) -> int:
        return self.header.version

    @property
    def is_trained(self) -> bool:
        return bool(self.weights.dense or self.weights.tables or self.weights.overwrite_tables)

    def to_arrays(self) -> Arrays:
        return flatten_weights(self.weights) | {
            f"{_LAST_UPDATED_SECTION}/keys": self.last_updated_versions.keys,
            f"{_LAST_UPDATED_SECTION}/values": self.last_updated_versions.values,
        }

    def to_bytes(self) -> bytes:
        return serialize_arrays(self.header, self.to_arrays())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls.from_arrays(*deserialize_arrays(data, "a model", ModelHeader))

    @classmethod
    def from_arrays(cls, header: ModelHeader, arrays: Arrays) -> Self:
        versions = extract_section(arrays, _LAST_UPDATED_SECTION)
        if versions.keys() != {"keys", "values"}:
            raise MalformedDataError(
                f"a model cannot be read: section {_LAST_UPDATED_SECTION!r} must hold the tensors 'keys' and 'values'"
            )
        return cls(header, unflatten_weights(arrays), Rows(keys=versions["keys"], values=versions["values"]))
