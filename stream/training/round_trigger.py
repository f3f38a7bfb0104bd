"""The rule that starts a training round, shared by the learner and by replay."""

from collections.abc import Sequence
from dataclasses import dataclass

from trailcast.fed_agg.settings import RoundSettings
from trailcast.stream.schema.training_records import RankingExample, TrainingRecord, count_visits


@dataclass
class PendingCounts:
    """The visits that no round has trained on. Each arrives as a ranking example at once, and in a trail later.

    Counting only trails would delay the first round until the first day has closed.
    """

    trail_visit_count: int = 0
    example_count: int = 0

    @property
    def visit_count(self) -> int:
        return max(self.trail_visit_count, self.example_count)

    def add_records(self, records: Sequence[TrainingRecord]) -> None:
        self.trail_visit_count += count_visits(records)
        self.example_count += [*map(type, records)].count(RankingExample)


@dataclass(frozen=True)
class RoundTrigger:
    """A round is due when one buffer holds its fraction of the round size, or has waited past `round_deadline`.

    A learner has one buffer per shard, so its `buffer_count` is `settings.shards`. A replay buffers all shards'
    records together and has no wall clock, so its `buffer_count` is 1 and it never reaches the deadline.

    >>> trigger = RoundTrigger(RoundSettings(), buffer_count=4)
    >>> trigger.is_round_due(49, trained_visit_count=0), trigger.is_round_due(50, trained_visit_count=0)
    (False, True)
    """

    settings: RoundSettings
    buffer_count: int = 1

    def compute_visit_quota(self, trained_visit_count: int) -> int:
        """Return the visits per buffer that start a round of a model trained on `trained_visit_count` visits."""
        return max(self.settings.compute_round_size(trained_visit_count) // self.buffer_count, 1)

    def is_round_due(self, pending_visit_count: int, trained_visit_count: int, wait_seconds: float = 0.0) -> bool:
        """Return whether a buffer starts a round. `wait_seconds` is the age of its oldest pending visit."""
        if pending_visit_count >= self.compute_visit_quota(trained_visit_count):
            return True
        return pending_visit_count > 0 and wait_seconds > self.settings.round_deadline
