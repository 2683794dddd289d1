"""Binarization of vessel probabilities into connected trees."""

from functools import lru_cache

import numpy as np
from scipy import ndimage

# Hysteresis: faint pixels join the fragments of a vessel, if enough of its pixels are confident.
_HIGH_THRESHOLD = 0.6
_MIN_CONFIDENT_FRACTION = 0.15
# Fractions of the image width.
_MIN_COMPONENT_SIDE, _RIM_FILTER_WIDTH, _INTERIOR_FILTER_WIDTH = 1 / 48, 1 / 48, 1 / 12


def binarize_vessel_mask(
    probabilities: np.ndarray, fov_mask: np.ndarray, low_threshold: float = 0.3
) -> np.ndarray:
    """Threshold with hysteresis, and remove specks and components that follow the rim.

    Args:
        probabilities: From 0 to 1, (size, size).
        fov_mask: Boolean, (size, size). The shadow at its edge resembles a vessel.
        low_threshold: The probability above which a pixel can extend a vessel.

    Returns:
        A boolean mask (size, size).
    """
    size = len(probabilities)
    inside_rim, interior = _erode_fov(np.packbits(fov_mask).tobytes(), size)
    labels, count = ndimage.label((probabilities > low_threshold) & inside_rim, np.ones((3, 3)))
    areas = np.bincount(labels.ravel(), minlength=count + 1)
    confident_labels = labels[(probabilities > _HIGH_THRESHOLD) & interior]
    confident_areas = np.bincount(confident_labels, minlength=count + 1)
    is_kept = areas >= (size * _MIN_COMPONENT_SIDE) ** 2
    is_kept &= confident_areas >= _MIN_CONFIDENT_FRACTION * areas
    is_kept[0] = False
    return is_kept[labels]


@lru_cache(16)
def _erode_fov(packed_mask: bytes, size: int) -> list[np.ndarray]:
    """Return the FOV without its rim, and its interior. A model generates only a few apertures."""
    fov_mask = np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=size**2).astype(bool)
    return [
        ndimage.minimum_filter(fov_mask.reshape(size, size), int(size * width) | 1, mode="constant")
        for width in (_RIM_FILTER_WIDTH, _INTERIOR_FILTER_WIDTH)
    ]
