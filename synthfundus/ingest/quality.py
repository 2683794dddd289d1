"""Checks that a cropped image is a colour fundus photograph, and its quality score."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from ..transforms.fov import Aperture, get_aperture_mask, resize_fov_image
from .records import Rejection

# Haze and haemorrhage are signs of advanced disease, so the default drops only featureless images.
DEFAULT_MIN_QUALITY = 0.2

_ANALYSIS_RESOLUTION = 128
# The contrast, as a fraction of the local brightness, that scores 0.5.
_HALF_SCORE_CONTRAST = 0.04
# Grey levels added to the local brightness, so that noise in dark regions is not detail.
_BRIGHTNESS_OFFSET = 20
_MIN_CHROMA, _MIN_PEAK_BRIGHTNESS = 5, 18
# High-pass filtering centres every channel on mid-grey, to within this many levels.
_HIGH_PASS_TOLERANCE = 10


class _Limits(NamedTuple):
    min_redness: float  # (red − blue) / (red + blue)
    max_roughness: float  # The 80th percentile of the local contrast.


# Of 9,710 public photographs, none has a redness below 0.02, a roughness above 0.13 or a chroma
# below 14 levels. A black or white border is evidence of a fundus camera, so it widens the limits.
_LIMITS_WITH_BORDER, _LIMITS_WITHOUT_BORDER = _Limits(-0.1, 0.25), _Limits(0.02, 0.1)


def check_fundus(image: Image.Image, crop: np.ndarray, aperture: Aperture) -> Rejection | None:
    """Return why `image`, whose FOV is `crop`, is not a colour fundus photograph, or None."""
    if _is_high_pass_filtered(image):
        return Rejection("filtered", "it is high-pass filtered; use the original photograph")
    interior = _erode_mask(get_aperture_mask(aperture, _ANALYSIS_RESOLUTION))
    if not interior.any():
        return Rejection("not_fundus", "its field of view is too narrow")
    pixels = resize_fov_image(crop, aperture, _ANALYSIS_RESOLUTION).astype(np.float32)
    red, green, blue = pixels[interior].T
    if pixels.max() < _MIN_PEAK_BRIGHTNESS:
        detail = "it is almost black, as 12-bit data in a 16-bit file is; export it with 8 bits"
        return Rejection("too_dark", detail)
    if np.percentile(np.maximum(abs(red - green), abs(red - blue)), 90) < _MIN_CHROMA:
        return Rejection("not_colour", "it is greyscale, as red-free photographs and scans are")
    limits = _LIMITS_WITH_BORDER if _has_border(image) else _LIMITS_WITHOUT_BORDER
    if (red - blue).sum() < limits.min_redness * (red + blue).sum():
        return Rejection("not_fundus", "it is not reddish")
    brightness = pixels.sum(2) / 3
    contrast = _compute_local_contrast(brightness, brightness)
    if np.percentile(contrast[interior], 80) > limits.max_roughness:
        return Rejection("not_fundus", "it has more edges than a retina")
    return None


def compute_quality(pixels: np.ndarray, fov_mask: np.ndarray) -> float:
    """Score the contrast of vessel-sized detail in the green channel.

    Args:
        pixels: A cropped uint8 image, (size, size, 3).
        fov_mask: Its boolean FOV mask, (size, size).

    Returns:
        A score from 0 (featureless) towards 1. Blur, haze, darkness and glare all lower it.
    """
    shape = _ANALYSIS_RESOLUTION, _ANALYSIS_RESOLUTION
    green = np.asarray(Image.fromarray(pixels[..., 1]).resize(shape, Image.Resampling.BOX), "f4")
    interior = _erode_mask(np.asarray(Image.fromarray(fov_mask).resize(shape)))
    if not interior.any():
        return 0.0
    contrast = _compute_local_contrast(ndimage.gaussian_filter(green, 0.6), green)
    peak_contrast = np.percentile(contrast[interior], 98)
    return float(peak_contrast / (peak_contrast + _HALF_SCORE_CONTRAST))


def _is_high_pass_filtered(image: Image.Image) -> bool:
    """Test the uncropped centre, because filtering also defeats the detection of the FOV."""
    width, height = image.size
    box = width / 4, height / 4, 3 * width / 4, 3 * height / 4
    center = np.asarray(image.resize((32, 32), Image.Resampling.NEAREST, box))
    return bool(np.abs(np.median(center, (0, 1)) - 128).max() < _HIGH_PASS_TOLERANCE)


def _erode_mask(mask: np.ndarray) -> np.ndarray:
    return ndimage.minimum_filter(mask, 15, mode="constant")


def _compute_local_contrast(detail: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    local_mean = ndimage.gaussian_filter(brightness, 2)
    return np.abs(detail - local_mean) / (local_mean + _BRIGHTNESS_OFFSET)


def _has_border(image: Image.Image) -> bool:
    """Return whether three corners are black, or white. The fourth may contain text."""
    positions = [(x, y) for x in (0, image.width - 1) for y in (0, image.height - 1)]
    corners = np.array([image.getpixel(position) for position in positions])
    return bool(max((corners.max(1) < 40).sum(), (corners.min(1) > 235).sum()) >= 3)
