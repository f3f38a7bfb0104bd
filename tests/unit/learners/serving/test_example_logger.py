from tests.support.synthetic_data import SyntheticDataset
from trailcast.learners.core.visit_records import encode_visit
from trailcast.learners.serving import example_logger

FIRST_VISIT, SECOND_VISIT = encode_visit(1, 0, 0), encode_visit(2, 1000, 0)
SERVED = FIRST_VISIT, b"", b"", b""


def test_cached_features_apply_only_to_their_last_visit():
    logger = SyntheticDataset().scorer.example_logger
    logger.store_features([1], [SERVED])
    assert logger.get_features(1, FIRST_VISIT) is SERVED
    assert logger.get_features(1, FIRST_VISIT + SECOND_VISIT) is None
    logger.discard_features(1)
    assert logger.get_features(1, FIRST_VISIT) is None


def test_replacing_features_keeps_eviction_order(monkeypatch):
    monkeypatch.setattr(example_logger, "MAX_CACHED_USER_COUNT", 2)
    logger = SyntheticDataset().scorer.example_logger
    logger.store_features([1, 2, 1, 3], [SERVED] * 4)
    assert [user_key for user_key in (1, 2, 3) if logger.get_features(user_key, FIRST_VISIT)] == [2, 3]
