"""Compiles or loads the kernels of the serving path, so that no real request waits for that."""

import numpy as np

from trailcast.learners.catalog.statistics import PoiStatistics
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import encode_visit
from trailcast.learners.serving import similarity
from trailcast.learners.serving.query import PoiFilter, Query
from trailcast.learners.timing.evaluation import score_times
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.schema.events import Visit
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.settings import Settings
from trailcast.stream.state.effects import Effects, PredictionRequest
from trailcast.stream.state.users.user import LatestVisit
from trailcast.stream.state.users.visit_log import STAY_END


def warm_up_kernels(settings: Settings) -> None:
    """Run each kind of request on a separate catalog of two synthetic POIs."""
    recommender = Recommender(settings, LiveAccuracy())
    catalog, scorer, keys = recommender.catalog, recommender.scorer, np.array([hash_id("a"), hash_id("b")])
    visitor_count = 4 * settings.privacy.min_visitors
    for poi, key in zip("ab", keys.tolist(), strict=True):
        catalog.set_statistics(0, key, PoiStatistics(poi=poi, visitor_count=visitor_count))
    catalog.register_app_categories(["app"])
    catalog.set_daily_user_counts(0, {0: 2})
    first, second = (encode_visit(key, 0, 0, ["app"]) for key in keys.tolist())
    latest, visit = LatestVisit("", "b", "", 0, 0, ()), Visit("user", "", "b", "", 0, 0)
    request = PredictionRequest("user", latest, first + second, first, visit, STAY_END.pack(1) * 2)
    recommender.build_recommendations([Effects(requests=(request,))])
    for history in (first, b""):
        query = Query(user=1, history=history, at=(0, 0), stay_end=1)
        scorer.rank_query(query, top_k=1, poi_filter=PoiFilter(near=(1.0, 1.0)))
        scorer.rank_pois(query, ["a", "b"], keys, keys, top_k=1)
    scorer.rank_query(Query(user=1, history=first, new_only=True), top_k=1)
    score_times(scorer.model.time_model.predict_times(first, b""), first + second, b"")
    catalog.get_public_mask(keys)
    catalog.get_shared_categories(keys)
    catalog.set_federated_keys(keys)
    similarity.warm_up_kernels(catalog)
