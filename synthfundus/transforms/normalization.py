"""The input representations that a recipe's `form` selects for a model's networks."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from ..runtime.device import to_device
from .augmentation import AugmentationConfig, jitter_colors, warp_images
from .batch import ImageBatch
from .contrast import denormalize_contrast, normalize_contrast

NormalizationName = Literal["flat", "raw"]

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalization(ABC):
    """An invertible map from pixels to network inputs (batch, 3, resolution, resolution).

    Attributes:
        removes_acquisition: Whether colour and aperture are removed. If so, the denoiser is
            conditioned on acquisition parameters, and `denormalize` applies them.
    """

    removes_acquisition: bool

    @abstractmethod
    def normalize(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        """Return the normalized images, and the mean colours (batch, 3) for `denormalize`."""

    @abstractmethod
    def denormalize(self, normalized: Tensor, mean_colors: Tensor, fov_masks: Tensor) -> Tensor:
        """Return uint8 pixels (batch, resolution, resolution, 3), black outside `fov_masks`."""

    @abstractmethod
    def warp(self, normalized: Tensor, transforms: Tensor, mode: str) -> Tensor:
        """Apply `warp_images` with the padding that suits this representation."""

    @abstractmethod
    def to_imagenet_input(self, normalized: Tensor) -> Tensor:
        """Convert normalized images for a network that was pretrained on ImageNet."""

    def augment(self, images: ImageBatch, config: AugmentationConfig) -> Tensor:
        """Return normalized images with random colour, geometry and contrast."""
        normalized, _ = self.normalize(jitter_colors(images, config.color_jitter))
        warped = self.warp(normalized, config.sample_transforms(len(images)), "bilinear")
        return warped * to_device(config.sample_contrast_gains(len(images)), warped.device)


class ContrastNormalization(Normalization):
    """`form: flat`. See `normalize_contrast`."""

    removes_acquisition = True

    def normalize(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        return normalize_contrast(images)

    def denormalize(self, normalized: Tensor, mean_colors: Tensor, fov_masks: Tensor) -> Tensor:
        return denormalize_contrast(normalized, mean_colors, fov_masks)

    def warp(self, normalized: Tensor, transforms: Tensor, mode: str) -> Tensor:
        return warp_images(normalized, transforms, mode)

    def to_imagenet_input(self, normalized: Tensor) -> Tensor:
        return normalized


class RangeNormalization(Normalization):
    """`form: raw`. Pixels are scaled to [-1, 1], so the denoiser generates colour and frame."""

    removes_acquisition = False

    def normalize(self, images: ImageBatch) -> tuple[Tensor, Tensor]:
        normalized = images.pixels.permute(0, 3, 1, 2) / 127.5 - 1
        return normalized, torch.zeros_like(normalized[..., 0, 0])

    def denormalize(self, normalized: Tensor, mean_colors: Tensor, fov_masks: Tensor) -> Tensor:
        # The offset is 128 instead of 127.5 because `byte` truncates.
        levels = (normalized.float() * 127.5).add_(128).clamp_(0, 255).mul_(fov_masks)
        return levels.byte().permute(0, 2, 3, 1).contiguous()

    def warp(self, normalized: Tensor, transforms: Tensor, mode: str) -> Tensor:
        return warp_images(normalized + 1, transforms, mode, padding="zeros") - 1

    def to_imagenet_input(self, normalized: Tensor) -> Tensor:
        moments = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD], dtype=normalized.dtype)
        mean, std = to_device(moments, normalized.device)[..., None, None]
        return ((normalized + 1) / 2 - mean) / std


NORMALIZATIONS: dict[NormalizationName, Normalization] = {
    "flat": ContrastNormalization(),
    "raw": RangeNormalization(),
}


def append_mask_channels(normalized: Tensor, images: ImageBatch) -> Tensor:
    """Return a codec's input: three image channels, then any masks scaled to [-1, 1]."""
    return torch.cat([normalized, *(2 * masks - 1 for masks in images.list_masks())], 1)


def extract_masks(channels: Tensor, fov_masks: Tensor) -> Tensor:
    """Invert the scaling of `append_mask_channels` for mask `channels`, within the FOV."""
    return ((channels + 1) / 2).clamp(0, 1) * fov_masks


def to_raw_channels(images: ImageBatch) -> Tensor:
    """Return pixels and any vessel masks in [-1, 1], (batch, 3 or 4, resolution, resolution)."""
    normalized, _ = NORMALIZATIONS["raw"].normalize(images)
    return append_mask_channels(normalized, replace(images, lesion_masks=None))
