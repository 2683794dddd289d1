"""Conversion between users' images and the arrays that the networks take and return."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..ingest.preprocessing import CHECK_RESOLUTION, NATIVE_RESOLUTION, load_photograph
from ..ingest.quality import check_fundus
from ..ingest.records import Rejection
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..transforms.batch import ImageBatch
from ..transforms.fov import FieldOfView, crop_to_fov

OutputType = Literal["pil", "np", "pt"]
ImageInput = Image.Image | PathLike
ImageOutput = list[Image.Image] | np.ndarray | Tensor


class CroppedPhotograph(NamedTuple):
    """uint8 `pixels` (resolution, resolution, 3), and their `fov` in a photograph of `shape`."""

    pixels: np.ndarray
    fov: FieldOfView
    shape: tuple[int, int]

    def to_batch(self, device: torch.device) -> ImageBatch:
        """Return a batch of this one image."""
        apertures = torch.tensor([self.fov.aperture], dtype=torch.float64)
        return ImageBatch(torch.from_numpy(self.pixels)[None].to(device), apertures)


def crop_photographs(
    images: Sequence[ImageInput], resolution: int, native: bool = False
) -> list[CroppedPhotograph]:
    """Crop `images` to their fields of view as `prepare` does.

    Args:
        images: PIL images or paths.
        resolution: The crops' width.
        native: Whether to decode JPEG files at full size, so that `shape` is the file's.

    Raises:
        UserError: If there is no image, or `prepare` would reject one as no fundus photograph.
    """
    if not images:
        raise UserError("images must hold at least one PIL image or path, got an empty list.")
    crops = []
    for index, image in enumerate(images):
        source = image if isinstance(image, Image.Image) else Path(image).expanduser()
        crop = _crop_photograph(source, resolution, native)
        if isinstance(crop, Rejection):
            name = source if isinstance(source, Path) else f"Image {index}"
            reason = ": ".join(filter(None, [crop.reason.replace("_", " "), crop.detail]))
            raise UserError(f"{name} is unusable ({reason}); pass a colour fundus photograph.")
        crops.append(crop)
    return crops


def _crop_photograph(
    source: Image.Image | Path, resolution: int, native: bool
) -> CroppedPhotograph | Rejection:
    loaded = load_photograph(source, NATIVE_RESOLUTION if native else resolution)
    if isinstance(loaded, Rejection):
        return loaded
    image, fov = loaded
    rejection = check_fundus(image, crop_to_fov(image, fov, CHECK_RESOLUTION), fov.aperture)
    pixels = crop_to_fov(image, fov, resolution)
    return rejection or CroppedPhotograph(pixels, fov, (image.height, image.width))


def validate_output_type(output_type: str) -> None:
    """Raise `UserError` unless `output_type` is an `OutputType`."""
    if output_type not in get_args(OutputType):
        raise UserError(f"output_type must be 'pil', 'np' or 'pt', got {output_type!r}.")


def convert_class_ids(arrays: Sequence[np.ndarray], output_type: OutputType) -> ImageOutput:
    """Like `convert_images`, but `np` and `pt` are unscaled int64 (count, height, width)."""
    if output_type == "pil":
        return convert_images(arrays, output_type)
    class_ids = np.stack(arrays).astype(np.int64)
    return class_ids if output_type == "np" else torch.from_numpy(class_ids)


def convert_images(arrays: Sequence[np.ndarray], output_type: OutputType) -> ImageOutput:
    """Convert uint8 images (height, width, 3) or masks (height, width) as diffusers does.

    Returns:
        For `pil`, a list. For `np`, float32 (count, height, width, channels) from 0 to 1. For
        `pt`, the same as a CPU tensor (count, channels, height, width).
    """
    if output_type == "pil":
        return [Image.fromarray(array) for array in arrays]
    values = np.stack([np.atleast_3d(array) for array in arrays]).astype(np.float32) / 255
    return values if output_type == "np" else torch.from_numpy(values).movedim(3, 1).contiguous()
