"""Invertible contrast normalization: remove the mean colour and the frame, and amplify detail.

Vessels and lesions are faint. On raw pixels the rim and the illumination would dominate a loss, and
a grader could recognise the camera instead of the disease.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .batch import ImageBatch

DETAIL_GAIN = 5.0
# Lengths are fractions of the image width, so that the result does not depend on the resolution.
DETAIL_SIGMA = 1 / 32
# Added to the brightness before dividing by it, which limits noise gain in dark photographs.
_BRIGHTNESS_OFFSET = 0.1
# Gives normalized photographs a standard deviation near 0.5.
_OUTPUT_SCALE = 2.0


def normalize_contrast(images: ImageBatch) -> tuple[Tensor, Tensor]:
    """Subtract the mean colour, divide by the brightness, fill the frame and amplify detail.

    Returns:
        The normalized images (batch, 3, resolution, resolution), and their mean colours (batch, 3)
        from 0 to 1.
    """
    normalized, mean_colors = zip(*map(_normalize_chunk, images.iter_chunks()), strict=True)
    return torch.cat(normalized), torch.cat(mean_colors)


def _normalize_chunk(images: ImageBatch) -> tuple[Tensor, Tensor]:
    fov_masks = images.get_fov_masks()
    x = images.pixels.permute(0, 3, 1, 2).contiguous() * (fov_masks / 255)
    mean_colors = x.sum((2, 3)) / fov_masks.sum((2, 3))
    gain = _OUTPUT_SCALE / _compute_brightness(mean_colors)
    centered = (x - mean_colors[..., None, None]) * fov_masks * gain
    coverage = apply_gaussian_blur(fov_masks, DETAIL_SIGMA) + 0.02
    fill = apply_gaussian_blur(centered, DETAIL_SIGMA) / coverage
    filled = torch.addcmul(centered, fill, 1 - fov_masks)
    return torch.lerp(apply_gaussian_blur(filled, DETAIL_SIGMA), filled, DETAIL_GAIN), mean_colors


def denormalize_contrast(normalized: Tensor, mean_colors: Tensor, fov_masks: Tensor) -> Tensor:
    """Invert `normalize_contrast` inside the FOV, with any mean colour and aperture.

    Args:
        normalized: (batch, 3, resolution, resolution).
        mean_colors: (batch, 3), from 0 to 1.
        fov_masks: (batch, 1, resolution, resolution).

    Returns:
        uint8 pixels (batch, resolution, resolution, 3).
    """

    def compute_inverse_response(gaussian: Tensor) -> Tensor:
        return DETAIL_GAIN / (DETAIL_GAIN - (DETAIL_GAIN - 1) * gaussian) - 1

    normalized = normalized.float().contiguous()
    relative = normalized + _filter_spectrum(normalized, DETAIL_SIGMA, compute_inverse_response)
    gain = _compute_brightness(mean_colors) * (255 / (_OUTPUT_SCALE * DETAIL_GAIN))
    levels = torch.addcmul(255 * mean_colors[..., None, None] + 0.5, relative, gain)
    return levels.clamp_(0, 255).mul_(fov_masks).byte().permute(0, 2, 3, 1).contiguous()


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur square `images` (..., width, width) with mirrored edges.

    `sigma` is a fraction of the width.
    """
    return _filter_spectrum(images, sigma, lambda gaussian: gaussian)


def _compute_brightness(mean_colors: Tensor) -> Tensor:
    return (mean_colors.mean(1) + _BRIGHTNESS_OFFSET)[:, None, None, None]


def _filter_spectrum(images: Tensor, sigma: float, response: Callable[[Tensor], Tensor]) -> Tensor:
    """Scale each DCT coefficient by a function of the Gaussian's frequency response."""
    basis, gaussian = _build_dct_basis(images.shape[-1], sigma, images.device)
    with torch.autocast(images.device.type, enabled=False):  # bf16 would cause banding.
        spectrum = basis @ (images @ basis.T)
        return (basis.T @ (spectrum * response(gaussian))) @ basis


@cache
def _build_dct_basis(width: int, sigma: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the DCT basis vectors in the Gaussian's passband, and its 2-D frequency response."""
    frequencies = torch.arange(min(width, math.ceil(1.25 / sigma))) * math.pi
    basis = torch.cos(frequencies[:, None] * (torch.arange(width) + 0.5) / width)
    response = torch.exp(-((frequencies * sigma) ** 2) / 2)
    basis = basis / basis.norm(dim=1, keepdim=True)
    return basis.to(device), torch.outer(response, response).to(device)
