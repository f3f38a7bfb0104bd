"""AdamW for flat parameter vectors, and the PyTorch device and thread settings of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.optim.adam import adam

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_MAX_GRADIENT = 1e3


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit PyTorch to one thread. Small batches gain nothing from more, and run far slower on shared cores."""
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Return `array` as a tensor on `DEVICE`. On the CPU, a contiguous array shares its memory with the tensor."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(DEVICE)


class AdamW:
    """AdamW whose moment estimates persist across rounds, although each new model replaces the parameter tensor.

    It calls PyTorch's functional API, because constructing `torch.optim.Adam` imports PyTorch's compiler, which takes
    seconds.
    """

    def __init__(self, parameter_count: int, weight_decay: float = 0.0) -> None:
        self._weight_decay = weight_decay
        self._first_moment = torch.zeros(parameter_count, device=DEVICE)
        self._second_moment = torch.zeros(parameter_count, device=DEVICE)
        self._step_count = torch.zeros((), device=DEVICE)

    @torch.no_grad()
    def step(self, parameters: torch.Tensor, gradient: torch.Tensor, learning_rate: float) -> None:
        """Update `parameters` in place. Non-finite gradients count as zero, so they cannot corrupt the moments."""
        adam(
            params=[parameters],
            grads=[gradient.nan_to_num(0, 0, 0).clamp(-_MAX_GRADIENT, _MAX_GRADIENT)],
            exp_avgs=[self._first_moment],
            exp_avg_sqs=[self._second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self._step_count],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
