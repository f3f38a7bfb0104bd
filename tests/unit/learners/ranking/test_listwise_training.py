"""The training kernels of the listwise networks, against PyTorch."""

import numpy as np
import torch

from benchmarks.eager_network import compute_logits
from trailcast.learners.core.optimizer import DEVICE, AdamW, to_tensor
from trailcast.learners.core.weights import Weights
from trailcast.learners.ranking.listwise_gradient import Batch, add_gradient, apply_adam
from trailcast.learners.ranking.listwise_network import ListwiseLayout, ListwiseNetwork
from trailcast.learners.ranking.network import PRIOR_WEIGHTS, RANKING_LAYOUT


def test_gradient_equals_autograd_with_padding_and_censored_targets():
    rng, layout = np.random.default_rng(0), ListwiseLayout("demo", np.zeros(13, np.float32), 5, widths=(32, 16))
    parameters = rng.normal(0, 0.2, sum(layout.sizes)).astype(np.float32)
    offsets, is_target = rng.random((7, 10), np.float32), rng.random((7, 10)) < 0.2
    offsets[:3, 8:], is_target[:, 0], is_target[:, 8:] = -np.inf, True, False
    batch = Batch(
        rng.integers(256, size=(7, 10, 13), dtype="u1"), rng.integers(256, size=(7, 5), dtype="u1"), offsets, is_target
    )
    gradient = layout.view_network(np.zeros_like(parameters))
    losses = add_gradient(layout.view_network(parameters), batch, gradient)

    network = ListwiseNetwork(*(torch.tensor(field, requires_grad=True) for field in layout.view_network(parameters)))
    logits = compute_logits(network, torch.tensor(batch.codes), torch.tensor(batch.context)) + torch.tensor(offsets)
    expected_losses = -logits.log_softmax(1).masked_fill(torch.tensor(~is_target), -np.inf).logsumexp(1)
    np.testing.assert_allclose(losses, expected_losses.detach(), atol=1e-4)
    for actual, expected in zip(gradient, torch.autograd.grad(expected_losses.mean(), network), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_adam_in_identity_basis_equals_pytorch_and_ignores_nan():
    rng, moments, parameters = np.random.default_rng(0), np.zeros((2, 60), np.float32), torch.zeros(60, device=DEVICE)
    optimizer = AdamW(len(parameters))
    for step_count in range(1, 5):
        gradient, previous = rng.normal(size=60).astype(np.float32), parameters.clone()
        gradient[50 + step_count] = np.nan
        optimizer.step(parameters, to_tensor(gradient), learning_rate=1)
        apply_adam(gradient, moments, step_count, np.eye(3, dtype=np.float32), 16)
        np.testing.assert_allclose(gradient, (previous - parameters).cpu(), atol=1e-4)


def test_prior_ranker_does_not_shift_stored_models():
    untrained = RANKING_LAYOUT.load_network(Weights(), seed=0)
    np.testing.assert_array_equal(untrained.linear, PRIOR_WEIGHTS)
    stored = Weights(dense={"habits.linear": np.ones_like(PRIOR_WEIGHTS)})
    visits_short_range = RANKING_LAYOUT.load_network(stored, seed=0).linear[4]
    np.testing.assert_allclose(visits_short_range, 1 + 0.25 * 4 * np.log(2), rtol=1e-6)
