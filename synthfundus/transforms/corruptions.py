"""Injected image corruptions, for training and auditing the quality filters."""

from dataclasses import replace

import torch
from torch import Tensor

from .batch import ImageBatch
from .contrast import apply_gaussian_blur

HEAVY_BLUR_SIGMA = 1 / 64
HEAVY_NOISE_STD = 25.0


def add_blur(images: ImageBatch, sigma: float = HEAVY_BLUR_SIGMA) -> ImageBatch:
    """Blur inside the FOV. `sigma` is a fraction of the width."""
    levels = images.pixels.permute(0, 3, 1, 2).float()
    # Without this normalization the black frame would darken the rim, which is an easier cue.
    coverage = apply_gaussian_blur(images.get_fov_masks(), sigma).clamp(min=0.1)
    return _replace_pixels(images, apply_gaussian_blur(levels, sigma) / coverage)


def add_noise(images: ImageBatch, std: float = HEAVY_NOISE_STD) -> ImageBatch:
    """Add Gaussian noise inside the FOV. `std` is in 8-bit levels."""
    levels = images.pixels.permute(0, 3, 1, 2).float()
    return _replace_pixels(images, levels + std * torch.randn_like(levels))


def corrupt_images(images: ImageBatch, variant_index: int) -> ImageBatch:
    """Add blur (even `variant_index`) or noise (odd), cycling through three strengths."""
    strength = (0.5, 2.0, 1.0)[variant_index // 2 % 3]
    if variant_index % 2:
        return add_noise(images, strength * HEAVY_NOISE_STD)
    return add_blur(images, strength * HEAVY_BLUR_SIGMA)


def _replace_pixels(images: ImageBatch, levels: Tensor) -> ImageBatch:
    pixels = (levels.round().clamp(0, 255) * images.get_fov_masks()).byte().permute(0, 2, 3, 1)
    return replace(images, pixels=pixels)
