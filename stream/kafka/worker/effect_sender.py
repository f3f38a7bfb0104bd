"""Sending the recommendations and tombstones of applied batches, and buffering their other outputs."""

import time

from trailcast.stream import metrics
from trailcast.stream.kafka.worker.assigned_partition import AssignedPartition
from trailcast.stream.kafka.worker.checkpointer import Checkpointer
from trailcast.stream.schema.corrections import encode_correction
from trailcast.stream.serving.recommender import PredictionResult, Recommender
from trailcast.stream.serving.request_selection import select_latest_requests
from trailcast.stream.serving.token_bucket import TokenBucket
from trailcast.stream.settings import Settings
from trailcast.stream.state.effects import Effects
from trailcast.stream.state.storage.rows import Row

MAX_LAG_SECONDS = 60
"""A fetch of batches older than this yields one recommendation per user, so that the worker catches up."""
MAX_REQUESTS_PER_USER = 128
"""Only this many of a user's last pending requests are ranked, so that one user cannot delay the others."""
EXAMPLES_PER_SECOND, MAX_EXAMPLE_BURST = 200, 20_000
"""Beyond this rate and burst, visits are sampled for examples. The ranking network gains nothing from more."""
EXAMPLE_FRACTION_PER_CALL = 1 / 8
"""The fraction of the available example tokens that one call of the recommender may use.

Examples then cover the whole of a backfill, and come from each call's first requests, whose features are least stale.
"""


def is_lagging(arrival_time: float) -> bool:
    return time.time() - arrival_time > MAX_LAG_SECONDS


class EffectSender:
    """Ranks the requests of several partitions in one call, because each call has a fixed cost."""

    def __init__(self, settings: Settings, checkpointer: Checkpointer, recommender: Recommender | None) -> None:
        self._topic, self._checkpointer = settings.kafka.topic_names.recommendations, checkpointer
        self._recommender = recommender
        self._example_tokens = TokenBucket(EXAMPLES_PER_SECOND, MAX_EXAMPLE_BURST, EXAMPLE_FRACTION_PER_CALL)
        self._call_count = 0

    async def send_effects(self, arrivals: list[tuple[AssignedPartition, float]]) -> None:
        """Take the effects of each partition, whose oldest batch arrived at the given time in epoch seconds."""
        if not arrivals:
            return
        # The first requests yield the examples, so the partitions take turns at being first.
        self._call_count += 1
        start = self._call_count % len(arrivals)
        arrivals = arrivals[start:] + arrivals[:start]
        effects_list = [_take_effects(assigned, arrival_time) for assigned, arrival_time in arrivals]
        results = self._run_predictions(effects_list)
        for (assigned, _), effects, result in zip(arrivals, effects_list, results, strict=True):
            _buffer_outputs(assigned, effects, result)
        for (assigned, arrival_time), effects, result in zip(arrivals, effects_list, results, strict=True):
            records: list[Row] = [(user_id.encode(), None) for user_id in effects.erased_users]
            records += result.records
            await self._checkpointer.send_user_records(self._topic, assigned.partition.index, records)
            if result.records:
                metrics.RECOMMENDATIONS.inc(len(result.records))
                metrics.RECOMMENDATION_DELAY.observe(max(time.time() - arrival_time, 0))

    def _run_predictions(self, effects_list: list[Effects]) -> list[PredictionResult]:
        if not self._recommender:
            return [PredictionResult([], list(effects.training_records)) for effects in effects_list]
        request_count = sum(len(effects.requests) for effects in effects_list)
        max_example_count = self._example_tokens.take_tokens(request_count, time.monotonic())
        return self._recommender.build_recommendations(effects_list, max_example_count=max_example_count)


def _take_effects(assigned: AssignedPartition, arrival_time: float) -> Effects:
    assigned.encode_trails()
    effects, max_per_user = assigned.partition.take_effects(), 1 if is_lagging(arrival_time) else MAX_REQUESTS_PER_USER
    return effects._replace(requests=select_latest_requests(effects.requests, max_per_user))


def _buffer_outputs(assigned: AssignedPartition, effects: Effects, result: PredictionResult) -> None:
    outputs = assigned.pending_outputs
    outputs.training_records += result.training_records
    outputs.rejected += effects.rejected
    outputs.corrections += map(encode_correction, effects.corrections)
    outputs.forwarded += effects.forwarded
    outputs.updated_users.update(effects.erased_users, [request.user for request in effects.requests])
    assigned.needs_compaction |= bool(effects.erased_users)
