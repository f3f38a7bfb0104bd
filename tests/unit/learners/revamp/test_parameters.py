import hashlib

from trailcast.learners.core.weights import Weights
from trailcast.learners.revamp.parameters import build_layout
from trailcast.learners.settings import EmbeddingSettings, ScorerSettings


def test_stored_names_and_initial_values_match_release_0_1_0():
    """Stored models are differences from these initial values, which the parameter names seed."""
    layout = build_layout(ScorerSettings(), EmbeddingSettings())
    initial_values = layout.load_flat_parameters(Weights(), seed=0)
    assert hashlib.sha256(initial_values.tobytes()).hexdigest()[:16] == "e9831be2ec0c2ed9"
    unseeded_names = {name for name, values in layout.to_dense_weights(initial_values).items() if not values.std()}
    assert unseeded_names == {"revamp.gains", "revamp.shifts", "revamp.inner_bias", "revamp.outer_bias"}
