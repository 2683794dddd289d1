"""Affine and colour augmentation of images, and of points on them.

A transform is a (2, 2) matrix that maps output coordinates to input coordinates, in FOV radii from
the centre. An optional third column is a translation.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from ..networks.layers import apply_box_filter
from ..runtime.base_config import BaseConfig
from ..runtime.device import to_device
from .batch import ImageBatch, build_pixel_axis
from .contrast import apply_gaussian_blur

_MAX_LOG_ZOOM, _MAX_LOG_STRETCH, _MAX_TRANSLATION = 0.18, 0.08, 0.12
# A reflex appears where vessels cover this much of a window of this width, in pixels.
_REFLEX_COVERAGE_RANGE, _REFLEX_WIDTH = (0.65, 0.95), 5
# A fraction of the image width.
_REFLEX_BACKGROUND_SIGMA = 1 / 10


class AugmentationConfig(BaseConfig):
    """Random augmentation. Images are also mirrored with probability 0.5."""

    max_rotation_degrees: float = Field(default=180, ge=0, le=180)
    """The largest rotation in either direction."""
    crop_scale: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    """The range of a random crop's width, as a fraction of the image width."""
    color_jitter: float = Field(default=0, ge=0, lt=1)
    """The largest relative change of brightness, contrast and saturation."""
    contrast_jitter: float = Field(default=0.2, ge=0)
    """The standard deviation of the log contrast gain, which keeps haze from predicting grade."""

    def sample_transforms(self, count: int) -> Tensor:
        """Sample rotations (count, 2, 2) or, with cropping, affine transforms (count, 2, 3)."""
        rotations = sample_rotations(count, self.max_rotation_degrees)
        if self.crop_scale == (1, 1):
            return rotations
        scales = torch.empty(count, 1, 1).uniform_(*sorted(self.crop_scale))
        translations = (1 - scales).abs() * (2 * torch.rand(count, 2, 1) - 1)
        return torch.cat([rotations * scales, translations], 2)

    def sample_contrast_gains(self, count: int) -> Tensor:
        """Sample log-normal gains (count, 3, 1, 1) for normalized images."""
        shared, per_channel = torch.randn(count, 1, 1, 1), torch.randn(count, 3, 1, 1)
        return (self.contrast_jitter * shared + self.contrast_jitter / 2 * per_channel).exp()


def jitter_colors(images: ImageBatch, strength: float) -> ImageBatch:
    """Change brightness, contrast and saturation by up to `strength`, and tint by a quarter."""
    if not strength:
        return images
    levels, fov_masks = images.pixels.float(), images.get_fov_masks().permute(0, 2, 3, 1)
    changes = strength * to_device(2 * torch.rand(len(levels), 1, 1, 6) - 1, levels.device)
    brightness, contrast, saturation, tint = changes.split([1, 1, 1, 3], -1)
    gray = levels.mean(3, keepdim=True)
    mean = gray.sum((1, 2), keepdim=True) / fov_masks.sum((1, 2), keepdim=True)
    levels = levels + saturation * (levels - gray) + contrast * (levels - mean)
    levels = levels * (1 + brightness) * (1 + tint / 4) * fov_masks
    return replace(images, pixels=levels.round().clamp(0, 255).byte())


def add_sensor_noise(normalized: Tensor, max_std: float) -> Tensor:
    """Add Gaussian noise of a random strength, with a random correlation between the channels.

    A network could cancel independent noise by averaging the channels.
    """
    strengths, angles = torch.rand_like(normalized[:, :2, :1, :1]).split(1, 1)
    common, independent = torch.randn_like(normalized[:, :1]), torch.randn_like(normalized)
    noise = (angles * torch.pi / 2).cos() * independent + (angles * torch.pi / 2).sin() * common
    return normalized + max_std * strengths * noise


def add_central_reflex(normalized: Tensor, vessel_masks: Tensor, probability: float) -> Tensor:
    """Fade the centre of wide vessels towards the background, in a random subset of the images.

    Young eyes and narrow fields show this reflex, and a segmenter that has not seen it labels
    only the vessel's walls.
    """
    coverage = apply_box_filter(apply_box_filter(vessel_masks, _REFLEX_WIDTH), _REFLEX_WIDTH)
    low, high = _REFLEX_COVERAGE_RANGE
    centers = ((coverage - low) / (high - low)).clamp(0, 1).square()
    strengths = (1 - torch.rand_like(centers[..., :1, :1]) / probability).clamp(min=0)
    background = apply_gaussian_blur(normalized.contiguous(), _REFLEX_BACKGROUND_SIGMA)
    return torch.lerp(normalized, background, strengths * centers)


def build_rotation_matrices(degrees: Tensor, mirrored: Tensor) -> Tensor:
    """Return orthogonal transforms (batch, 2, 2) from angles and mirror flags, both (batch,)."""
    cos, sin, flip = degrees.deg2rad().cos(), degrees.deg2rad().sin(), 1 - 2 * mirrored.float()
    return torch.stack([cos * flip, -sin, sin * flip, cos], 1).view(-1, 2, 2)


def sample_rotations(count: int, max_degrees: float) -> Tensor:
    """Sample rotations (count, 2, 2) within ±`max_degrees`, mirrored with probability 0.5."""
    degrees = (2 * torch.rand(count) - 1) * max_degrees
    return build_rotation_matrices(degrees, torch.rand(count) < 0.5)


def sample_reorientations(count: int, fraction: float) -> Tensor:
    """Sample transforms (count, 2, 2) that rotate with probability `fraction`.

    Half of the rotations are by 180° and half by a uniform angle. The rest are the identity.
    """
    uniform = torch.rand(count)
    degrees = (360 * torch.rand(count)).where(uniform < fraction / 2, 180.0) * (uniform < fraction)
    return build_rotation_matrices(degrees, torch.zeros(count))


def sample_affine_distortions(rotations: Tensor, fraction: float) -> Tensor:
    """Extend `rotations` (count, 2, 2) to transforms (count, 2, 3).

    A `fraction` of them is also zoomed, stretched and translated.
    """
    if not fraction:
        return F.pad(rotations, (0, 1))
    amounts = (2 * torch.rand(len(rotations), 5) - 1) * (torch.rand(len(rotations), 1) < fraction)
    zoom, stretch, translation = amounts.split([1, 2, 2], 1)
    scales = (_MAX_LOG_ZOOM * zoom + _MAX_LOG_STRETCH * stretch).exp()
    return torch.cat([rotations * scales[:, None], _MAX_TRANSLATION * translation[..., None]], 2)


def sample_crop_transforms(transforms: Tensor, crop_fraction: float) -> Tensor:
    """Zoom `transforms` to `crop_fraction` of the width, around random points in the FOV.

    Returns:
        Affine transforms (batch, 2, 3).
    """
    count = len(transforms)
    radii = (1 - crop_fraction / 2) * (crop_fraction < 1) * torch.rand(count).sqrt()
    centers = torch.view_as_real(torch.polar(radii, 2 * torch.pi * torch.rand(count)))
    return torch.cat([transforms[..., :2] * crop_fraction, centers[..., None]], 2)


def warp_images(
    images: Tensor,
    transforms: Tensor,
    mode: str = "bicubic",
    padding: str = "border",
    resolution: int | None = None,
) -> Tensor:
    """Resample images under affine transforms.

    Args:
        images: Float, (batch, channels, width, width).
        transforms: (batch, 2, 2) or (batch, 2, 3).
        mode: The interpolation mode of `grid_sample`.
        padding: The padding mode of `grid_sample`.
        resolution: The output width; by default that of `images`.
    """
    axis = build_pixel_axis(resolution or images.shape[-1], images.device)
    columns = to_device(transforms, images.device)[:, None, None]
    grid = columns[..., 0] * axis[:, None] + columns[..., 1] * axis[:, None, None]
    if transforms.shape[2] == 3:
        grid = grid + columns[..., 2]
    return F.grid_sample(images, grid, mode, padding_mode=padding, align_corners=False)


def warp_points(points: Tensor, transforms: Tensor) -> Tensor:
    """Move `points` (batch, 2) as `warp_images` does under `transforms`."""
    inverse = to_device(transforms[..., :2].inverse(), points.device)
    if transforms.shape[2] == 3:
        points = points - to_device(transforms[..., 2], points.device)
    return (inverse @ points[..., None])[..., 0]


def sample_crops(
    images: Tensor, crop_size: int, crops_per_image: int, alignment: int = 1, mirror: bool = True
) -> Tensor:
    """Sample square crops whose centres lie in the circular FOV.

    Args:
        images: (batch, channels, width, width).
        crop_size: The crops' width in pixels.
        crops_per_image: The number of consecutive crops from each image.
        alignment: The top-left corners are multiples of this.
        mirror: Whether every second crop is mirrored.

    Returns:
        (batch * crops_per_image, channels, crop_size, crop_size).
    """
    width, count = images.shape[-1], len(images) * crops_per_image
    centers = torch.polar(torch.rand(count).sqrt() * 0.45 * width, torch.rand(count) * 2 * torch.pi)
    max_offset = width - crop_size
    corners = (torch.view_as_real(centers) + max_offset / 2).clamp(0, max_offset).long()
    corners -= corners % alignment
    crops = torch.stack(
        [
            images[index // crops_per_image, :, top : top + crop_size, left : left + crop_size]
            for index, (left, top) in enumerate(corners.tolist())
        ]
    )
    if mirror:
        crops[::2] = crops[::2].flip(-1)
    return crops
