"""The scripts that `trailcast embed` is measured against: LocationTrails and DeepWalk, both on gensim.

    python -m benchmarks.embedding_gensim trails|deepwalk VISITS.csv.gz OUT.txt

It takes gensim's fastest input path, a corpus file, and imports nothing of Trailcast.
"""

import csv
import gzip
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date
from pathlib import Path

from gensim.models import KeyedVectors, Word2Vec

SETTINGS = {"vector_size": 128, "window": 5, "negative": 5, "sample": 1e-3, "alpha": 0.025, "epochs": 20}
WALKS, WALK_LENGTH = 20, 20


def train_word2vec(sentences: Iterable[str], **settings: float) -> tuple[KeyedVectors, float]:
    """Skip-gram vectors on one thread, and the seconds of training alone, without the vocabulary's scan."""
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus.txt")
        with corpus.open("w", encoding="utf-8") as file:
            file.writelines(sentence + "\n" for sentence in sentences)
        model = Word2Vec(sg=1, min_count=1, workers=1, **(SETTINGS | settings))
        model.build_vocab(corpus_file=str(corpus))
        start = time.perf_counter()
        model.train(corpus_file=str(corpus), total_words=model.corpus_total_words, epochs=model.epochs)
        return model.wv, time.perf_counter() - start


def read_days(path: str | Path) -> dict[tuple[str, str], list[str]]:
    days = defaultdict(list)
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            days[sys.intern(row["user"]), sys.intern(row["time"][:10])].append(sys.intern(row["poi"]))
    return days


def generate_trail_sentences(path: str | Path) -> Iterator[str]:
    for (user, day), pois in read_days(path).items():
        week = "weekend" if date.fromisoformat(day).weekday() >= 5 else "weekday"
        yield " ".join(f"u{user} p{poi} {week}" for poi in pois)


def generate_random_walks(path: str | Path, seed: int) -> Iterator[str]:
    """DeepWalk's corpus: walks from every node of the graph of users and POIs, with an edge for each visit."""
    neighbours, generator = defaultdict(list), random.Random(seed)
    for (user, _), pois in read_days(path).items():
        for poi in pois:
            neighbours[f"u{user}"].append(sys.intern(f"p{poi}"))
            neighbours[f"p{poi}"].append(sys.intern(f"u{user}"))
    for _ in range(WALKS):
        for node in generator.sample(list(neighbours), len(neighbours)):
            walk = [node]
            while len(walk) < WALK_LENGTH:
                walk.append(generator.choice(neighbours[walk[-1]]))
            yield " ".join(walk)


def train_vectors(method: str, path: str | Path, seed: int = 0) -> KeyedVectors:
    if method == "deepwalk":
        return train_word2vec(generate_random_walks(path, seed), seed=seed, epochs=1)[0]
    return train_word2vec(generate_trail_sentences(path), seed=seed)[0]


def write_poi_vectors(vectors: KeyedVectors, path: str) -> None:
    tokens = [token for token in vectors.index_to_key if token.startswith("p")]
    poi_vectors = KeyedVectors(vectors.vector_size)
    poi_vectors.add_vectors([token[1:] for token in tokens], vectors[tokens])
    poi_vectors.save_word2vec_format(path)


if __name__ == "__main__":
    write_poi_vectors(train_vectors(sys.argv[1], sys.argv[2]), sys.argv[3])
