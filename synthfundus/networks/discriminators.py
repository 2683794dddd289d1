"""Discriminators, and the module that trains one jointly with its generator."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ResidualBlock, build_conv, to_channels_last

_NEGATIVE_SLOPE = 0.2
# An unconditional logit, and one that `ProjectionDiscriminator` multiplies by the grade.
_LOGIT_COUNT = 2


class AdversarialPair(nn.Module):
    """A generator and its optional discriminator, trained by one optimizer as one module."""

    def __init__(self, generator: nn.Module, discriminator: nn.Module | None) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator

    def forward[Output](self, compute_loss: Callable[..., Output], *batch: object) -> Output:
        """Return `compute_loss(generator, discriminator, *batch)`.

        DistributedDataParallel requires that all parameters are used within one forward call.
        """
        return compute_loss(self.generator, self.discriminator, *batch)


class RealismDiscriminator(nn.Sequential):
    """Maps grader features (batch, feature_width) to logits (batch, 1) that images are real."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__(
            nn.BatchNorm1d(feature_width, affine=False),
            nn.Dropout(0.2),
            nn.Linear(feature_width, width),
            nn.SiLU(),
            nn.Linear(width, 1),
        )


class LatentDiscriminator(nn.Module):
    """Maps latents to patch logits (batch, 2, rows, columns) that they encode a photograph."""

    def __init__(self, latent_channels: int, width: int) -> None:
        super().__init__()
        coarse_width = width * 3 // 2
        self.layers = nn.Sequential(
            build_conv(latent_channels, width),
            ResidualBlock(width),
            nn.Conv2d(width, coarse_width, 2, 2),
            ResidualBlock(coarse_width),
            nn.SiLU(),
            build_conv(coarse_width, _LOGIT_COUNT, 1),
        )

    def forward(self, latents: Tensor) -> Tensor:
        size = latents.shape[-1]
        center = slice(size // 8, size - size // 8)  # The border is mostly outside the FOV.
        return self.layers(to_channels_last(latents[..., center, center])).float()


class FeatureDiscriminator(nn.Module):
    """Maps an image and a frozen network's feature maps of it to logits (batch, 2, patches).

    With pretrained features it is useful within a few hundred steps (Sauer et al., 2021).
    """

    def __init__(self, map_widths: Sequence[int], width: int) -> None:
        super().__init__()
        activation = partial(nn.LeakyReLU, _NEGATIVE_SLOPE)
        stems = [nn.Conv2d(3, width, 6, 4, 1), *(nn.Conv2d(n, width, 2, 2) for n in map_widths)]
        self.heads = nn.ModuleList(
            nn.Sequential(
                stem,
                activation(),
                build_conv(width, width),
                activation(),
                build_conv(width, _LOGIT_COUNT, 1),
            )
            for stem in stems
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        logit_maps = [head(x).float() for head, x in zip(self.heads, inputs, strict=True)]
        size = min(logits.shape[-1] for logits in logit_maps)  # Weights all heads equally.
        return torch.cat([F.adaptive_avg_pool2d(x, size).flatten(2) for x in logit_maps], 2)


class ImageDiscriminator(nn.Module):
    """A `FeatureDiscriminator` together with a deeper network on the pixels, for fine texture."""

    def __init__(self, map_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.features = FeatureDiscriminator(map_widths, width)
        self.pixels = nn.Sequential(
            nn.Conv2d(3, width, 6, 4, 1),
            ResidualBlock(width),
            nn.Conv2d(width, 2 * width, 2, 2),
            ResidualBlock(2 * width),
            nn.SiLU(),
            build_conv(2 * width, _LOGIT_COUNT, 1),
        )

    def forward(self, images: Tensor, *feature_maps: Tensor) -> Tensor:
        """Return logits (batch, 2, patches)."""
        pixel_logits = self.pixels(to_channels_last(images)).float().flatten(2)
        return torch.cat([self.features(images, *feature_maps), pixel_logits], 2)


class ProjectionDiscriminator(nn.Module):
    """Conditions a two-logit discriminator on the grade (Miyato and Koyama, 2018)."""

    def __init__(self, discriminator: nn.Module) -> None:
        super().__init__()
        self.discriminator = discriminator

    def forward(self, scaled_grades: Tensor, *inputs: Tensor) -> Tensor:
        """Return logits (batch, patches). `scaled_grades` (batch,) lie in [-1, 1]."""
        unconditional, conditional = self.discriminator(*inputs).flatten(2).unbind(1)
        return unconditional + scaled_grades[:, None] * conditional
