"""Measuring and adjusting the sharpness of contrast-normalized images.

Guidance blurs high grades, from which a downstream classifier would learn that blur is disease.
"""

import math

import torch
from torch import Tensor

from .contrast import apply_gaussian_blur

# Fractions of the width. The fine band lies below the first, and the coarse band between the two.
_FINE_SIGMA, _COARSE_SIGMA = 1 / 100, 1 / 25
# A lower gain removes small lesions, and a higher one amplifies decoder artifacts.
_MIN_GAIN, _MAX_GAIN = 0.65, 1.7


def measure_sharpness(normalized: Tensor) -> Tensor:
    """Return the log ratio (batch, 1) of fine to coarse detail, which is invariant to contrast."""
    return _compute_band_ratio(normalized[:, 1], apply_gaussian_blur(normalized[:, 1], _FINE_SIGMA))


def adjust_sharpness(normalized: Tensor, target_sharpness: Tensor) -> Tensor:
    """Scale the fine band of `normalized` towards `target_sharpness` (batch, 1).

    The bands overlap, so the measured sharpness moves about half of the way.
    """
    normalized = normalized.float().contiguous()
    blurred = apply_gaussian_blur(normalized, _FINE_SIGMA)
    log_gain = target_sharpness - _compute_band_ratio(normalized[:, 1], blurred[:, 1])
    gain = log_gain.clamp(math.log(_MIN_GAIN), math.log(_MAX_GAIN)).exp()
    return torch.lerp(blurred, normalized, gain[..., None, None])


def _compute_band_ratio(green: Tensor, blurred: Tensor) -> Tensor:
    width = green.shape[-1]
    center = slice(width // 5, width - width // 5)  # No common aperture cuts this region.
    fine, coarse = (
        band[:, center, center].abs().mean((1, 2)) + 1e-3
        for band in (green - blurred, blurred - apply_gaussian_blur(green, _COARSE_SIGMA))
    )
    return (fine / coarse).log()[:, None]
