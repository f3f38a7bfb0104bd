import os
import subprocess
import sys

TRAINING_SCRIPT = """
import hashlib, sys
from tests.support.trails import generate_clustered_trails
from trailcast.learners.location_trails.kernel import train_trails
from trailcast.learners.settings import EmbeddingSettings
from trailcast.stream.offline.embed import train_embeddings

for dimension in sys.argv[1:]:
    model = train_embeddings(generate_clustered_trails(), EmbeddingSettings(dimension=int(dimension), epochs=2))
    print(hashlib.sha256(model.tables["poi.vectors"].values.tobytes()).hexdigest())
print(sum(train_trails.stats.cache_misses.values()))
"""


def train_in_subprocess(cache_directory, *dimensions):
    """Return the digest of the vectors for each of `dimensions`, and the number of compilations."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    command = [sys.executable, "-c", TRAINING_SCRIPT, *map(str, dimensions)]
    *digests, compilation_count = subprocess.check_output(command, env=environment, text=True).split()
    return digests, int(compilation_count)


def test_second_start_loads_each_dimension_from_cache(tmp_path):
    """Kernels that separate processes compiled for different row lengths can have equal symbol names."""
    [narrow_digest], narrow_compilation_count = train_in_subprocess(tmp_path, 16)
    [wide_digest], wide_compilation_count = train_in_subprocess(tmp_path, 48)
    assert (narrow_compilation_count, wide_compilation_count) == (1, 1)
    assert train_in_subprocess(tmp_path, 16, 48, 16) == ([narrow_digest, wide_digest, narrow_digest], 0)
