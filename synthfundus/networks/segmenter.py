"""The segmentation U-Net (Ronneberger et al., 2015), with residual blocks."""

from itertools import pairwise
from typing import Literal

import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .layers import ResidualBlock, build_conv, to_channels_last

# The prior: about a tenth of the FOV is vessel.
_INITIAL_LOGIT = -2.0


class SegmenterArchitecture(BaseConfig):
    """A segmentation U-Net."""

    patch_size: Literal[1, 2, 4]
    """The stride of the first convolution."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channels of each level. Each further level halves the resolution."""

    @property
    def downsampling_factor(self) -> int:
        """The input width divided by that of the coarsest level."""
        return self.patch_size << (len(self.widths) - 1)


class Segmenter(nn.Module):
    """Maps normalized images to logits (batch, classes, height, width)."""

    def __init__(self, config: SegmenterArchitecture, class_count: int = 1) -> None:
        super().__init__()
        widths, self.patch_size = config.widths, config.patch_size
        self.stem = nn.Conv2d(3, widths[0], self.patch_size + 2, self.patch_size, 1)
        self.down = nn.ModuleList(ResidualBlock(width) for width in widths)
        self.up = nn.ModuleList(ResidualBlock(width) for width in widths)
        self.downsamplers = nn.ModuleList(nn.Conv2d(a, b, 2, 2) for a, b in pairwise(widths))
        self.upsamplers = nn.ModuleList(build_conv(b, 4 * a, 1) for a, b in pairwise(widths))
        self.head = build_conv(widths[0], class_count * self.patch_size**2, zero_init=True)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.stem(to_channels_last(images)), []
        for level, downsampler in zip(self.down, self.downsamplers, strict=False):
            skips.append(level(x))
            x = downsampler(skips[-1])
        x = self.up[-1](self.down[-1](x))
        for depth in reversed(range(len(skips))):
            x = self.up[depth](skips[depth] + F.pixel_shuffle(self.upsamplers[depth](x), 2))
        return F.pixel_shuffle(self.head(x), self.patch_size).float() + _INITIAL_LOGIT
