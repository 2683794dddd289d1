"""Statistics of soft vessel masks (batch, 1, resolution, resolution) in [0, 1]."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

# Below 0.5, so that a vessel thinner than one pixel stays connected.
_CONNECTIVITY_THRESHOLD = 0.25
# A connected component that spans a smaller fraction of the image width is a fragment.
_MIN_TREE_EXTENT = 0.25
_MAX_RIDGE_RESOLUTION = 256
_EXTRA_LABELING_ROUNDS = 4


def compute_vessel_density(vessel_masks: Tensor, fov_masks: Tensor) -> Tensor:
    """Return the fraction (batch,) of each field of view that is vessel."""
    return vessel_masks.sum((1, 2, 3)) / fov_masks.sum((1, 2, 3))


def compute_fragment_fraction(vessel_masks: Tensor) -> Tensor:
    """Return the fraction (batch,) of vessel area in small components; 1 for an empty mask."""
    is_vessel, fractions = vessel_masks[:, 0] > _CONNECTIVITY_THRESHOLD, []
    if is_vessel.device.type != "cpu":
        return _compute_fragment_fraction_in_parallel(is_vessel)
    for mask in is_vessel.numpy():
        labels, component_count = ndimage.label(mask, np.ones((3, 3)))
        boxes = ndimage.find_objects(labels)
        extents = np.array([max(axis.stop - axis.start for axis in box) for box in boxes])
        areas = np.bincount(labels.ravel(), minlength=component_count + 1)[1:]
        tree_area = areas[extents >= _MIN_TREE_EXTENT * len(mask)].sum()
        fractions.append(1 - tree_area / max(areas.sum(), 1))
    return torch.tensor(fractions, dtype=torch.float32)


def compute_ridge_correlation(pixels: Tensor, vessel_masks: Tensor) -> Tensor:
    """Return each mask's correlation (batch,) with a black top-hat of the green channel.

    It uses no network, so it can evaluate pairs that a segmenter has filtered.

    Args:
        pixels: (batch, resolution, resolution, 3) uint8 images.
        vessel_masks: The masks of those images.
    """
    resolution = min(vessel_masks.shape[-1], _MAX_RIDGE_RESOLUTION)
    green, masks = (
        F.adaptive_avg_pool2d(x, resolution)
        for x in (pixels[:, None, ..., 1].float(), vessel_masks)
    )
    radius = max(resolution // 64, 1)
    closed = -_dilate(-_dilate(green, radius), radius)
    # The dark rim of the field of view would otherwise respond like a vessel.
    background = F.adaptive_max_pool2d((pixels.amax(3)[:, None] == 0).float(), resolution)
    interior = 1 - _dilate(background, radius)
    ridges, masks = (
        (x - (x * interior).sum((2, 3), True) / interior.sum((2, 3), True).clamp(1)) * interior
        for x in ((closed - green) / (closed + 10), masks)
    )
    return F.cosine_similarity(ridges.flatten(1), masks.flatten(1))


def _compute_fragment_fraction_in_parallel(is_vessel: Tensor) -> Tensor:
    """Label components on a GPU by hooking and pointer jumping (FastSV), with no host round trip.

    Testing for convergence would synchronize, so the round count is fixed. Rounds double the
    distance that labels travel, and too few could only overstate the fraction.
    """
    batch_size, height, width = is_vessel.shape
    indices = torch.arange(height * width, device=is_vessel.device).expand(batch_size, -1)
    labels, is_vessel = indices, is_vessel.flatten(1)
    for _ in range((height * width).bit_length() + _EXTRA_LABELING_ROUNDS):
        grandparents = (labels.gather(1, labels) * is_vessel).view(-1, 1, height, width)
        highest = _dilate(grandparents.float(), 1).flatten(1).long().where(is_vessel, indices)
        labels = labels.scatter_reduce(1, labels, highest, "amax").maximum(highest)

    def compute_extents(coordinates: Tensor) -> Tensor:
        last, first = (
            coordinates.scatter_reduce(1, labels, coordinates, r) for r in ("amax", "amin")
        )
        return (last - first + 1).gather(1, labels)

    extents = compute_extents(indices // width).maximum(compute_extents(indices % width))
    tree_area = (is_vessel & (extents >= _MIN_TREE_EXTENT * height)).sum(1)
    return 1 - tree_area / is_vessel.sum(1).clamp(min=1)


def _dilate(maps: Tensor, radius: int) -> Tensor:
    horizontal = F.max_pool2d(maps, (1, 2 * radius + 1), 1, (0, radius))
    return F.max_pool2d(horizontal, (2 * radius + 1, 1), 1, (radius, 0))
