"""Detection of the field of view (FOV) in an uncropped photograph."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from ..transforms.fov import RIM_MARGIN, Aperture, FieldOfView

_SEARCH_RESOLUTION = 256
_RANSAC_TRIAL_COUNT = 96
_EDGE_TOLERANCE_PX = 1.25
# The minimum increase in a line's foreground length across a flat edge, in radii.
_MIN_FLAT_EDGE_STEP = 0.3
# A tilted ellipse must explain this many times as much of the outline as an axis-aligned one.
_MIN_TILTED_GAIN = 1.1


class _Ellipse(NamedTuple):
    """The points at offset (u, v) from (x, y) with u² + a·v² + e·u·v = radius²."""

    x: float
    y: float
    radius: float
    a: float = 1.0
    e: float = 0.0
    inlier_fraction: float = 0.0


def detect_fov(image: Image.Image) -> FieldOfView | None:
    """Return the FOV of an RGB photograph, or None if no region differs from the background."""
    foreground = _segment_foreground(np.asarray(_make_thumbnail(image)))
    if foreground is None:
        return None
    height, width = foreground.shape
    rows, columns = np.flatnonzero(foreground.any(1)), np.flatnonzero(foreground.any(0))
    left, right, top, bottom = columns[0], columns[-1] + 1, rows[0], rows[-1] + 1
    ellipse = _fit_ellipse(_find_curved_edge(foreground), max(height, width))
    if ellipse is None:  # No curved border is visible, so use the largest inscribed circle.
        radius = min(right - left, bottom - top) / 2
        ellipse = _Ellipse((left + right) / 2, (top + bottom) / 2, radius)
    x, y, radius_x = ellipse[:3]
    radius_y = radius_x / np.sqrt(ellipse.a)
    column_lengths, row_lengths = foreground.sum(0) / radius_y, foreground.sum(1) / radius_x
    aperture = Aperture(
        _measure_aperture_side(column_lengths, x, radius_x),
        _measure_aperture_side(column_lengths[::-1], width - x, radius_x),
        _measure_aperture_side(row_lengths, y, radius_y),
        _measure_aperture_side(row_lengths[::-1], height - y, radius_y),
    )
    scale_x, scale_y = image.width / width, image.height / height
    radii = radius_x * scale_x * RIM_MARGIN, radius_y * scale_y * RIM_MARGIN
    return FieldOfView(x * scale_x, y * scale_y, *radii, aperture)


def crop_tilted_fov(image: Image.Image) -> np.ndarray | None:
    """Resample a FOV that is a tilted ellipse to a circle.

    A FOV is tilted if augmentation sheared the photograph, or rotated one that had been resized to
    another aspect ratio. The crop then equals the original's, up to a rotation.

    Returns:
        A uint8 array, (size, size, 3), or None if an axis-aligned ellipse fits the FOV.
    """
    thumbnail = _make_thumbnail(image)
    if (foreground := _segment_foreground(np.asarray(thumbnail))) is None:
        return None
    points, scale = _find_curved_edge(foreground), max(foreground.shape)
    aligned = _fit_ellipse(points, scale)
    min_inlier_fraction = _MIN_TILTED_GAIN * aligned.inlier_fraction if aligned else 0
    tilted = _fit_ellipse(points, scale, is_tilted=True) if min_inlier_fraction < 1 else None
    if tilted is None or tilted.inlier_fraction < min_inlier_fraction:
        return None
    quadratic_form = np.array([[1, tilted.e / 2], [tilted.e / 2, tilted.a]])
    from_circle = np.linalg.inv(np.linalg.cholesky(quadratic_form).T) * tilted.radius * RIM_MARGIN
    offset = (tilted.x, tilted.y) - from_circle.sum(1)
    coefficients = np.c_[from_circle * 2 / _SEARCH_RESOLUTION, offset].flatten().tolist()
    size, method = (_SEARCH_RESOLUTION, _SEARCH_RESOLUTION), Image.Transform.AFFINE
    return np.array(thumbnail.transform(size, method, coefficients, Image.Resampling.BILINEAR))


def _make_thumbnail(image: Image.Image) -> Image.Image:
    return image.reduce(max(1, min(image.size) // _SEARCH_RESOLUTION))


def _segment_foreground(pixels: np.ndarray) -> np.ndarray | None:
    """Return the largest connected region that differs from the black or white background."""
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    red, green, blue = np.moveaxis(255 - pixels if np.median(corners) > 245 else pixels, 2, 0)
    intensity = np.maximum(np.maximum(red, green), blue)
    background, retina = np.percentile(intensity[::2, ::2], [1, 80])
    if background > 0.4 * retina and background > 40:  # The retina fills the image.
        return np.ones(intensity.shape, bool)
    foreground = intensity > background + max(5, 0.11 * (retina - background))
    regions, region_count = ndimage.label(ndimage.minimum_filter(foreground, 3))
    if region_count == 0:
        return None
    largest = ndimage.maximum_filter(regions == np.bincount(regions[regions > 0]).argmax(), 3)
    is_wide_enough = min(largest.any(0).sum(), largest.any(1).sum()) >= 16
    return largest if is_wide_enough and largest.mean() > 0.05 else None


def _find_curved_edge(foreground: np.ndarray) -> np.ndarray:
    """Return the outline's points, (count, 2), except flat edges on its bounding box."""
    height, width = foreground.shape
    rows, columns = np.flatnonzero(foreground.any(1)), np.flatnonzero(foreground.any(0))
    by_row, by_column = foreground[rows], foreground[:, columns]
    x = np.r_[by_row.argmax(1), width - by_row[:, ::-1].argmax(1), columns + 0.5, columns + 0.5]
    y = np.r_[rows + 0.5, rows + 0.5, by_column.argmax(0), height - by_column[::-1].argmax(0)]
    is_curved = (x > columns[0] + 1) & (x < columns[-1]) & (y > rows[0] + 1) & (y < rows[-1])
    return np.c_[x, y][is_curved]


def _fit_ellipse(points: np.ndarray, scale: int, is_tilted: bool = False) -> _Ellipse | None:
    """Fit x² + ay² + bx + cy + d + exy = 0 with RANSAC, which ignores notches, shadows and text.

    The coefficient e is 0 unless `is_tilted`.
    """
    if len(points) < scale / 6:
        return None
    x, y = points.T / scale
    terms, target = np.c_[y**2, x, y, np.ones_like(x), x * y][:, : 4 + is_tilted], -(x**2)

    def find_inliers(conics: np.ndarray) -> np.ndarray:
        a, b, c, _, *tilt = conics.T[..., None]
        e = sum(tilt)
        gradient_norm = np.hypot(2 * x + b + e * y, 2 * a * y + c + e * x)
        is_near = np.abs(conics @ terms.T - target) * scale < _EDGE_TOLERANCE_PX * gradient_norm
        return is_near & (a > 0.25) & (a < 4) & (e**2 < 1.5 * a)

    shape = _RANSAC_TRIAL_COUNT * (1 + is_tilted), terms.shape[1]
    subsets = np.random.default_rng(0).integers(len(x), size=shape)
    trials = find_inliers((np.linalg.pinv(terms[subsets]) @ target[subsets, None])[..., 0])
    inliers = trials[trials.sum(1).argmax()]
    for _ in range(2):
        if inliers.mean() < 0.25:
            return None
        conic = np.linalg.lstsq(terms[inliers], target[inliers])[0]
        inliers = find_inliers(conic[None])[0]
    if not inliers.any():
        return None
    a, b, c, d, e = (*conic, 0.0)[:5]
    center_y = (e * b / 2 - c) / (2 * a - e**2 / 2)
    center_x = -(b + e * center_y) / 2
    radius = np.sqrt(max(center_x**2 + a * center_y**2 + e * center_x * center_y - d, 0))
    if not (0.1 < radius < 1 and 0 < center_x < 1 and 0 < center_y < 1):
        return None
    return _Ellipse(center_x * scale, center_y * scale, radius * scale, a, e, inliers.mean())


def _measure_aperture_side(line_lengths: np.ndarray, center: float, radius: float) -> float:
    """Return one side of the aperture from each line's foreground length, outermost line first."""

    def is_flat_edge(line: int) -> bool:
        # A flat edge spans its whole chord at once, whereas a shadow's length grows gradually.
        chord = 2 * np.sqrt(max(1 - ((center - line) / radius) ** 2, 0))
        return bool(line_lengths[line + 2] > 0.85 * chord)

    edge = int(np.flatnonzero(line_lengths)[0])
    if not is_flat_edge(edge):
        # Text that touches a flat edge is foreground too, but it covers only part of each line.
        lines = range(edge + 1, min(int(center - 0.4 * radius), len(line_lengths) - 2))
        steps = (n for n in lines if line_lengths[n] - line_lengths[n - 1] > _MIN_FLAT_EDGE_STEP)
        edge = next(filter(is_flat_edge, steps), 0)
    distance = (center - edge) / radius
    return 1.0 if distance > RIM_MARGIN else round(float(distance), 2)
