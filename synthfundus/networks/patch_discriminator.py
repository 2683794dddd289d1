"""ReTree's discriminator, which both trains its ESRGANs and filters its pairs."""

from pydantic import PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .locality_attention import LocalityBlock

# The smallest input for which the last layer has an output.
MIN_RESOLUTION = 32
_NEGATIVE_SLOPE = 0.2


class PatchDiscriminatorArchitecture(BaseConfig):
    """A PatchGAN discriminator with locality self-attention."""

    width: PositiveInt
    """The channels of the first layer. Each of the next three doubles them."""
    head_dim: PositiveInt
    """The dimension of each attention head."""


class PatchDiscriminator(nn.Module):
    """Maps images to logits (batch, 1, rows, columns) that each patch is real."""

    def __init__(self, config: PatchDiscriminatorArchitecture, channel_count: int) -> None:
        super().__init__()
        width = config.width
        layers: list[nn.Module] = [
            nn.Conv2d(channel_count, width, 4, 2, 1),
            nn.LeakyReLU(_NEGATIVE_SLOPE),
        ]
        for stride in (1, 2, 2):
            layers += [
                nn.Conv2d(width, 2 * width, 4, stride, 1, bias=False),
                nn.GroupNorm(2 * width, 2 * width),  # Instance normalization.
                nn.LeakyReLU(_NEGATIVE_SLOPE),
                LocalityBlock(2 * width, config.head_dim),
            ]
            width *= 2
        self.layers = nn.Sequential(*layers, nn.Conv2d(width, 1, 4, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images).float()


def compute_real_probability(patch_logits: Tensor) -> Tensor:
    """Return each image's mean patch probability (batch,) of being real."""
    return patch_logits.sigmoid().mean((1, 2, 3))
