"""Image descriptors for detecting duplicates and memorized copies.

The dot product of two descriptors is the correlation of the images' fine detail. It is insensitive
to colour, exposure and compression. A descriptor can identify an eye, so it is private data.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_MAP_RESOLUTION = 96
GRID_SIZE, _SHADING_GRID_SIZE = 56, 16
# Half-width and half-height, in FOV radii, of a central window that no common aperture cuts.
WINDOW_HALF_EXTENT = 0.66, 0.55
DESCRIPTOR_LENGTH = GRID_SIZE**2

# Each orientation is (mirrored, rotation in degrees).
Orientations = tuple[tuple[bool, float], ...]
UPRIGHT = ((False, 0.0),)
MIRRORED = ((True, 0.0),)


def compute_descriptors(pixels: Tensor, orientations: Orientations = UPRIGHT) -> Tensor:
    """Describe the fine detail of images.

    Args:
        pixels: uint8, (batch, resolution, resolution, 3).
        orientations: The orientations in which to sample the central window.

    Returns:
        Unit vectors (batch, orientations, DESCRIPTOR_LENGTH).
    """
    return describe_detail_maps(compute_detail_maps(pixels), orientations)


def describe_detail_maps(detail_maps: Tensor, orientations: Orientations) -> Tensor:
    """Like `compute_descriptors`, from the output of `compute_detail_maps`."""
    return _sample_window(detail_maps, orientations, GRID_SIZE)


def compute_shading_descriptors(pixels: Tensor, orientations: Orientations = UPRIGHT) -> Tensor:
    """Like `compute_descriptors`, for low-frequency shading, which survives any compression.

    Shading identifies an exposure, but differs between two exposures of one eye.
    """
    green = _resize_green_channel(pixels)
    shading = _apply_box_blur(green, 7) - _apply_box_blur(green, 15)
    return _sample_window(shading, orientations, _SHADING_GRID_SIZE)


def compute_detail_maps(pixels: Tensor) -> Tensor:
    """Return the band-passed maps (batch, 1, 96, 96) from which descriptors are sampled."""
    green = _resize_green_channel(pixels)
    detail = _apply_box_blur(green, 3) - _apply_box_blur(green, 7)
    # Local normalization keeps the optic disc, which all eyes have, from dominating.
    return detail / (_apply_box_blur(detail.abs(), 11) + 0.15)


@cache
def build_window_points(grid_size: int, device: torch.device) -> Tensor:
    """Return the window's grid_size² points in row order, as complex numbers in FOV radii."""
    axis, (half_width, half_height) = torch.linspace(-1, 1, grid_size), WINDOW_HALF_EXTENT
    return torch.complex(axis * half_width, axis[:, None] * half_height).flatten().to(device)


def _resize_green_channel(pixels: Tensor) -> Tensor:
    green = pixels[:, None, ..., 1].float()
    return F.interpolate(green, _MAP_RESOLUTION, mode="bilinear", antialias=True)


def _sample_window(maps: Tensor, orientations: Orientations, grid_size: int) -> Tensor:
    grid = _build_sampling_grid(orientations, grid_size, maps.device)
    samples = F.grid_sample(maps, grid.expand(len(maps), -1, -1, -1), align_corners=False)[:, 0]
    return F.normalize(samples - samples.mean(2, keepdim=True), dim=2)


def _apply_box_blur(maps: Tensor, width: int) -> Tensor:
    box = _build_box_matrix(width, maps.device)
    return box @ maps @ box.T


@cache
def _build_box_matrix(width: int, device: torch.device) -> Tensor:
    positions = torch.arange(_MAP_RESOLUTION, device=device)
    return F.normalize(((positions - positions[:, None]).abs() <= width // 2).float(), p=1, dim=1)


@cache
def _build_sampling_grid(
    orientations: Orientations, grid_size: int, device: torch.device
) -> Tensor:
    points = build_window_points(grid_size, torch.device("cpu"))
    oriented_points = [
        (-points.conj() if mirrored else points) * torch.exp(1j * torch.tensor(degrees).deg2rad())
        for mirrored, degrees in orientations
    ]
    return torch.view_as_real(torch.stack(oriented_points))[None].to(device)
