"""Skip-gram training on one corpus: load the rows from a model, train them, and return the difference."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from operator import length_hint
from typing import NamedTuple

import numpy as np

from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.kernels.alignment import allocate_aligned_rows, view_as_simd_rows
from trailcast.learners.location_trails import kernel
from trailcast.learners.location_trails.corpus import NO_KEYS, WEEK_KEYS, Corpus, sample_systematic
from trailcast.learners.location_trails.tables import (
    POI_CONTEXTS,
    POI_VECTORS,
    WEEK_CONTEXTS,
    WEEK_VECTORS,
    generate_initial_rows,
    get_model_rows,
)
from trailcast.learners.location_trails.workspace import Workspace, allocate_workspace
from trailcast.learners.settings import EmbeddingSettings

REPLICATED_ROW_COUNT = 8192
"""Threads that write to the same rows spend their time on cache-line transfers. Each thread therefore trains its own
replica of the rows of this many of the most frequent tokens, and the replicas are merged after each sync interval."""
_MAX_SYNC_INTERVAL_SLICES = 4


class _ThreadData(NamedTuple):
    """One thread's kernel arguments, with tokens mapped to the rows of its replica."""

    tokens: np.ndarray
    starts: np.ndarray
    keep_thresholds: np.ndarray
    noise_tokens: np.ndarray
    workspace: Workspace


class _EpochSlice(NamedTuple):
    learning_rate: float
    slice_index: int


class SkipGram:
    """A skip-gram that holds rows only for the tokens of `corpus`, so its cost is independent of the catalog size.

    Attributes:
        user_keys: The sorted keys of the users in `corpus`.
        user_rows: A writable view of shape `(len(user_keys), 2, dimension)`, with each user's input and context vector.
            No update contains them.
    """

    def __init__(
        self, corpus: Corpus, model: Weights, settings: EmbeddingSettings, seed: int, thread_count: int = 1
    ) -> None:
        self._corpus = corpus
        self._model = model
        self._settings = settings
        self._seed = seed
        self._thread_count = thread_count
        self._slices_per_epoch = max(2 * thread_count - 3, 1)  # More replicas need more frequent merges.
        self._replicated_rows = (
            np.sort(np.argsort(-corpus.token_counts)[:REPLICATED_ROW_COUNT]) if thread_count > 1 else NO_KEYS
        )
        self._replica_starts = corpus.vocabulary_size + len(self._replicated_rows) * np.arange(thread_count)
        self._row_count = corpus.vocabulary_size + len(self._replicated_rows) * thread_count

        storage = allocate_aligned_rows(2 * self._row_count, settings.dimension).reshape(2, self._row_count, -1)
        self._inputs, self._outputs = map(view_as_simd_rows, storage)
        vectors = storage[:, : corpus.vocabulary_size, : settings.dimension]
        input_vectors, context_vectors = vectors
        self._model_tables = {
            POI_VECTORS: Rows(corpus.poi_keys, input_vectors[: len(corpus.poi_keys)]),
            POI_CONTEXTS: Rows(corpus.poi_keys, context_vectors[: len(corpus.poi_keys)]),
            WEEK_VECTORS: Rows(WEEK_KEYS, input_vectors[corpus.week_rows]),
            WEEK_CONTEXTS: Rows(WEEK_KEYS, context_vectors[corpus.week_rows]),
        }
        for table_name, (keys, values) in self._model_tables.items():
            values[:] = get_model_rows(model, table_name, keys, settings.dimension, seed)
        self.user_keys = corpus.user_keys
        self.user_rows = vectors[:, corpus.first_user_row :].swapaxes(0, 1)
        self.user_rows[:, 0] = generate_initial_rows(corpus.user_keys, settings.dimension, seed)

        self._keep_probabilities = corpus.compute_keep_probabilities(settings.subsample)
        self._noise_distribution = corpus.compute_noise_distribution()
        self._negative_weight = 1.0

    def train_epochs(self, learning_rates: Iterable[float], rng: np.random.Generator) -> int:
        """Train one epoch at each learning rate. Return the number of pairs scored, including negatives."""
        thread_indices, thread_rngs = range(self._thread_count), rng.spawn(self._thread_count)
        epoch_count = length_hint(learning_rates, self._settings.epochs)
        scored_count = 0
        with ThreadPoolExecutor(self._thread_count) as pool:
            map_threads = pool.map if self._thread_count > 1 else map
            thread_data = list(map_threads(self._prepare_thread, thread_indices, repeat(epoch_count), thread_rngs))
            for interval in self._generate_sync_intervals(learning_rates):
                totals = map_threads(self._train_interval, thread_indices, thread_data, repeat(interval), thread_rngs)
                learning_rate_sum, product_count = np.sum(list(totals), axis=0)
                scored_count += int(product_count)
                if self._thread_count > 1:
                    list(pool.map(self._merge_replicas, thread_indices))
                self._finish_interval(learning_rate_sum, rng)
        return scored_count

    def compute_update(self) -> Weights:
        """Return the difference from the model of each POI row and week row that training changed."""
        tables = {}
        for table_name, (keys, values) in self._model_tables.items():
            delta = get_model_rows(self._model, table_name, keys, self._settings.dimension, self._seed)
            np.subtract(values, delta, out=delta)
            if (is_changed := delta.any(axis=1)).any():
                tables[table_name] = (
                    Rows(keys, delta) if is_changed.all() else Rows(keys[is_changed], delta[is_changed])
                )
        return Weights(tables=tables)

    def _prepare_thread(self, thread_index: int, epoch_count: int, rng: np.random.Generator) -> _ThreadData:
        corpus, settings = self._corpus, self._settings
        start, stop = _get_slice_bounds(len(corpus.starts) - 1, thread_index, self._thread_count)
        starts = corpus.starts[start : stop + 1] - corpus.starts[start]
        tokens = corpus.tokens[corpus.starts[start] : corpus.starts[stop]]
        # All epochs reuse the noise tokens, so there must be enough to represent each rare token in proportion.
        noise_count = max(len(starts), min(epoch_count, 10) * 4 * corpus.vocabulary_size, 256)
        noise_tokens = sample_systematic(self._noise_distribution, noise_count, rng)
        row_by_token = np.arange(corpus.vocabulary_size, dtype=np.uint32)
        row_by_token[self._replicated_rows] = self._replica_starts[thread_index] + np.arange(len(self._replicated_rows))
        keep_thresholds = np.zeros(self._row_count, np.uint16)
        keep_thresholds[row_by_token] = self._keep_probabilities * 65535
        return _ThreadData(
            tokens=row_by_token[tokens],
            starts=starts,
            keep_thresholds=keep_thresholds,
            noise_tokens=row_by_token[noise_tokens],
            workspace=allocate_workspace(
                row_count=self._row_count,
                dimension=settings.dimension,
                window=settings.window,
                negative_count=settings.negatives,
                max_trail_length=int(np.diff(starts).max(initial=0)),
                negative_weight=self._negative_weight,
            ),
        )

    def _generate_sync_intervals(self, learning_rates: Iterable[float]) -> Iterator[list[_EpochSlice]]:
        """Yield the epoch slices between two merges: one in the early epochs, when vectors change fast, then more."""
        slices = (_EpochSlice(rate, index) for rate in learning_rates for index in range(self._slices_per_epoch))
        max_length = _MAX_SYNC_INTERVAL_SLICES if self._thread_count > 1 else 1
        finished_count = 0
        while interval := list(islice(slices, min(max(finished_count // (2 * self._slices_per_epoch), 1), max_length))):
            yield interval
            finished_count += len(interval)

    def _train_interval(
        self, thread_index: int, data: _ThreadData, interval: list[_EpochSlice], rng: np.random.Generator
    ) -> tuple[float, int]:
        """Return the learning rate summed over all positive pairs, and the number of pairs scored."""
        if self._thread_count > 1:
            for table in (self._inputs, self._outputs):
                kernel.copy_rows(table, self._replicated_rows, self._replica_starts[thread_index])
        learning_rate_sum, scored_count = 0.0, 0
        for learning_rate, slice_index in interval:
            start, stop = _get_slice_bounds(len(data.starts) - 1, slice_index, self._slices_per_epoch)
            pair_weight_sum, product_count = kernel.train_trails(
                inputs=self._inputs,
                outputs=self._outputs,
                tokens=data.tokens,
                starts=data.starts[start : stop + 1],
                keep_thresholds=data.keep_thresholds,
                noise_tokens=data.noise_tokens,
                workspace=data.workspace,
                window=self._settings.window,
                negative_count=self._settings.negatives,
                learning_rate=float(learning_rate),
                seed=rng.integers(2**62),
            )
            learning_rate_sum += pair_weight_sum * learning_rate
            scored_count += product_count
        return learning_rate_sum, scored_count

    def _merge_replicas(self, thread_index: int) -> None:
        start, stop = _get_slice_bounds(len(self._replicated_rows), thread_index, self._thread_count)
        for table in (self._inputs, self._outputs):
            kernel.merge_replicas(table, self._replicated_rows[start:stop], self._replica_starts + start)

    def _finish_interval(self, learning_rate_sum: float, rng: np.random.Generator) -> None:
        """A hook for subclasses, called after each sync interval once the replicas are merged."""


def _get_slice_bounds(item_count: int, slice_index: int, slice_count: int) -> tuple[int, int]:
    """Return the start and stop of one of `slice_count` nearly equal slices of `item_count` items."""
    return item_count * slice_index // slice_count, item_count * (slice_index + 1) // slice_count
