"""Super-resolution networks.

Inputs lie in [-1, 1]. Output image channels have the same range, and a mask channel holds logits.
`pixel_channels` selects from the three image channels and the mask channel, which has index 3.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..runtime.base_config import BaseConfig
from .layers import ResidualBlock, apply_box_filter, build_conv, to_channels_last

# The interpolation residual of a photograph is a few 8-bit levels, too small to learn unamplified.
_DETAIL_GAIN = 16.0
_MASK_LOGIT_SCALE = 4.0
_NEGATIVE_SLOPE = _RESIDUAL_SCALE = 0.2


class UpscalerArchitecture(BaseConfig):
    """A super-resolution network."""

    kind: Literal["plain", "rrdb"]
    """`plain` corrects bicubic interpolation, and `rrdb` is ESRGAN's generator."""
    width: PositiveInt
    """The channels of the hidden layers."""
    blocks: PositiveInt
    """The number of residual blocks."""


class ResidualUpscaler(nn.Module):
    """Predicts the residual of bicubic interpolation, with all layers at the low resolution."""

    def __init__(self, config: UpscalerArchitecture, pixel_channels: range, factor: int) -> None:
        super().__init__()
        self.factor, is_image = factor, torch.tensor(pixel_channels)[:, None, None] < 3
        self.gain = nn.Buffer(torch.where(is_image, _DETAIL_GAIN, 1), persistent=False)
        self.scale = nn.Buffer(torch.where(is_image, 1, _MASK_LOGIT_SCALE), persistent=False)
        self.layers = nn.Sequential(
            build_conv(2 * len(pixel_channels), config.width),
            *(ResidualBlock(config.width) for _ in range(config.blocks)),
            build_conv(config.width, len(pixel_channels) * factor**2, zero_init=True),
            nn.PixelShuffle(factor),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, size, size) to (batch, channels, factor × size, factor × size)."""
        # With so few channels, elementwise operations are several times faster in NCHW.
        x = x.contiguous()
        detail = x - apply_box_filter(x, 3) / apply_box_filter(torch.ones_like(x[:1, :1]), 3)
        residual = self.layers(to_channels_last(torch.cat([x, self.gain * detail], 1)))
        interpolated = F.interpolate(x, scale_factor=self.factor, mode="bicubic")
        return interpolated.addcdiv_(residual.contiguous().float(), self.gain) * self.scale


class _DenseBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        growth = width // 2
        self.layers = nn.ModuleList(build_conv(width + n * growth, growth) for n in range(4))
        self.fuse = build_conv(width + 4 * growth, width)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, F.leaky_relu(layer(features), _NEGATIVE_SLOPE)], 1)
        return x + _RESIDUAL_SCALE * self.fuse(features)


class RrdbUpscaler(nn.Module):
    """ESRGAN's generator (Wang et al., 2018), of residual-in-residual dense blocks."""

    def __init__(self, config: UpscalerArchitecture, pixel_channels: range, factor: int) -> None:
        super().__init__()
        width = config.width
        self.stem = build_conv(len(pixel_channels), width)
        self.merge = build_conv(width, width, zero_init=True)
        self.trunk = nn.ModuleList(
            nn.Sequential(*(_DenseBlock(width) for _ in range(3))) for _ in range(config.blocks)
        )
        layers: list[nn.Module] = []
        for _ in range(factor.bit_length() - 1):
            layers += [nn.Upsample(scale_factor=2), build_conv(width, width)]
            layers += [nn.LeakyReLU(_NEGATIVE_SLOPE)]
        layers += [build_conv(width, width), nn.LeakyReLU(_NEGATIVE_SLOPE)]
        self.head = nn.Sequential(*layers, build_conv(width, len(pixel_channels)))
        for parameter in self.trunk.parameters():  # The paper's small initialization.
            parameter.data.mul_(0.1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (batch, channels, size, size) to (batch, channels, factor × size, factor × size)."""
        x = skip = self.stem(to_channels_last(x))
        for block in self.trunk:
            x = x + _RESIDUAL_SCALE * block(x)
        return self.head(skip + self.merge(x)).float()
