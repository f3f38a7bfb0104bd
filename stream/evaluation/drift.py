"""Drift detection: the hit rate falls significantly below the rate that the model's own scores predict.

Raw accuracy varies with the hour, the weekday and the fraction of new users. The scores account for those, so the
gap between actual and expected hit rate is stationary. It also needs no baseline period, which a restart would lose.
"""

import math

DRIFT_HIT_RATIO = 0.6
"""The alternative hypothesis: the hit rate is this fraction of the expected one."""
EVIDENCE_THRESHOLD = 22.0
"""The log-likelihood ratio at which that hypothesis is accepted."""
MIN_DURATION_SECONDS = 3 * 3600
"""Event time that a deficit must last before it raises an alarm."""
COOLDOWN_SECONDS = 3 * 86_400
"""Event time without a sustained deficit that must pass before the next alarm."""
MIN_STABLE_SECONDS = 9 * 3600
"""Event time without evidence of drift that enables alarms."""
_STABLE_EVIDENCE = EVIDENCE_THRESHOLD / 3
"""In that time, the evidence of drift stays below this value, and the total evidence against it exceeds it."""
_MAX_EXPECTED_HIT_RATE = 0.95
"""Bounds the evidence of a single miss."""
_MAX_EVIDENCE = 2 * EVIDENCE_THRESHOLD
"""Bounds the number of outcomes that it takes to end a deficit, whatever the traffic."""


class DriftDetector:
    """Counts drift alarms, using a CUSUM test (Page, 1954) of the outcomes' log-likelihood ratios.

    The test has no window to size, so it adapts to the traffic: it needs a few hundred outcomes of a large deficit, or
    more of a smaller one. Alarms are disabled until the hit rate has been as expected for a while, because
    an untrained model is overconfident.

    >>> detector = DriftDetector()
    >>> for minute in range(3000):
    ...     is_hit = minute % 10 < (8 if minute < 2000 else 3)
    ...     detector.record_outcome(is_hit, expected_hit_rate=0.8, timestamp_seconds=60 * minute)
    >>> detector.alarm_count
    1
    """

    def __init__(self) -> None:
        self.alarm_count = 0
        self._evidence = self._stable_evidence = 0.0
        self._is_enabled = False
        self._stream_time = self._deficit_start_time = self._stable_start_time = self._cooldown_end_time = 0

    def record_outcome(self, is_hit: bool, expected_hit_rate: float, timestamp_seconds: int) -> None:
        """Record one scored recommendation.

        Args:
            is_hit: Whether the user's next visit was to a recommended POI.
            expected_hit_rate: The sum of the recommended POIs' scores.
            timestamp_seconds: The event time of that visit.
        """
        # This runs for every visit, and a call of `min` or `max` costs as much as the rest of its line.
        now = self._stream_time = timestamp_seconds if timestamp_seconds > self._stream_time else self._stream_time
        rate = expected_hit_rate if expected_hit_rate < _MAX_EXPECTED_HIT_RATE else _MAX_EXPECTED_HIT_RATE
        evidence = math.log(DRIFT_HIT_RATIO if is_hit else (1 - DRIFT_HIT_RATIO * rate) / (1 - rate))
        if not self._evidence:
            self._deficit_start_time = now
        total = self._evidence + evidence
        self._evidence = 0.0 if total < 0 else total if total < _MAX_EVIDENCE else _MAX_EVIDENCE
        if self._evidence > _STABLE_EVIDENCE or not self._stable_evidence:
            self._stable_evidence, self._stable_start_time = 0.0, now
        self._stable_evidence -= evidence
        if self._stable_evidence >= _STABLE_EVIDENCE and now >= self._stable_start_time + MIN_STABLE_SECONDS:
            self._is_enabled |= now >= self._cooldown_end_time
        is_sustained = self._evidence >= EVIDENCE_THRESHOLD and now >= self._deficit_start_time + MIN_DURATION_SECONDS
        if is_sustained and (self._is_enabled or self.alarm_count):
            self.alarm_count += self._is_enabled
            self._is_enabled = False
            self._cooldown_end_time = now + COOLDOWN_SECONDS
