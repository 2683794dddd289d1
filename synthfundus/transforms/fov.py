"""Field-of-view (FOV) geometry: aperture masks, cropping and resizing."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

# The FOV's rim blends retina and background, so crops use this fraction of the fitted radius.
RIM_MARGIN = 0.985


class Aperture(NamedTuple):
    """Distance from the FOV's centre to each side, in radii. A value below 1 is a flat edge."""

    left: float = 1.0
    right: float = 1.0
    top: float = 1.0
    bottom: float = 1.0


@dataclass(frozen=True)
class FieldOfView:
    """An axis-aligned ellipse in pixel coordinates. Its radii differ in a distorted image."""

    x: float
    y: float
    radius_x: float
    radius_y: float
    aperture: Aperture


def is_inside_aperture(x: Any, y: Any, aperture: Aperture) -> Any:
    """Return whether points lie inside an aperture.

    Args:
        x: Horizontal offsets from the centre in radii, as an array or a tensor.
        y: Vertical offsets, broadcastable with `x`.
        aperture: The aperture, whose sides may also be broadcastable arrays or tensors.
    """
    within_columns = (-aperture.left <= x) & (x <= aperture.right)
    within_rows = (-aperture.top <= y) & (y <= aperture.bottom)
    return (x**2 + y**2 <= 1) & within_columns & within_rows


@lru_cache(maxsize=256)
def get_aperture_mask(aperture: Aperture, resolution: int) -> np.ndarray:
    """Return the boolean FOV mask of a cropped image, shaped (resolution, resolution)."""
    x = (np.arange(resolution) + 0.5) * 2 / resolution - 1
    return is_inside_aperture(x, x[:, None], aperture)


def get_native_fov_mask(fov: FieldOfView, image_size: tuple[int, int]) -> np.ndarray:
    """Return the boolean FOV mask of an uncropped image whose `image_size` is (width, height)."""
    x = (np.arange(image_size[0]) + 0.5 - fov.x) * RIM_MARGIN / fov.radius_x
    y = (np.arange(image_size[1])[:, None] + 0.5 - fov.y) * RIM_MARGIN / fov.radius_y
    return is_inside_aperture(x, y, fov.aperture)


def infer_aperture(pixels: np.ndarray) -> Aperture:
    """Return the aperture of cropped `pixels`, (size, size, 3), that are black outside the FOV."""
    foreground, radius = pixels.max(2) > 0, len(pixels) / 2
    profiles = foreground.any(0), foreground.any(1)
    margins = [int(line.argmax()) for profile in profiles for line in (profile, profile[::-1])]
    return Aperture(*(1 - margin / radius for margin in margins))


def resize_fov_image(pixels: np.ndarray, aperture: Aperture, resolution: int) -> np.ndarray:
    """Resize cropped uint8 `pixels` to (resolution, resolution, 3), black outside `aperture`."""
    image = Image.fromarray(pixels).resize((resolution, resolution), Image.Resampling.LANCZOS)
    return np.asarray(image) * get_aperture_mask(aperture, resolution)[..., None]


def crop_to_fov(image: Image.Image, fov: FieldOfView, resolution: int) -> np.ndarray:
    """Resample the `fov` of an RGB `image` to a centred circle.

    Returns:
        A uint8 array, (resolution, resolution, 3), that is black outside the aperture.
    """
    center, radii = np.array([fov.x, fov.y]), np.array([fov.radius_x, fov.radius_y])
    box = np.r_[center - radii, center + radii]
    # `crop` pads beyond the image but takes integers; `resize` takes fractions but cannot pad.
    left, top = np.floor(box[:2]).astype(int).tolist()
    right, bottom = np.ceil(box[2:]).astype(int).tolist()
    x0, y0, x1, y1 = box - (left, top, left, top)
    padded = image.crop((left, top, right, bottom))
    square = padded.resize((resolution, resolution), Image.Resampling.LANCZOS, box=(x0, y0, x1, y1))
    return np.asarray(square) * get_aperture_mask(fov.aperture, resolution)[..., None]
