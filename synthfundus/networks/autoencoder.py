"""A small convolutional autoencoder with no layer at full resolution."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .layers import ResidualBlock, build_conv, to_channels_last


class AutoencoderArchitecture(BaseConfig):
    """A deterministic convolutional autoencoder."""

    kind: Literal["plain"] = "plain"
    """Selects this architecture."""
    latent_channels: PositiveInt
    """The number of latent channels."""
    patch_size: PositiveInt
    """The stride of the first convolution."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channels of each level. Each further level halves the resolution."""
    encoder_blocks: PositiveInt
    """The residual blocks in each encoder level."""
    decoder_blocks: PositiveInt
    """The residual blocks in each decoder level."""

    @property
    def downsampling_factor(self) -> int:
        """The image width divided by the latent width."""
        return self.patch_size << (len(self.widths) - 1)


class Autoencoder(nn.Module):
    """Maps images (batch, channel_count, height, width) to latents and back."""

    def __init__(self, config: AutoencoderArchitecture, channel_count: int = 3) -> None:
        super().__init__()
        widths, stride = config.widths, config.patch_size
        down: list[nn.Module] = [
            nn.Conv2d(channel_count, widths[0], 2 * stride, stride, stride // 2)
        ]
        up: list[nn.Module] = [build_conv(config.latent_channels, widths[-1])]
        for fine, coarse in pairwise(widths):
            down += [ResidualBlock(fine) for _ in range(config.encoder_blocks)]
            down += [nn.Conv2d(fine, coarse, 2, 2)]
        for coarse, fine in pairwise(reversed(widths)):
            up += [ResidualBlock(coarse) for _ in range(config.decoder_blocks)]
            up += [build_conv(coarse, 4 * fine, 1), nn.PixelShuffle(2)]
        down += [ResidualBlock(widths[-1]) for _ in range(config.encoder_blocks)]
        up += [ResidualBlock(widths[0]) for _ in range(config.decoder_blocks)]
        self.encoder = nn.Sequential(*down, build_conv(widths[-1], config.latent_channels, 1))
        self.decoder = nn.Sequential(
            *up, build_conv(widths[0], channel_count * stride**2), nn.PixelShuffle(stride)
        )

    def encode(self, images: Tensor, *, sample_posterior: bool = False) -> Tensor:
        """Return float32 latents. `sample_posterior` has no effect: encoding is deterministic."""
        return self.encoder(to_channels_last(images)).float()

    def decode(self, latents: Tensor) -> Tensor:
        """Return float32 images."""
        return self.decoder(to_channels_last(latents)).float()

    def forward(self, images: Tensor, noise_scale: float) -> tuple[Tensor, Tensor]:
        """Return the reconstruction from noised latents, and a penalty on their mean square.

        Noise on latents of bounded power acts as a VAE's KL term at a fixed variance. It makes the
        decoder robust to the denoiser's errors.
        """
        latents = self.encode(images)
        reconstruction = self.decode(latents + noise_scale * torch.randn_like(latents))
        return reconstruction, (latents.square().mean() - 1).square()
