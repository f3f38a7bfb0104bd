import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.trails import SMALL_SETTINGS, compute_neighbor_accuracy, generate_clustered_trails
from trailcast.learners.kernels.alignment import allocate_aligned_rows, view_as_simd_rows
from trailcast.learners.location_trails.corpus import Corpus, Trails, sample_systematic
from trailcast.learners.location_trails.kernel import train_trails
from trailcast.learners.location_trails.workspace import allocate_workspace
from trailcast.stream.offline.embed import train_embeddings


def build_trails(poi_lists):
    indices = np.arange(len(poi_lists))
    lengths = np.array([len(pois) for pois in poi_lists])
    return Trails(users=indices % 3 + 1000, weekends=indices % 2 == 1, lengths=lengths, pois=np.concatenate(poi_lists))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 29), min_size=2, max_size=250), st.integers(1, 5))
def test_kernel_step_matches_pairwise_word2vec_gradient(tokens, window):
    learning_rate, negative_count, noise_token = 1e-5, 5, 30
    inputs, outputs = allocate_aligned_rows(31, 32), allocate_aligned_rows(31, 32)
    inputs[:], outputs[:] = np.random.default_rng(0).normal(0, 0.3, (2, 31, 32))
    initial = np.array([inputs, outputs], float)
    expected = np.zeros_like(initial)
    for position, center in enumerate(tokens):
        for other in range(max(position - window, 0), min(position + window + 1, len(tokens))):
            probability = (window - abs(position - other) + 1) / window * (other != position)
            for context, label, count in ((tokens[other], 1, 1), (noise_token, 0, negative_count)):
                step = probability * count * (label - 1 / (1 + np.exp(-initial[0, center] @ initial[1, context])))
                expected[0, center] += step * initial[1, context]
                expected[1, context] += step * initial[0, center]

    train_trails(
        inputs=view_as_simd_rows(inputs),
        outputs=view_as_simd_rows(outputs),
        tokens=np.array(tokens, np.uint32),
        starts=np.array([0, len(tokens)]),
        keep_thresholds=np.full(31, 65535, np.uint16),
        noise_tokens=np.full(64, noise_token, np.uint32),
        workspace=allocate_workspace(
            row_count=31,
            dimension=32,
            window=window,
            negative_count=negative_count,
            max_trail_length=len(tokens),
            negative_weight=1.0,
        ),
        window=window,
        negative_count=negative_count,
        learning_rate=learning_rate,
        seed=1,
    )

    error = (np.array([inputs, outputs]) - initial) / learning_rate - expected
    for table in range(2):
        assert np.linalg.norm(error[table, :noise_token]) < 0.05 * np.linalg.norm(expected[table, :noise_token])
    assert np.linalg.norm(error[1, noise_token]) < 0.05 * np.linalg.norm(expected[1, noise_token])


@pytest.mark.parametrize(
    ("trail_form", "expected_tokens"),
    [("full", [4, 1, 2, 4, 0, 2]), ("poi", [1, 0]), ("poi-user", [4, 1, 4, 0]), ("poi-week", [1, 2, 0, 2])],
)
def test_trail_form_selects_tokens(trail_form, expected_tokens):
    assert Corpus(build_trails([[9, 7]]), trail_form).tokens.tolist() == expected_tokens


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"shards": 4}, {"shards": 2, "threads": 3}])
def test_pois_with_common_visitors_become_neighbors(options):
    assert compute_neighbor_accuracy(train_embeddings(generate_clustered_trails(), SMALL_SETTINGS, **options)) > 0.95


def test_untrained_vectors_have_no_cluster_structure():
    assert compute_neighbor_accuracy(train_embeddings(Trails.create_empty(), SMALL_SETTINGS)) < 0.3


@pytest.mark.parametrize("learning_rate", [0.025, 1000.0])
@pytest.mark.parametrize("shard_count", [1, 3])
@pytest.mark.parametrize("poi_lists", [[[5] * 5000] * 3, [list(range(5000))], [[1]], [[1, 2, 1, 3]] * 500])
def test_degenerate_trails_do_not_diverge(poi_lists, shard_count, learning_rate):
    embedding_settings = replace(SMALL_SETTINGS, embedding_rate=learning_rate, subsample=0)
    model = train_embeddings(build_trails(poi_lists), embedding_settings, shards=shard_count)
    assert max(np.abs(values).max() for _, values in model.tables.values()) < 1000


def test_maximum_window_and_negatives_learn_clusters():
    embedding_settings = replace(SMALL_SETTINGS, window=32, negatives=32, epochs=5)
    trails = Trails.concatenate_batches([generate_clustered_trails(), build_trails([range(200, 500)])])
    assert compute_neighbor_accuracy(train_embeddings(trails, embedding_settings)) > 0.9


def test_seed_determines_vectors():
    first, same_seed, other_seed = (
        train_embeddings(generate_clustered_trails(), SMALL_SETTINGS, seed).tables["poi.vectors"].values
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)


def test_systematic_sample_matches_weights():
    samples = sample_systematic(np.array([0, 1, 3, 0, 6.0]), 1000, np.random.default_rng(0))
    assert len(samples) == 1000
    assert np.abs(np.bincount(samples) - [0, 100, 300, 0, 600]).max() <= 1
