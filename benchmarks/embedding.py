"""Training speed of the skip-gram beside gensim's, with the same settings, in one run.

Both clocks leave out the vocabulary's scan and the initial vectors. The last column adds them to ours.
"""

import time
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.embedding_command import create_city_parser, open_city_file
from benchmarks.embedding_gensim import train_word2vec
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.corpus import Corpus, Trails
from trailcast.learners.location_trails.skipgram import SkipGram
from trailcast.learners.settings import EmbeddingSettings
from trailcast.stream.files import read_visits
from trailcast.stream.offline.embed import build_trails, generate_learning_rates, train_embeddings
from trailcast.stream.settings.input import InputSettings

REPEAT_COUNT = 5


def simulate_columbus_trails() -> Trails:
    """Simulated trails with the counts of the paper's Table I. Each user has 60 places, with Zipf's frequencies."""
    users, poi_count, trails, pois_per_user = 3586, 41_630, 159_860, 60
    random = np.random.default_rng(0)
    user, lengths = random.integers(users, size=trails), 1 + random.poisson(3.6, trails)
    frequent_pois = random.integers(poi_count, size=users * pois_per_user)
    ranks = random.choice(pois_per_user, lengths.sum(), p=(zipf := 1 / np.arange(1, pois_per_user + 1)) / zipf.sum())
    pois = frequent_pois[np.repeat(user, lengths) * pois_per_user + ranks]
    pois[random.choice(len(pois), poi_count, replace=False)] = np.arange(poi_count)  # so that every place is visited
    return Trails(user, random.random(trails) < 2 / 7, lengths, pois)


def generate_sentences(trails: Trails) -> Iterator[str]:
    """The same trails for gensim, with short tokens, which it reads fastest."""
    corpus = Corpus(trails, "full")
    return (" ".join(map(str, tokens.tolist())) for tokens in np.split(corpus.tokens, corpus.starts[1:-1]))


def time_training(trails: Trails, settings: EmbeddingSettings, threads: int) -> tuple[float, int]:
    """Seconds, and the pairs scored."""
    random = np.random.default_rng(0)
    corpus = Corpus(trails.select_trails(random.permutation(len(trails))), settings.trail_form)
    skipgram = SkipGram(corpus, Weights(), settings, 0, threads)
    start = time.perf_counter()
    pairs = skipgram.train_epochs(generate_learning_rates(settings), random)
    return time.perf_counter() - start, pairs


def measure_peak_gflops() -> float:
    """What BLAS reaches on one core, on a large float32 matrix product."""
    matrix, seconds = np.ones((2048, 2048), np.float32), []
    for _ in range(REPEAT_COUNT):
        start = time.perf_counter()
        _ = matrix @ matrix.copy()
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(seconds) / 1e9


def measure_table_row(name: str, trails: Trails, epochs: int) -> str:
    settings = EmbeddingSettings(epochs=epochs)
    train_embeddings(trails.select_last(10), settings, threads=2)  # compiles, on a first start
    gensim = train_word2vec(generate_sentences(trails), epochs=epochs)[1]
    runs = [(*time_training(trails, settings, 1), time_training(trails, settings, 2)[0]) for _ in range(REPEAT_COUNT)]
    one, pairs, two = np.median(runs, axis=0)
    start = time.perf_counter()
    train_embeddings(trails, settings)
    total_seconds = time.perf_counter() - start
    gflops = pairs * 6 * settings.dimension / one / 1e9  # a dot product and two scaled additions
    return (
        f"| {name} | {epochs} | {gensim:.2f} s | {one:.3f} s | {gensim / one:.1f}× | {two:.3f} s | {one / two:.2f}× "
        f"| {gflops:.0f} | {total_seconds:.3f} s |"
    )


def main() -> None:
    with open_city_file(create_city_parser(__doc__).parse_args()) as (name, path):
        trails = build_trails(read_visits([path], InputSettings()))
    print(
        "| Trails | Epochs | gensim | 1 thread | Over gensim | 2 threads | Over 1 | GFLOP/s | 1 thread, with set-up |"
    )
    print("|---" * 9 + "|")
    with threadpool_limits(1):
        print(measure_table_row(name, trails, 20), flush=True)
        print(measure_table_row("Columbus shape, simulated", simulate_columbus_trails(), 5))
        blas = threadpool_info()[0].get("architecture", "default")
        print(f"\nOne core's matrix product, with BLAS's {blas} kernels: {measure_peak_gflops():.0f} GFLOP/s")


if __name__ == "__main__":
    main()
