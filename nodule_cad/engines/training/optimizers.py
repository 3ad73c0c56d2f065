"""The optimiser of the shipped recipes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_MOMENTUM = 0.9


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for convolution and linear weights, and AdamW for the rest.

    torch's own Muon takes matrices only. Updates are scaled to AdamW's size, so one learning rate serves both.
    """

    def __init__(self, params: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        listed = list(params)
        matrices = {id(p) for p in listed if p.ndim > 1 and min(len(p), p[0].numel()) >= 4}
        groups = [
            {"params": [p for p in listed if id(p) in matrices], "weight_decay": weight_decay},
            {"params": [p for p in listed if id(p) not in matrices], "weight_decay": 0.0},
        ]
        super().__init__(groups, lr=lr, betas=(0.9, 0.98), foreach=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state, gradient = self.state[weight], weight.grad.flatten(1)
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(gradient))
            update = _orthogonal(gradient.lerp(state["momentum"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)
            weight.grad = None
        super().step()


def _orthogonal(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x
