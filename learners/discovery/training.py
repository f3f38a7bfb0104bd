"""The training task of the discovery ranker, whose examples are first visits to public POIs."""

from functools import partial

from trailcast.learners.discovery.features import SHARED_FEATURE_COUNT, TIME_FEATURE_COUNT
from trailcast.learners.discovery.network import DISCOVERY_EXAMPLES, DISCOVERY_LAYOUT
from trailcast.learners.ranking.listwise_training import ListwiseTask
from trailcast.learners.ranking.training import build_ranking_batch

_TIME_COLUMNS = slice(SHARED_FEATURE_COUNT - TIME_FEATURE_COUNT, SHARED_FEATURE_COUNT)
DISCOVERY_TASK = ListwiseTask(
    DISCOVERY_LAYOUT,
    DISCOVERY_EXAMPLES.dtype,
    partial(build_ranking_batch, DISCOVERY_EXAMPLES, _TIME_COLUMNS),
    pass_count=6,
    buffer_capacity=6000,
    weight_decay=1.0,
)
