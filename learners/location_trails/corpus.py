"""Trails in columnar form, and the token sequence and sampling distributions that the skip-gram derives from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

NOISE_EXPONENT = 0.75
"""word2vec draws negatives in proportion to the token count raised to this power."""
NO_KEYS = np.zeros(0, np.int64)
WEEK_KEYS = np.arange(2)
"""The keys of the two week tokens: 0 for a weekday and 1 for a weekend day."""

_USER_COLUMN, _POI_COLUMN, _WEEK_COLUMN = range(3)
_COLUMNS_BY_TRAIL_FORM = {
    "full": [_USER_COLUMN, _POI_COLUMN, _WEEK_COLUMN],
    "poi": [_POI_COLUMN],
    "poi-user": [_USER_COLUMN, _POI_COLUMN],
    "poi-week": [_POI_COLUMN, _WEEK_COLUMN],
}


@dataclass(frozen=True)
class Trails:
    """A batch of trails as columns.

    Attributes:
        users: The user key of each trail.
        weekends: Whether each trail is on a weekend day.
        lengths: The visit count of each trail.
        pois: The POI keys of all trails, concatenated.
    """

    users: np.ndarray
    weekends: np.ndarray
    lengths: np.ndarray
    pois: np.ndarray

    @classmethod
    def create_empty(cls) -> "Trails":
        return cls(users=NO_KEYS, weekends=np.zeros(0, bool), lengths=np.zeros(0, np.int64), pois=NO_KEYS)

    @classmethod
    def concatenate_batches(cls, batches: list["Trails"]) -> "Trails":
        return cls(
            users=np.concatenate([batch.users for batch in batches]),
            weekends=np.concatenate([batch.weekends for batch in batches]),
            lengths=np.concatenate([batch.lengths for batch in batches]),
            pois=np.concatenate([batch.pois for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.users)

    @cached_property
    def starts(self) -> np.ndarray:
        """The offset of each trail in `pois`, followed by `len(pois)`."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def select_trails(self, indices: np.ndarray) -> "Trails":
        """Return the trails at `indices`, in that order."""
        lengths = self.lengths[indices]
        visit_indices = np.repeat(self.starts[indices] - (np.cumsum(lengths) - lengths), lengths)
        visit_indices += np.arange(len(visit_indices))
        return Trails(
            users=self.users[indices], weekends=self.weekends[indices], lengths=lengths, pois=self.pois[visit_indices]
        )

    def select_last(self, count: int) -> "Trails":
        """Return the last `count` trails."""
        start = len(self) - count
        return Trails(
            users=self.users[start:],
            weekends=self.weekends[start:],
            lengths=self.lengths[start:],
            pois=self.pois[self.starts[start] :],
        )


class Corpus:
    """Trails as token sequences (Algorithm 1 of LocationTrails).

    A token is a row index. The POIs come first, sorted by key, then the two week tokens, then the users.

    Args:
        trails: The trails to tokenize.
        trail_form: Which tokens represent a visit; see `EmbeddingSettings.trail_form`.
        extra_poi_keys: POIs that get a row even if no trail contains them.
    """

    def __init__(self, trails: Trails, trail_form: str, extra_poi_keys: np.ndarray = NO_KEYS) -> None:
        self.poi_keys, poi_rows = np.unique(np.concatenate([extra_poi_keys, trails.pois]), return_inverse=True)
        self.user_keys, user_rows = np.unique(trails.users, return_inverse=True)
        self.week_rows = slice(len(self.poi_keys), len(self.poi_keys) + len(WEEK_KEYS))
        self.first_user_row = self.week_rows.stop
        self.vocabulary_size = self.first_user_row + len(self.user_keys)

        visit_tokens = np.empty((len(trails.pois), 3), np.uint32)
        visit_tokens[:, _USER_COLUMN] = np.repeat(user_rows + self.first_user_row, trails.lengths)
        visit_tokens[:, _POI_COLUMN] = poi_rows[len(extra_poi_keys) :]
        visit_tokens[:, _WEEK_COLUMN] = np.repeat(trails.weekends + self.week_rows.start, trails.lengths)
        columns = _COLUMNS_BY_TRAIL_FORM[trail_form]
        self.tokens = (visit_tokens if trail_form == "full" else visit_tokens[:, columns]).ravel()
        self.starts = trails.starts * len(columns)
        self.token_counts = np.bincount(self.tokens, minlength=self.vocabulary_size)

    def compute_keep_probabilities(self, subsample: float) -> np.ndarray:
        """Return each token's probability of surviving word2vec's subsampling at the frequency `subsample`."""
        if not subsample:
            return np.ones(self.vocabulary_size)
        ratios = self._compute_threshold_ratios(subsample * len(self.tokens))
        return (np.sqrt(ratios) + ratios).clip(max=1)

    def compute_noise_distribution(self) -> np.ndarray:
        """Return each token's probability of being drawn as a negative."""
        weights = self._compute_noise_weights()
        return weights / weights.sum()

    def _compute_threshold_ratios(self, threshold_count: float) -> np.ndarray:
        return max(threshold_count, 1) / self.token_counts.clip(min=1)

    def _compute_noise_weights(self) -> np.ndarray:
        return self.token_counts**NOISE_EXPONENT


def sample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` indices into `weights` in random order. Each occurs within 1 of its expected number of times."""
    cumulative_weights = np.cumsum(weights)
    boundaries = (cumulative_weights / cumulative_weights[-1] * count + rng.random()).astype(np.int64).clip(max=count)
    repeat_counts = np.diff(boundaries, prepend=0)
    return rng.permutation(np.repeat(np.arange(len(weights)), repeat_counts)).astype(np.uint32)
