import sys

import numpy as np
import pytest

from trailcast.errors import TrailcastError
from trailcast.learners.core.parameters import normalize_rows
from trailcast.learners.settings import ScorerSettings
from trailcast.stream.training.text_encoder import TextEncoder, get_text_encoder

MODEL = ScorerSettings().text_encoder


def test_similar_names_have_similar_vectors_and_are_cached(tmp_path, monkeypatch):
    names = ["Café", "Coffee Shop", "Airport"]
    cafe, coffee, airport = normalize_rows(first := TextEncoder(MODEL, tmp_path)(names))
    assert cafe @ coffee > cafe @ airport + 0.2
    monkeypatch.setitem(sys.modules, "transformers", None)  # A cache miss now fails to import it.
    np.testing.assert_array_equal(TextEncoder(MODEL, tmp_path)(names), first)


def test_unwritable_cache_is_ignored(tmp_path):
    (tmp_path / "file").touch()
    assert TextEncoder(MODEL, tmp_path / "file")(["Bar"]).shape == (1, 384)


def test_missing_encoder_error_names_setting_that_disables_it(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(TrailcastError, match="--text-encoder none"):
        TextEncoder(str(tmp_path), tmp_path / "cache")(["Bar"])
    assert get_text_encoder(ScorerSettings(text_encoder="none")) is None
