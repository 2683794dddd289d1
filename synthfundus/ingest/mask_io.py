"""Decoding and validation of mask files, and their cropping with a photograph's field of view."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from ..datasets.images import ANNOTATION_BACKGROUND, ANNOTATION_OUTSIDE, ANNOTATION_VESSEL
from ..transforms.fov import FieldOfView, crop_to_fov, get_native_fov_mask
from .image_io import open_image, read_orientation
from .records import LesionAnnotation, Rejection, VesselAnnotation

# Values this close to the background are class ids, since no anti-aliased line peaks so low.
_MAX_CLASS_ID = 32
MAX_VESSEL_FRACTION = 0.45
# A width as a fraction of the FOV's diameter, and the fraction of a mask that may be thicker.
_MAX_VESSEL_WIDTH, _MAX_THICK_FRACTION = 0.05, 0.2


class InvalidMaskError(Exception):
    """A mask cannot be used, for the reason in `rejection`."""

    def __init__(self, path: Path, reason: str, problem: str) -> None:
        super().__init__(f"{path} {problem}")
        self.path, self.rejection = path, Rejection(reason, f"{path} {problem}")


@dataclass(frozen=True)
class VesselMask:
    """Boolean `vessels` and `fov_mask` arrays at the photograph's native size."""

    vessels: np.ndarray
    fov_mask: np.ndarray

    def crop(self, fov: FieldOfView, resolution: int) -> np.ndarray:
        """Return uint8 (resolution, resolution) of 0 and 255, cropped as the photograph is."""
        return _crop_mask(self.vessels, fov, resolution) * np.uint8(255)

    def encode_annotation(self) -> np.ndarray:
        """Return both masks as one uint8 array of the `ANNOTATION_*` values."""
        values = np.where(self.vessels, ANNOTATION_VESSEL, ANNOTATION_BACKGROUND)
        return np.where(self.fov_mask, values, ANNOTATION_OUTSIDE).astype(np.uint8)

    def has_vessel_tree(self, fov: FieldOfView) -> bool:
        """Return whether a component spans a quarter of the FOV, as lesions and discs do not."""
        return measure_longest_span(self.vessels) > fov.radius_x / 2


def measure_longest_span(mask: np.ndarray) -> int:
    """Return the largest width or height of a connected component, in pixels."""
    boxes = ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0])
    return max((axis.stop - axis.start for box in boxes for axis in box), default=0)


def has_solid_regions(mask: np.ndarray, fov_diameter: float) -> bool:
    """Return whether much of `mask` is thicker than any vessel."""
    thick = ndimage.minimum_filter(mask, max(round(_MAX_VESSEL_WIDTH * fov_diameter), 5))
    return bool(thick.sum() > _MAX_THICK_FRACTION * mask.sum())


def read_vessel_mask(
    annotation: VesselAnnotation, photograph: Path, size: tuple[int, int], fov: FieldOfView
) -> VesselMask:
    """Read the vessel mask of a `photograph` whose `size` is (width, height).

    Raises:
        InvalidMaskError: A file is unreadable, does not fit the photograph, or shows no vessels.
    """
    path = annotation.vessel_path
    vessels, fov_mask = _read_mask(path, photograph, size), get_native_fov_mask(fov, size)
    if not vessels.any():
        raise InvalidMaskError(path, "empty_mask", "has only one colour")
    # A field-of-view mask is uniform inside the FOV, so it reads as empty or as full there.
    interior = ndimage.minimum_filter(fov_mask, max(size) // 16 | 1, mode="constant")
    if not 0 < (vessels & interior).sum() <= MAX_VESSEL_FRACTION * interior.sum():
        raise InvalidMaskError(path, "not_vessels", "outlines the field of view, not its vessels")
    if has_solid_regions(vessels, 2 * fov.radius_x):
        raise InvalidMaskError(path, "not_vessels", "shows solid regions, such as an optic disc")
    if annotation.fov_path:
        values = _read_mask(annotation.fov_path, photograph, size)
        given_mask = values == values[int(fov.y), int(fov.x)]
        if given_mask[fov_mask].mean() < 0.5:
            problem = "shows neither vessels nor the field of view"
            raise InvalidMaskError(annotation.fov_path, "not_vessels", problem)
        fov_mask = given_mask
    return VesselMask(vessels, fov_mask)


def read_lesion_mask(
    annotation: LesionAnnotation,
    photograph: Path,
    size: tuple[int, int],
    fov: FieldOfView,
    resolution: int,
) -> np.ndarray:
    """Return uint8 (resolution, resolution) of `Lesion` ids, cropped as the `photograph` is.

    Raises:
        InvalidMaskError: A file is unreadable or does not fit the photograph's `size`.
    """
    class_ids = np.zeros((resolution, resolution), np.uint8)
    # Where classes overlap the lowest id remains, so that microaneurysms, the smallest, survive.
    for lesion, path in reversed(annotation):
        class_ids[_crop_mask(_read_mask(path, photograph, size), fov, resolution)] = lesion
    return class_ids


def binarize_mask(image: Image.Image) -> np.ndarray:
    """Return where `image` differs from its most common colour, as a boolean array.

    Any difference counts among class ids, and over half of the largest difference otherwise.
    """
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32)[..., None]
        values = values * 255 if image.mode == "F" and values.max() <= 1 else values
    else:
        rgba = np.asarray(image.convert("RGBA"), np.float32)
        # Colours are weighted by opacity, since a transparent pixel may hold any colour.
        values = np.dstack([rgba[..., :3] * (rgba[..., 3:] / 255), rgba[..., 3]])
    subsample = values[::5, ::5].reshape(-1, values.shape[2])
    colors, counts = np.unique(subsample, return_counts=True, axis=0)
    distance = np.abs(values - colors[counts.argmax()]).max(2)
    return distance > (0 if distance.max() <= _MAX_CLASS_ID else distance.max() / 2)


def _read_mask(path: Path, photograph: Path, size: tuple[int, int]) -> np.ndarray:
    try:
        with open_image(path) as file:
            mask = binarize_mask(ImageOps.exif_transpose(file))
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        raise InvalidMaskError(path, "unreadable_mask", f"does not decode: {error}") from None
    height, width = mask.shape
    if (width, height) != size:
        problem = f"is {width}x{height} px, but its photograph is {size[0]}x{size[1]}"
        raise InvalidMaskError(path, "mis_sized_mask", problem)
    if read_orientation(path) != read_orientation(photograph):
        problem = "has another EXIF orientation than its photograph; save both upright"
        raise InvalidMaskError(path, "turned_mask", problem)
    return mask


def _crop_mask(mask: np.ndarray, fov: FieldOfView, resolution: int) -> np.ndarray:
    image = Image.fromarray(mask * np.uint8(255)).convert("RGB")
    return crop_to_fov(image, fov, resolution)[..., 0] > 127
