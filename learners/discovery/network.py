"""The discovery ranker's network, which gives each unvisited POI its probability of being the next first visit."""

from trailcast.learners.discovery.features import FEATURE_COUNT, Feature, get_column
from trailcast.learners.ranking.examples import ExampleFormat
from trailcast.learners.ranking.features import CONTEXT_COUNT
from trailcast.learners.ranking.features import Feature as RankingFeature
from trailcast.learners.ranking.listwise_network import ListwiseLayout, compute_prior_weights

# The untrained network scores a candidate by the product of (1 + value × scale) ** exponent.
_PRIOR_EXPONENTS = {
    get_column(RankingFeature.VISITORS): 0.3,
    get_column(RankingFeature.GLOBAL_SLOW_DECAYED_VISITS): 0.3,
    get_column(RankingFeature.GLOBAL_AFTER_CURRENT_FRACTION): 0.3,
    get_column(RankingFeature.KM_FROM_CURRENT): -0.6,
    get_column(RankingFeature.IS_OTHER): 2.2,
    get_column(Feature.DENSITY_100_M): 0.2,
    get_column(Feature.AFTER_USER_POIS): 0.1,
}
_PRIOR_WEIGHTS = compute_prior_weights(FEATURE_COUNT, _PRIOR_EXPONENTS)
DISCOVERY_LAYOUT = ListwiseLayout("discovery", _PRIOR_WEIGHTS, CONTEXT_COUNT, widths=(32, 16))
DISCOVERY_EXAMPLES = ExampleFormat(FEATURE_COUNT, _PRIOR_WEIGHTS, top_count=15, sampled_count=24)
