from tests.support.weights import build_weights, create_aggregator, get_poi_values, run_round


def test_least_recently_updated_pois_are_evicted():
    hub = create_aggregator(max_places=3)
    for keys in ([1, 2], [3], [1], [4]):
        run_round(hub, a=build_weights(poi_values=dict.fromkeys(keys, 1)))
    assert get_poi_values(hub.served) == {1: 2, 3: 1, 4: 1}
