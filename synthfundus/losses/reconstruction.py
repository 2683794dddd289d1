"""Masked, differentiable PSNR and SSIM."""

import torch
import torch.nn.functional as F
from torch import Tensor

_WINDOW_SIZE, _WINDOW_SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def compute_psnr(images: Tensor, reference_images: Tensor, mask: Tensor) -> Tensor:
    """Return each image's peak signal-to-noise ratio (batch,) in decibels.

    Args:
        images: (batch, channels, height, width) in [0, 1].
        reference_images: Same shape and range as `images`.
        mask: (batch, 1, height, width), 1 at the pixels to include.
    """
    return -10 * _compute_masked_mean((images - reference_images).square(), mask).log10()


def compute_ssim(images: Tensor, reference_images: Tensor, mask: Tensor) -> Tensor:
    """Return each image's structural similarity (batch,) (Wang et al., 2004).

    Args:
        images: (batch, channels, height, width) in [0, 1].
        reference_images: Same shape and range as `images`.
        mask: (batch, 1, height, width), 1 at the window centers to include.
    """
    with torch.autocast(images.device.type, enabled=False):  # bf16 underflows the variances.
        x, y = images.float(), reference_images.float()
        mean_x, mean_y, squares, products = map(_filter_gaussian, (x, y, x * x + y * y, x * y))
        mean_squares, mean_products = mean_x**2 + mean_y**2, mean_x * mean_y
        luminance = (2 * mean_products + _C1) / (mean_squares + _C1)
        structure = (2 * (products - mean_products) + _C2) / (squares - mean_squares + _C2)
        return _compute_masked_mean(luminance * structure, F.pad(mask, [-(_WINDOW_SIZE // 2)] * 4))


def _filter_gaussian(maps: Tensor) -> Tensor:
    """Apply the separable Gaussian window without padding, as two matrix products."""

    def build_filter_matrix(length: int) -> Tensor:
        positions = torch.arange(length, device=maps.device)
        offsets = positions - positions[: length - _WINDOW_SIZE + 1, None] - _WINDOW_SIZE // 2
        weights = torch.exp(-((offsets / _WINDOW_SIGMA) ** 2) / 2)
        return F.normalize(weights * (offsets.abs() <= _WINDOW_SIZE // 2), p=1)

    height, width = maps.shape[2:]
    return build_filter_matrix(height) @ maps.contiguous() @ build_filter_matrix(width).T


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values.mean(1, keepdim=True) * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(1)
