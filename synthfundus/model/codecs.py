"""Codecs map pixel channels (an image's three, then any masks) to latents and back.

They are latent diffusion's first stage, the `vae` of diffusers. The equivalent of its
`scaling_factor` is `TrainingStatistics.standardize`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor


class Codec(Protocol):
    """The inference interface of an autoencoder."""

    def encode(self, channels: Tensor, /, *, sample_posterior: bool = False) -> Tensor:
        """Return the latents of `channels`: for a VAE, the posterior's mean or a sample."""

    def decode(self, latents: Tensor, /) -> Tensor:
        """Return pixel channels (batch, channels, resolution, resolution)."""


class IdentityCodec:
    """The codec of pixel-space diffusion."""

    def encode(self, channels: Tensor, *, sample_posterior: bool = False) -> Tensor:
        return channels

    def decode(self, latents: Tensor) -> Tensor:
        return latents


@dataclass(frozen=True)
class ConcatenatedCodec:
    """Separate codecs for an image and its masks, with their channels concatenated in order."""

    codecs: Sequence[Codec]
    pixel_channel_counts: Sequence[int]
    latent_channel_counts: Sequence[int]

    def encode(self, channels: Tensor, *, sample_posterior: bool = False) -> Tensor:
        groups = zip(self.codecs, channels.split([*self.pixel_channel_counts], 1), strict=True)
        return torch.cat(
            [codec.encode(x, sample_posterior=sample_posterior) for codec, x in groups], 1
        )

    def decode(self, latents: Tensor, codec_count: int | None = None) -> Tensor:
        """Decode the channels of the first `codec_count` codecs, by default of all."""
        groups = zip(self.codecs, latents.split([*self.latent_channel_counts], 1), strict=True)
        return torch.cat([codec.decode(x) for codec, x in islice(groups, codec_count)], 1)
