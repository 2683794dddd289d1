"""Muon (Jordan et al., 2024): Nesterov momentum with each layer's update orthogonalized.

`torch.optim.Muon` rejects convolution kernels and always computes in bf16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 5


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in (batch, rows, columns) close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Muon for matrices and convolution kernels, orthogonalized in `dtype`."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            # Parameters of equal shape are batched to reduce the number of kernel launches.
            parameters_by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameters_by_shape[parameter.shape].append(parameter)
            for parameters in parameters_by_shape.values():
                self._update_parameters(parameters, group["lr"], group["weight_decay"])

    def _update_parameters(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        # In channels-last layout, this axis order flattens a kernel without a transpose.
        directions = torch.stack([x.movedim(1, -1) for x in self._apply_momentum(parameters)])
        orthogonal = orthogonalize_matrices(directions.flatten(2).to(self.dtype))
        # Matches the RMS of an AdamW update (Liu et al., 2025), so one learning rate serves both.
        scale = 0.2 * max(orthogonal.shape[1:]) ** 0.5
        updates = directions.copy_(orthogonal.reshape(directions.shape)).movedim(-1, 2).unbind()
        torch._foreach_mul_(parameters, 1 - lr * weight_decay)
        torch._foreach_add_(parameters, updates, alpha=-lr * scale)

    def _apply_momentum(self, parameters: list[Tensor]) -> tuple[Tensor, ...]:
        """Update the momentum buffers and return the Nesterov directions."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, _MOMENTUM)
