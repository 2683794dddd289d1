"""The diffusion transformer, DiT (Peebles and Xie, 2023).

The implementation in diffusers accepts only a class index, and embeds it again in every block.
"""

from typing import Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from timm.layers import Attention, Mlp, build_sincos2d_pos_embed
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .conditioning import Condition, Denoiser, DenoiserInputs
from .layers import build_timestep_frequencies, build_zero_linear


class DitArchitecture(BaseConfig):
    """A diffusion transformer."""

    kind: Literal["dit"]
    """Selects this architecture."""
    patch_size: PositiveInt
    """The width of one token in latent cells."""
    heads: PositiveInt
    """The number of attention heads."""
    head_dim: PositiveInt
    """The dimension of each attention head."""
    blocks: PositiveInt
    """The number of transformer blocks."""

    @property
    def downsampling_factor(self) -> int:
        """The input width divided by that of the token grid."""
        return self.patch_size


class _Block(nn.Module):
    """adaLN-Zero: the embedding shifts, scales and gates each branch, and gates start at zero."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.attention = Attention(width, head_count, qkv_bias=True)
        self.mlp = Mlp(width, 4 * width)
        self.modulation = build_zero_linear(width, 6 * width)

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        modulation = self.modulation(embedding)[:, None].chunk(6, -1)
        for branch, (shift, scale, gate) in (
            (self.attention, modulation[:3]),
            (self.mlp, modulation[3:]),
        ):
            tokens = tokens + gate * branch(_modulate_tokens(tokens, shift, scale))
        return tokens


class DiffusionTransformer(Denoiser):
    """The denoiser that `DitArchitecture` describes, for latents of width `latent_size`."""

    def __init__(self, config: DitArchitecture, inputs: DenoiserInputs, latent_size: int) -> None:
        width, self.patch_size = config.heads * config.head_dim, config.patch_size
        super().__init__(inputs, width, build_timestep_frequencies(128))
        self.stem = nn.Conv2d(inputs.channel_count, width, self.patch_size, self.patch_size)
        position_embedding = build_sincos2d_pos_embed([latent_size // self.patch_size] * 2, width)
        self.position_embedding = nn.Buffer(position_embedding, persistent=False)
        self.blocks = nn.ModuleList(_Block(width, config.heads) for _ in range(config.blocks))
        self.modulation = build_zero_linear(width, 2 * width)
        self.head = build_zero_linear(width, inputs.latent_channels * self.patch_size**2)

    def forward(self, latents: Tensor, time: Tensor, condition: Condition) -> Tensor:
        embedding = self.embed_condition(time, condition)
        grid = self.stem(self.concat_spatial_conditions(latents, condition))
        tokens = grid.flatten(2).mT + self.position_embedding
        for block in self.blocks:
            tokens = block(tokens, embedding)
        shift, scale = self.modulation(embedding)[:, None].chunk(2, -1)
        patches = self.head(_modulate_tokens(tokens, shift, scale))
        return F.pixel_shuffle(patches.mT.unflatten(2, grid.shape[2:]), self.patch_size).float()


def _modulate_tokens(tokens: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale) + shift
