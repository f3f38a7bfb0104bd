import numpy as np

from trailcast.learners.ranking import features
from trailcast.learners.ranking.features import Context, Feature


def test_columns_are_unique_and_contiguous():
    assert sorted(Feature.__members__.values()) == list(range(86))
    assert sorted(Context.__members__.values()) == list(range(36))


def test_scales_match_example_format():
    expected_feature_scales, expected_context_scales = np.full(86, 16), np.full(36, 16)
    fraction_columns = [31, 32, 33, 34, 35, 36, 37, 38, 39, 49, 51, 53, 54, 55, 60, 61, 62, 63, 79, 80, 81, 82, 83, 84]
    expected_feature_scales[fraction_columns] = 512
    expected_feature_scales[[66, 67]] = 30_000
    expected_context_scales[[2, 3, 4, 5, 12, 14, 15, 30]] = 512
    np.testing.assert_array_equal(features.FEATURE_SCALES, expected_feature_scales)
    np.testing.assert_array_equal(features.CONTEXT_SCALES, expected_context_scales)


def test_column_ranges_match_their_members():
    assert features.USER_FEATURES_STOP == Feature.AFTER_APPS_FRACTION + 1
    assert features.MODEL_FEATURES_START == Feature.REVAMP_PROBABILITY
    assert features.TIME_FEATURES_START == Feature.AT_MINUTE
    assert features.TIME_CONTEXT_START == Context.HAS_PREDICTION_TIME
    assert features.STAY_CONTEXT_START == Context.HAS_LEFT == 31
