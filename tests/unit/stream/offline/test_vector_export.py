from urllib.parse import unquote

import numpy as np
import pytest
from gensim.models import KeyedVectors

from trailcast.stream.offline.vector_export import write_vectors


@pytest.mark.parametrize("scale", [1e-4, 1, 200, 1e6])
def test_exported_vectors_round_trip_through_gensim_and_numpy(tmp_path, scale):
    ids = ["a b", "a%20b", "line\nbreak", "tab\t", "no\u00a0break\u2028", "Café", *map(str, range(600))]
    vectors = (np.random.default_rng(0).normal(size=(len(ids), 5)) * scale).astype(np.float32)
    write_vectors(tmp_path / "v.txt", ids, vectors)
    write_vectors(tmp_path / "v.npz", ids, vectors)
    text, arrays = KeyedVectors.load_word2vec_format(tmp_path / "v.txt"), np.load(tmp_path / "v.npz")
    assert list(map(unquote, text.index_to_key)) == arrays["ids"].tolist() == ids
    np.testing.assert_allclose(text.vectors, vectors, atol=1e-6, rtol=1e-6)
    assert np.array_equal(arrays["vectors"], vectors)


def test_vector_file_is_readable_only_by_its_owner(tmp_path):
    (tmp_path / "existing.txt").touch(0o644)
    for path in (tmp_path / "new.npz", tmp_path / "existing.txt"):
        write_vectors(path, ["p"], np.ones((1, 2)))
        assert path.stat().st_mode & 0o777 == 0o600
