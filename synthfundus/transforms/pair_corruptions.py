"""Injected corruptions of image-mask pairs, for training and auditing the anatomy filters."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.device import to_device
from .acquisition import locate_optic_discs
from .augmentation import warp_images
from .batch import ImageBatch, build_pixel_axis
from .contrast import apply_gaussian_blur, normalize_contrast

# Fractions of the width.
_MASK_SHIFT, _GAP_PITCH = 1 / 64, 1 / 16
# In FOV radii. Covers an optic disc and the vessels that leave it.
_PATCH_RADIUS = 0.27
_CANDIDATE_POINT_COUNT = 32


def shift_masks(images: ImageBatch) -> ImageBatch:
    """Translate each mask diagonally by 1/64 of the width."""
    shift = max(round(_MASK_SHIFT * images.resolution), 1)
    return _replace_masks(images, images.require_vessel_masks().roll((shift, shift), (2, 3)))


def swap_masks(images: ImageBatch) -> ImageBatch:
    """Give each image its neighbour's mask. A single image gets its own, flipped vertically."""
    masks = images.require_vessel_masks()
    return _replace_masks(images, masks.roll(1, 0) if len(masks) > 1 else masks.flip(2))


def fragment_masks(images: ImageBatch) -> ImageBatch:
    """Erase a grid of thin lines from each mask."""
    pitch = round(_GAP_PITCH * images.resolution)
    positions = torch.arange(images.resolution, device=images.pixels.device)
    is_kept = positions % pitch >= max(pitch // 16, 1)
    return _replace_masks(images, images.require_vessel_masks() * is_kept * is_kept[:, None])


def dilate_masks(images: ImageBatch) -> ImageBatch:
    """Dilate each mask by 1/128 of the width."""
    radius = max(images.resolution // 128, 1)
    masks = images.require_vessel_masks()
    return _replace_masks(images, F.max_pool2d(masks, 2 * radius + 1, 1, radius))


def remove_optic_disc(images: ImageBatch) -> ImageBatch:
    """Cover the optic disc with a patch from another position, in image and mask."""
    discs = locate_optic_discs(normalize_contrast(images)[0], images.get_fov_masks())
    return _copy_pair_patches(images, sample_distant_points(discs), discs)


def duplicate_optic_disc(images: ImageBatch) -> ImageBatch:
    """Copy the optic disc to a second position, in image and mask."""
    discs = locate_optic_discs(normalize_contrast(images)[0], images.get_fov_masks())
    return _copy_pair_patches(images, discs, sample_distant_points(discs))


def sample_distant_points(points: Tensor) -> Tensor:
    """Sample a point in the FOV whose patch avoids that of each of `points` (batch, 2)."""
    shape = len(points), _CANDIDATE_POINT_COUNT
    offsets = torch.polar(0.65 * torch.rand(shape).sqrt(), 2 * torch.pi * torch.rand(shape))
    candidates = to_device(torch.view_as_real(offsets), points.device)
    distances = (candidates - points[:, None]).norm(dim=2).clamp(max=2.1 * _PATCH_RADIUS)
    return candidates[torch.arange(len(points), device=points.device), distances.argmax(1)]


def copy_patches(channels: Tensor, source_points: Tensor, target_points: Tensor) -> Tensor:
    """Blend a circular patch of each image into another position.

    Args:
        channels: (batch, channels, width, width).
        source_points: The centres to copy from, (batch, 2), in FOV radii.
        target_points: The centres to copy to.
    """
    identity = torch.eye(2, device=source_points.device).expand(len(source_points), 2, 2)
    translations = torch.cat([identity, (source_points - target_points)[..., None]], 2)
    distances = compute_distance_maps(target_points, channels.shape[-1])
    weight = (4 - 4 * distances / _PATCH_RADIUS).clamp(0, 1)
    return torch.lerp(channels, warp_images(channels, translations, "nearest"), weight)


def compute_distance_maps(points: Tensor, resolution: int) -> Tensor:
    """Return each pixel's distance (batch, 1, resolution, resolution) from `points`, in radii."""
    axis = build_pixel_axis(resolution, points.device)
    x, y = points.T[..., None, None, None]
    return (axis - x).hypot(axis[:, None] - y)


def _copy_pair_patches(images: ImageBatch, sources: Tensor, targets: Tensor) -> ImageBatch:
    fov_masks, levels = images.get_fov_masks(), images.pixels.permute(0, 3, 1, 2).float()
    # Copy relative to the illumination, or the patch would stand out by its brightness.
    coverage = apply_gaussian_blur(fov_masks, 1 / 6).clamp(min=0.1)
    illumination = (apply_gaussian_blur(levels, 1 / 6) + 1) / coverage
    relative = (levels / illumination).where(fov_masks > 0, 1)
    channels = torch.cat([relative, images.require_vessel_masks()], 1)
    channels = copy_patches(channels, sources, targets) * fov_masks
    pixels = (channels[:, :3] * illumination).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    return ImageBatch(pixels, images.apertures, channels[:, 3:])


def _replace_masks(images: ImageBatch, vessel_masks: Tensor) -> ImageBatch:
    return replace(images, vessel_masks=vessel_masks * images.get_fov_masks())
