import numpy as np

from tests.support.weights import build_table, build_update, create_aggregator, get_poi_values, run_round
from trailcast.fed_agg.erasure import collect_row_keys, erase_unreferenced_rows
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import CategoryStatistics, PoiStatistics
from trailcast.learners.core.keys import hash_category
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.settings import PrivacySettings

VISITED_POI, ERASED_POI, IMPORTED_POI = 1, 2, 3


def test_rows_leave_served_model_and_candidate_with_their_last_user():
    catalog, aggregator = Catalog(PrivacySettings()), create_aggregator()
    for key, name in ((VISITED_POI, "Maps"), (ERASED_POI, "Support group")):
        catalog.set_statistics(0, key, PoiStatistics(f"p{key}", visitor_count=1))
        catalog.set_category_statistics(0, key, CategoryStatistics(name, app_user_count=1))
    categories = Rows(np.array(sorted(map(hash_category, ("Maps", "Support group")))), np.ones((2, 48), np.float32))
    weights = Weights(
        tables={
            "poi.vectors": build_table(dict.fromkeys((VISITED_POI, ERASED_POI, IMPORTED_POI), 1)),
            "week.vectors": build_table({0: 1, 1: 1}),
            "revamp.app_categories": categories,
        },
        overwrite_tables={"initiator.app_categories": categories},
    )
    run_round(aggregator, a=weights)
    aggregator.submit_update(build_update(aggregator, "a", weights, is_evaluator=True), 0)
    aggregator.advance_round(0, force=True)

    def erase_rows():
        return aggregator.rewrite_models(
            lambda model: erase_unreferenced_rows(model, catalog, np.array([IMPORTED_POI]))
        )

    assert erase_rows() == []
    catalog.set_statistics(0, ERASED_POI, None)
    catalog.set_category_statistics(0, ERASED_POI, None)
    assert [model.version for model in erase_rows()] == [1, 2]
    for model in (aggregator.served, aggregator.candidate):
        assert collect_row_keys(model.weights).tolist() == [VISITED_POI, IMPORTED_POI, hash_category("Maps")]
        assert model.last_updated_versions.keys.tolist() == [*get_poi_values(model)] == [VISITED_POI, IMPORTED_POI]
        assert len(model.weights.tables["week.vectors"].keys) == 2
