"""Layers that several networks share.

They have no normalization: on a CPU it costs as much as the convolutions, and zero-initialized
residual branches train stably without it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, *, zero_init: bool = False
) -> nn.Conv2d:
    """Build a size-preserving convolution with LeCun-normal weights, or zeros if `zero_init`."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    nn.init.normal_(layer.weight, std=0 if zero_init else (in_channels * kernel_size**2) ** -0.5)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def build_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Build a linear layer whose weight and bias are zero."""
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_timestep_frequencies(count: int) -> Tensor:
    """Return the standard sinusoidal frequencies of 1,000 timesteps, for times from 0 to 1."""
    return 1000 * 10_000 ** -(torch.arange(count) / count)


def to_channels_last(images: Tensor) -> Tensor:
    """Convert to the memory format in which convolutions are fastest."""
    return images.contiguous(memory_format=torch.channels_last)


def apply_box_filter(images: Tensor, width: int) -> Tensor:
    """Average each odd `width` × `width` window, zero-padded. Faster than pooling on a CPU."""
    padded, (rows, columns) = F.pad(images, [width // 2] * 4), images.shape[2:]
    vertical = sum((padded[:, :, n : n + rows] for n in range(1, width)), padded[:, :, :rows])
    total = sum((vertical[..., n : n + columns] for n in range(1, width)), vertical[..., :columns])
    return total / width**2


class ResidualBlock(nn.Module):
    """Two convolutions, with FiLM modulation between them if `embedding_dim` is not 0."""

    def __init__(self, width: int, embedding_dim: int = 0) -> None:
        super().__init__()
        self.first = build_conv(width, width)
        self.second = build_conv(width, width, zero_init=True)
        if embedding_dim:
            self.modulation = build_zero_linear(embedding_dim, 2 * width)

    def forward(self, x: Tensor, embedding: Tensor | None = None) -> Tensor:
        """Transform `x` (batch, channels, height, width), given `embedding` (batch, dim)."""
        hidden = self.first(F.silu(x))
        if embedding is not None:
            scale, shift = self.modulation(embedding)[..., None, None].chunk(2, 1)
            hidden = hidden * (1 + scale) + shift
        return x + self.second(F.silu(hidden))
