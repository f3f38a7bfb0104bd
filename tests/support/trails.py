"""Synthetic trails with a known cluster structure, for the tests of LocationTrails."""

import numpy as np

from trailcast.learners.location_trails.corpus import Trails
from trailcast.learners.location_trails.tables import get_poi_vectors
from trailcast.learners.settings import EmbeddingSettings

SMALL_SETTINGS = EmbeddingSettings(dimension=24)
CLUSTER_SIZE = 20


def generate_clustered_trails(cluster_count=8, trail_count=4000):
    """Return trails whose users visit only the POIs of their own cluster. A POI's cluster is `key // CLUSTER_SIZE`."""
    rng = np.random.default_rng(0)
    users = rng.integers(CLUSTER_SIZE * cluster_count, size=trail_count)
    lengths = rng.integers(1, 5, trail_count)
    pois = np.repeat(users // CLUSTER_SIZE * CLUSTER_SIZE, lengths) + rng.integers(CLUSTER_SIZE, size=lengths.sum())
    return Trails(users=users + 1000, weekends=rng.random(trail_count) < 0.3, lengths=lengths, pois=pois)


def compute_neighbor_accuracy(model, cluster_count=8):
    """Return the fraction of POIs whose nearest neighbor by cosine similarity is in the same cluster."""
    keys = np.arange(CLUSTER_SIZE * cluster_count)
    vectors = get_poi_vectors(model, keys, SMALL_SETTINGS, 0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    neighbors = (vectors @ vectors.T - 2 * np.eye(len(keys))).argmax(axis=1)
    return np.mean(neighbors // CLUSTER_SIZE == keys // CLUSTER_SIZE)
