"""A rate limiter."""

import math


class TokenBucket:
    """Holds up to `capacity` tokens, and gains `refill_rate` per unit of the caller's clock. It starts full.

    One call takes at most `max_fraction` of the available tokens, which spreads a burst over many calls.

    >>> bucket = TokenBucket(refill_rate=1, capacity=100, max_fraction=0.5)
    >>> [bucket.take_tokens(80, now=0.0) for _ in range(3)]
    [50, 25, 12]
    """

    def __init__(self, refill_rate: float, capacity: int, max_fraction: float = 1.0) -> None:
        self._refill_rate = refill_rate
        self._capacity = capacity
        self._max_fraction = max_fraction
        self._spent_until = -math.inf
        """The tokens that accrued up to this time have been taken."""

    def take_tokens(self, requested_count: int, now: float) -> int:
        """Take up to `requested_count` tokens at the monotonic time `now`, and return how many."""
        spent_until = max(self._spent_until, now - self._capacity / self._refill_rate)
        granted_count = min(requested_count, int((now - spent_until) * self._refill_rate * self._max_fraction))
        self._spent_until = spent_until + granted_count / self._refill_rate
        return granted_count
