"""ReTree's denoiser (Alimanov and Islam, 2023): two 4× downsamplings and four 2× upsamplings."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .conditioning import Condition, Denoiser, DenoiserInputs
from .layers import build_timestep_frequencies, to_channels_last
from .locality_attention import LocalityBlock


class RetreeArchitecture(BaseConfig):
    """ReTree's U-Net with locality self-attention."""

    kind: Literal["retree"]
    """Selects this architecture."""
    width: PositiveInt
    """The channels of the first layer. Deeper levels have 4, 8 and 16 times as many."""
    head_dim: PositiveInt
    """The dimension of each attention head."""

    @property
    def downsampling_factor(self) -> int:
        """The input width divided by that of the coarsest level."""
        return 16


def _build_double_conv(
    in_channels: int, out_channels: int, hidden_channels: int | None = None
) -> nn.Sequential:
    hidden_channels = hidden_channels or out_channels
    return nn.Sequential(
        nn.Conv2d(in_channels, hidden_channels, 3, padding=1, bias=False),
        nn.GroupNorm(1, hidden_channels),
        nn.GELU(),
        nn.Conv2d(hidden_channels, out_channels, 3, padding=1, bias=False),
        nn.GroupNorm(1, out_channels),
    )


class _Stage(nn.Module):
    """A residual block and a block that changes the width, plus the projected embedding."""

    def __init__(self, in_channels: int, out_channels: int, embedding_dim: int) -> None:
        super().__init__()
        hidden_channels = max(out_channels, in_channels // 2)
        self.residual = _build_double_conv(in_channels, in_channels)
        self.change = _build_double_conv(in_channels, out_channels, hidden_channels)
        self.time = nn.Linear(embedding_dim, out_channels)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.change(F.gelu(x + self.residual(x))) + self.time(embedding)[..., None, None]


class RetreeDenoiser(Denoiser):
    """The denoiser that `RetreeArchitecture` describes."""

    def __init__(self, config: RetreeArchitecture, inputs: DenoiserInputs) -> None:
        width = config.width
        super().__init__(inputs, 2 * width, build_timestep_frequencies(width))

        def build_stages(*multipliers: tuple[int, int]) -> nn.ModuleList:
            return nn.ModuleList(_Stage(a * width, b * width, 2 * width) for a, b in multipliers)

        self.stem = nn.Sequential(
            nn.Conv2d(inputs.channel_count, width, 3, padding=1), nn.GroupNorm(1, width), nn.GELU()
        )
        self.down = build_stages((1, 4), (4, 8))
        self.attention = nn.ModuleList(LocalityBlock(n * width, config.head_dim) for n in (4, 8))
        self.bottleneck = nn.Sequential(
            *(_build_double_conv(a * width, b * width) for a, b in ((8, 16), (16, 16), (16, 8)))
        )
        self.up = build_stages((8, 4), (4 + 4, 2), (2, 1), (1 + 1, 1))
        self.head = nn.Conv2d(width, inputs.latent_channels, 1)

    def forward(self, latents: Tensor, time: Tensor, condition: Condition) -> Tensor:
        embedding = self.embed_condition(time, condition)
        x = self.stem(to_channels_last(self.concat_spatial_conditions(latents, condition)))
        skips = []
        for stage, attention in zip(self.down, self.attention, strict=True):
            skips.append(x)
            x = attention(stage(F.max_pool2d(x, 4), embedding))
        x = self.bottleneck(x)
        for index, stage in enumerate(self.up):
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = stage(torch.cat([skips.pop(), x], 1) if index % 2 else x, embedding)
        return self.head(x).float()
