"""Calendar arithmetic on local time, which is counted from 1970-01-01 in the user's time zone."""

from typing import Any

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86400
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0.
_SATURDAY = 5


def is_weekend(day_index: Any) -> Any:
    """Return whether `day_index`, an integer or an array of days since 1970-01-01, is a Saturday or a Sunday.

    Kernels call a compiled copy of this function, so it must stay within what Numba supports.

    >>> [is_weekend(day_index) for day_index in range(5)]
    [False, False, True, True, False]
    """
    return (day_index + _EPOCH_WEEKDAY) % 7 >= _SATURDAY
