"""The variational autoencoder of latent diffusion (Rombach et al., 2022), from diffusers."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .layers import to_channels_last


class VaeArchitecture(BaseConfig):
    """diffusers' `AutoencoderKL`."""

    kind: Literal["vae"]
    """Selects this architecture."""
    latent_channels: PositiveInt
    """The number of latent channels."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channels of each level. Each further level halves the resolution."""
    blocks: PositiveInt
    """The residual blocks in each level."""
    norm_groups: PositiveInt
    """The groups of each group normalization."""

    @property
    def downsampling_factor(self) -> int:
        """The image width divided by the latent width."""
        return 1 << (len(self.widths) - 1)


class Vae(nn.Module):
    """`AutoencoderKL` with the interface of `Autoencoder`."""

    def __init__(self, config: VaeArchitecture, channel_count: int = 3) -> None:
        super().__init__()
        from diffusers import AutoencoderKL  # Imported here because it takes seconds.

        level_count = len(config.widths)
        self.inner: Any = AutoencoderKL(
            in_channels=channel_count,
            out_channels=channel_count,
            down_block_types=("DownEncoderBlock2D",) * level_count,
            up_block_types=("UpDecoderBlock2D",) * level_count,
            block_out_channels=config.widths,
            layers_per_block=config.blocks,
            latent_channels=config.latent_channels,
            norm_num_groups=config.norm_groups,
        )

    def encode(self, images: Tensor, *, sample_posterior: bool = False) -> Tensor:
        """Return the posterior's mean or, with `sample_posterior`, a sample from it."""
        mean, log_variance = self._compute_posterior(images)
        return _sample_gaussian(mean, log_variance) if sample_posterior else mean

    def decode(self, latents: Tensor) -> Tensor:
        """Return float32 images."""
        return self.inner.decode(to_channels_last(latents)).sample.float()

    def forward(self, images: Tensor, noise_scale: float) -> tuple[Tensor, Tensor]:
        """Return the reconstruction, and the mean KL divergence from a standard normal.

        `noise_scale` multiplies the posterior's standard deviation: 0 decodes its mean.
        """
        mean, log_variance = self._compute_posterior(images)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return self.decode(_sample_gaussian(mean, log_variance, noise_scale)), divergence

    def _compute_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self.inner.encode(to_channels_last(images)).latent_dist
        return posterior.mean.float(), posterior.logvar.float()


def _sample_gaussian(mean: Tensor, log_variance: Tensor, noise_scale: float = 1.0) -> Tensor:
    return mean + noise_scale * (log_variance / 2).exp() * torch.randn_like(mean)
