"""Training examples of a ranker: a sample of the candidates' features as served, and the visited candidate."""

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.kernels.top_k import fill_top_k
from trailcast.learners.ranking.features import CONTEXT_COUNT, FEATURE_COUNT, STAY_CONTEXT_START, TIME_FEATURES_START
from trailcast.learners.ranking.network import PRIOR_WEIGHTS

EXAMPLE_FORMAT_VERSION = 2
_HEADER_BYTES = 4


@compile_kernel
def select_sample(
    codes: np.ndarray, prior_weights: np.ndarray, top_count: int, sampled_count: int, target_index: int, seed: int
) -> np.ndarray:
    """Return the indices of the `top_count` best candidates under `prior_weights`, then of `sampled_count` others."""
    candidate_count = len(codes) - 1
    scores, indices = np.empty(candidate_count, np.float32), np.empty(top_count + sampled_count, np.int64)
    for candidate in range(candidate_count):
        scores[candidate] = 1e4
    for column in range(len(prior_weights)):
        for candidate in range(candidate_count if prior_weights[column] else 0):
            scores[candidate] += prior_weights[column] * codes[candidate, column]
    top_count = fill_top_k(scores, indices[:top_count])
    for candidate in range(candidate_count):
        seed = (seed * 6364136223846793005 + 1442695040888963407) & 0x7FFFFFFFFFFFFFFF
        scores[candidate] = 2.0**24 if candidate == target_index else 1 + (seed >> 40)
    for candidate in indices[:top_count]:
        scores[candidate] = 0
    return indices[: top_count + fill_top_k(scores, indices[top_count : top_count + sampled_count])]


class ExampleFormat:
    """The stored form of one ranker's examples.

    Row 0 of an example's `codes` represents all other POIs. The `top_count` best candidates under `prior_weights`,
    which may omit the last columns, follow, and then `sampled_count` sampled ones.
    """

    def __init__(self, feature_count: int, prior_weights: np.ndarray, top_count: int, sampled_count: int) -> None:
        self.prior_weights, self.top_count, self.sampled_count = prior_weights, top_count, sampled_count
        self.dtype = np.dtype(
            [
                ("format", "u1"),
                ("size", "u1"),  # The number of rows of `codes` in use.
                ("target", "u1"),  # The row of the visited POI.
                ("unlikely", "u1"),  # The number of candidates below the top, from which the sample was drawn.
                ("context", "u1", CONTEXT_COUNT),
                ("codes", "u1", (1 + top_count + sampled_count, feature_count)),
            ]
        )

    def sample_candidates(self, codes: np.ndarray, target_index: int, seed: int) -> np.ndarray:
        """Return the indices of the candidates that an example keeps, including `target_index` unless it is -1.

        Those below the top are sampled uniformly, with the target as one of the sample, so that upweighting them
        leaves the softmax unbiased (McFadden, 1978).
        """
        counts = self.top_count, self.sampled_count
        return select_sample(codes, self.prior_weights, *counts, target_index, seed & (2**63 - 1))

    def encode_example(self, codes: np.ndarray, context: np.ndarray, target_index: int, candidate_count: int) -> bytes:
        """Encode one `dtype` record from `codes`, the rows that were kept of `candidate_count` candidates.

        The last row of `codes`, and a `target_index` of -1, represent all other POIs.
        """
        unlikely_count = min(max(candidate_count - self.top_count, 0), 255)
        header = bytes((EXAMPLE_FORMAT_VERSION, len(codes), target_index + 1, unlikely_count))
        record = header + context.tobytes() + codes[-1].tobytes() + codes[:-1].tobytes()
        return record.ljust(self.dtype.itemsize, b"\0")


RANKING_EXAMPLES = ExampleFormat(FEATURE_COUNT, PRIOR_WEIGHTS[:TIME_FEATURES_START], top_count=13, sampled_count=10)
EXAMPLE_DTYPE = RANKING_EXAMPLES.dtype
_STAY_COLUMN_COUNT = CONTEXT_COUNT - STAY_CONTEXT_START
_VERSION_1_BYTES = EXAMPLE_DTYPE.itemsize - _STAY_COLUMN_COUNT


def upgrade_examples(data: bytes) -> bytes:
    """Convert concatenated ranking examples of version 1, which have no stay columns. Others are unchanged.

    >>> upgraded = upgrade_examples(b"\\1" * _VERSION_1_BYTES)
    >>> np.frombuffer(upgraded, EXAMPLE_DTYPE)["context"][0, STAY_CONTEXT_START - 1 :].tolist()
    [1, 0, 0, 0, 0, 0]
    """
    if data[:1] != b"\1" or len(data) % _VERSION_1_BYTES:
        return data
    records = np.frombuffer(data, np.uint8).reshape(-1, _VERSION_1_BYTES)
    upgraded = np.insert(records, [_HEADER_BYTES + STAY_CONTEXT_START] * _STAY_COLUMN_COUNT, 0, axis=1)
    upgraded[:, 0] = EXAMPLE_FORMAT_VERSION
    return upgraded.tobytes()
