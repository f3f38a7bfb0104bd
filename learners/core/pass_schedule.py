"""How the number of training passes over each new record falls as a shard trains on more records."""

from typing import NamedTuple

_MIN_PASS_FACTOR = 0.2


class PassSchedule(NamedTuple):
    """A new model is far from its optimum and needs extra passes. A converged one only has to follow drift.

    Attributes:
        extra_factor: The multiple of the configured passes that a new shard adds.
        warm_up_count: The number of trained records at which that addition has halved.
        converged_count: Beyond this many, the passes fall in inverse proportion, down to `_MIN_PASS_FACTOR`.

    >>> schedule = PassSchedule(extra_factor=1, warm_up_count=100, converged_count=900)
    >>> [round(schedule.compute_pass_factor(count), 2) for count in (0, 100, 900, 1800, 10**6)]
    [2.0, 1.5, 1.1, 0.53, 0.2]
    """

    extra_factor: float
    warm_up_count: int
    converged_count: int

    def compute_warm_up_fraction(self, trained_count: int) -> float:
        """Return a value that falls from 1 towards 0, and is 0.5 at `warm_up_count`."""
        return self.warm_up_count / (self.warm_up_count + trained_count)

    def compute_pass_factor(self, trained_count: int) -> float:
        """Return the multiple of the configured passes for a shard that has trained on `trained_count` records."""
        decay = max(self.converged_count / max(trained_count, self.converged_count), _MIN_PASS_FACTOR)
        return decay * (1 + self.extra_factor * self.compute_warm_up_fraction(trained_count))
