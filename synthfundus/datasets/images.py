"""Decoded images, and their conversion from shard samples and into batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..runtime.threads import map_in_threads
from ..storage.shards import Sample
from ..transforms.batch import ImageBatch
from ..transforms.fov import Aperture, infer_aperture, resize_fov_image

# Pixel values of the `tracing` column, which holds a vessel annotation at its native resolution.
ANNOTATION_OUTSIDE, ANNOTATION_BACKGROUND, ANNOTATION_VESSEL = 0, 128, 255


@dataclass(frozen=True)
class DecodedImage:
    """One image, cropped to its field of view (FOV).

    Attributes:
        index: The image's position in its set or directory.
        pixels: uint8, (size, size, 3).
        aperture: The outline of the FOV.
        grade: The grade, or 0 for an ungraded image, so that an ungraded set is one class.
        columns: The other columns of the image's row.
        fov_extent: The fractions of the source file's width and height that the FOV spans.
        is_counterfactual: Whether the source file is marked as an edit of a real photograph.
        vessel_mask: uint8, (size, size): each pixel's vessel coverage from 0 to 255.
        lesion_png: A generated image's lesion mask, still encoded, because few readers need it.
    """

    index: int
    pixels: np.ndarray
    aperture: Aperture
    grade: int
    columns: dict[str, Any]
    fov_extent: tuple[float, float] = (1, 1)
    is_counterfactual: bool = False
    vessel_mask: np.ndarray | None = None
    lesion_png: bytes | None = None


def collate_images(images: Sequence[DecodedImage], device: torch.device) -> ImageBatch:
    """Stack `images` into a batch on `device`, with vessel masks if every image has one."""
    pixels = torch.from_numpy(np.stack([image.pixels for image in images]))
    apertures = torch.tensor([image.aperture for image in images], dtype=torch.float64)
    masks = [image.vessel_mask for image in images if image.vessel_mask is not None]
    if len(masks) < len(images):
        return ImageBatch(pixels.to(device), apertures)
    vessel_masks = torch.from_numpy(np.stack(masks)).to(device)[:, None] / 255
    return ImageBatch(pixels.to(device), apertures, vessel_masks)


def resize_mask(mask: np.ndarray, resolution: int) -> np.ndarray:
    """Resize a square uint8 `mask` to (resolution, resolution), keeping fractional coverage."""
    method = Image.Resampling.BOX if resolution <= len(mask) else Image.Resampling.BICUBIC
    return np.asarray(Image.fromarray(mask).resize((resolution, resolution), method))


def decode_samples(samples: Iterable[Sample], resolution: int) -> Iterator[DecodedImage]:
    """Decode shard `samples` at `resolution`, in order, using worker threads."""

    def decode_sample(indexed_sample: tuple[int, Sample]) -> DecodedImage:
        index, sample = indexed_sample
        pixels, mask, columns = sample.decode_image(), sample.decode_mask(), dict(sample.columns)
        sides = columns.get("aperture")
        aperture = Aperture(*sides) if sides else infer_aperture(pixels)
        return DecodedImage(
            index,
            resize_fov_image(pixels, aperture, resolution),
            aperture,
            max(sample.label, 0),
            columns,
            vessel_mask=None if mask is None else resize_mask(mask, resolution),
            lesion_png=sample.lesion_mask,
        )

    return map_in_threads(decode_sample, enumerate(samples))
