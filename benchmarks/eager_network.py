"""The listwise network in eager PyTorch: the baseline of the scoring benchmark, and the reference of the tests."""

import torch

from trailcast.learners.ranking.listwise_network import INPUT_SCALE, ListwiseNetwork


def compute_logits(network: ListwiseNetwork, codes: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
    """Return logits [examples, rows], given a `network` of tensors."""
    inputs, scale = codes.float(), float(INPUT_SCALE)
    context_bias = torch.addmm(network.bias, context * scale, network.context)
    first_layer = (inputs @ (network.features * scale)).add_(context_bias[:, None]).relu_()
    second_layer = (first_layer @ network.hidden).add_(network.hidden_bias).relu_()
    return second_layer @ network.output[0] + inputs @ (network.linear * scale)
