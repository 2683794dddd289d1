"""The latent diffusion U-Net."""

from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .conditioning import Condition, Denoiser, DenoiserInputs
from .layers import ResidualBlock, build_conv, to_channels_last

_TIME_FREQUENCY_COUNT = 16
_HEAD_DIM = 64


class UNetArchitecture(BaseConfig):
    """A U-Net without normalization layers."""

    kind: Literal["unet"] = "unet"
    """Selects this architecture."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channels of each level. Each further level halves the resolution."""
    blocks: PositiveInt
    """The residual blocks in each level of the encoder and of the decoder."""
    attention_levels: int = Field(ge=0)
    """The number of coarsest levels that have self-attention."""
    embedding_dim: PositiveInt
    """The dimension of the time and condition embedding."""
    shallow_head: bool = False
    """Whether the encoder also makes its own prediction, for `sampling.self_guidance`."""

    @property
    def shallow_level_count(self) -> int:
        """The number of encoder levels that contribute to the shallow prediction."""
        return self.shallow_head * (len(self.widths) - 1)

    @property
    def downsampling_factor(self) -> int:
        """The input width divided by that of the coarsest level."""
        return 1 << (len(self.widths) - 1)


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = width // _HEAD_DIM if width % _HEAD_DIM == 0 else 1
        self.project = build_conv(width, 3 * width, 1)
        self.merge = build_conv(width, width, 1, zero_init=True)

    def forward(self, x: Tensor, _embedding: Tensor) -> Tensor:
        tokens = self.project(x).flatten(2).mT.unflatten(2, (3, self.head_count, -1))
        # The CPU attention kernel is three times faster in fp32 than in bf16.
        with torch.autocast("cpu", enabled=False):
            query, key, value = (tokens if x.is_cuda else tokens.float()).permute(2, 0, 3, 1, 4)
            # QK normalization bounds the logits, since the network has no other normalization.
            query, key = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
            attended = F.scaled_dot_product_attention(query, key, value, scale=8)
        return x + self.merge(attended.transpose(1, 2).flatten(2).mT.unflatten(2, x.shape[2:]))


class _Level(nn.ModuleList):
    def __init__(self, config: UNetArchitecture, depth: int) -> None:
        super().__init__()
        for block_index in range(config.blocks):
            self.append(ResidualBlock(config.widths[depth], config.embedding_dim))
            if block_index == 0 and depth >= len(config.widths) - config.attention_levels:
                self.append(_SelfAttention(config.widths[depth]))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, embedding)
        return x


class UNet(Denoiser):
    """The denoiser that `UNetArchitecture` describes."""

    def __init__(self, config: UNetArchitecture, inputs: DenoiserInputs) -> None:
        frequencies = torch.logspace(0, 1.7, _TIME_FREQUENCY_COUNT)
        super().__init__(inputs, config.embedding_dim, frequencies)
        widths = config.widths
        self.stem = build_conv(inputs.channel_count, widths[0])
        self.down = nn.ModuleList(_Level(config, depth) for depth in range(len(widths)))
        self.up = nn.ModuleList(_Level(config, depth) for depth in range(len(widths)))
        self.downsamplers = nn.ModuleList(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(widths))
        self.upsamplers = nn.ModuleList(build_conv(b, 4 * a, 1) for a, b in pairwise(widths))
        self.head = build_conv(widths[0], inputs.latent_channels, zero_init=True)
        self.shallow_heads = nn.ModuleList(
            build_conv(width, 4**depth * inputs.latent_channels, 1, zero_init=True)
            for depth, width in enumerate(widths[: config.shallow_level_count])
        )
        self.has_shallow_head = config.shallow_level_count > 0

    def forward(
        self, latents: Tensor, time: Tensor, condition: Condition, include_shallow: bool = False
    ) -> Tensor:
        """Return the prediction or, with `include_shallow`, the stack [deep, shallow]."""
        embedding = self.embed_condition(time, condition)
        x = self.stem(to_channels_last(self.concat_spatial_conditions(latents, condition)))
        skips = []
        for level, downsampler in zip(self.down, self.downsamplers, strict=False):
            skips.append(level(x, embedding))
            x = downsampler(skips[-1])
        x = self.up[-1](self.down[-1](x, embedding), embedding)
        for depth in reversed(range(len(skips))):
            upsampled = F.pixel_shuffle(self.upsamplers[depth](x), 2)
            x = self.up[depth](skips[depth] + upsampled, embedding)
        deep = self.head(x).float()
        if not include_shallow:
            return deep
        levels = enumerate(zip(self.shallow_heads, skips, strict=True))
        terms = (F.pixel_shuffle(head(skip), 1 << depth) for depth, (head, skip) in levels)
        return torch.stack([deep, sum(terms, torch.zeros_like(deep))])
