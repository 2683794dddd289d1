"""The power-function exponential moving average of weights (Karras et al., 2024)."""

import torch
from torch import nn


@torch.no_grad()
def update_ema(ema_network: nn.Module, network: nn.Module, step: int, span: float) -> None:
    """Blend the parameters of `network` into `ema_network`, and copy its buffers.

    Args:
        ema_network: The average, updated in place.
        network: The network being trained.
        step: The number of optimizer steps taken, from 1.
        span: The approximate fraction of those steps that the average covers; 0 disables it.
    """
    decay = (1 - 1 / step) ** (1 / span) if span else 0.0
    torch._foreach_lerp_([*ema_network.parameters()], [*network.parameters()], 1 - decay)
    if buffers := [*network.buffers()]:
        torch._foreach_copy_([*ema_network.buffers()], buffers)
