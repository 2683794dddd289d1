"""The vessel or lesion masks, without photographs, for which `--from-masks` renders images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from PIL import Image, ImageOps

from ..datasets.images import resize_mask
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.checksums import compute_checksum, compute_fingerprint
from ..transforms.batch import LESION_CHANNEL_COUNT, ImageBatch
from ..transforms.fov import Aperture
from .file_listing import list_files
from .image_io import open_image
from .mask_io import MAX_VESSEL_FRACTION, binarize_mask, has_solid_regions, measure_longest_span

type MaskKind = Literal["vessels", "lesions"]
type MaskInput = Image.Image | PathLike

# The fraction of the width that a vessel tree spans, and that lesions do not.
_MIN_TREE_SPAN, _MAX_LESION_SPAN = 0.25, 0.7
# A narrower frame would leave little of the field of view.
_MAX_ASPECT_RATIO = 2


@dataclass(frozen=True)
class GivenMasks:
    """Masks of one `kind`, decoded on demand. Row `r` of a set uses mask `r % len(sources)`.

    A mask is centred in a square, whose inscribed circle becomes the field of view.
    """

    sources: Sequence[Image.Image | Path]
    kind: MaskKind

    @classmethod
    def open(cls, masks: PathLike | Sequence[MaskInput], kind: MaskKind) -> Self:
        """List a directory's images in name order, or take a list of images and paths.

        Raises:
            UserError: If there is no mask, or one is not of `kind`.
        """
        sources: Sequence[Image.Image | Path]
        if isinstance(masks, Sequence) and not isinstance(masks, str):
            sources = [x if isinstance(x, Image.Image) else Path(x).expanduser() for x in masks]
        else:
            sources = list_files(Path(masks).expanduser()).images
        if not sources:
            raise UserError("from_masks must hold at least one mask, got an empty list.")
        given = cls(sources, kind)
        for index in range(len(sources)):
            given._read_channels(index)
        return given

    def __len__(self) -> int:
        return len(self.sources)

    def compute_fingerprint(self) -> str:
        """Return a hash of the kind and the files' content."""
        paths = (source for source in self.sources if isinstance(source, Path))
        return compute_fingerprint([self.kind, *map(compute_checksum, paths)])

    def load_batch(self, rows: Sequence[int], resolution: int) -> ImageBatch:
        """Return black images of `resolution` pixels with the masks and apertures of `rows`."""
        masks, apertures = [], []
        for row in rows:
            channels = self._read_channels(row % len(self))
            height, width = channels.shape[1:]
            side = max(height, width)
            padding = [((side - x) // 2, (side - x + 1) // 2) for x in (height, width)]
            squares = (np.pad(channel * np.uint8(255), padding) for channel in channels)
            masks.append(np.stack([resize_mask(square, resolution) for square in squares]))
            apertures.append(Aperture(*[width / side] * 2, *[height / side] * 2))
        pixels = torch.zeros(len(rows), resolution, resolution, 3, dtype=torch.uint8)
        images = ImageBatch(pixels, torch.tensor(apertures, dtype=torch.float64))
        attach = images.with_vessel_masks if self.kind == "vessels" else images.with_lesion_masks
        return attach(torch.from_numpy(np.stack(masks)) / 255)

    def _read_channels(self, index: int) -> np.ndarray:
        """Return mask `index` as boolean (channels, height, width)."""
        source = self.sources[index]
        name = source if isinstance(source, Path) else f"Mask {index}"
        try:
            image = ImageOps.exif_transpose(
                open_image(source) if isinstance(source, Path) else source
            )
        except Exception as error:  # Pillow's decoders raise many unrelated types.
            raise UserError(f"{name} does not decode as an image: {error}") from None
        if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
            raise UserError(
                f"{name} is {image.width}x{image.height} px; crop it to the field of view."
            )
        read = _read_vessels if self.kind == "vessels" else _read_lesions
        return read(image, str(name))


def _read_vessels(image: Image.Image, name: str) -> np.ndarray:
    vessels, width = binarize_mask(image), max(image.size)
    is_thin = vessels.mean() <= MAX_VESSEL_FRACTION and not has_solid_regions(vessels, width)
    if not is_thin or measure_longest_span(vessels) < _MIN_TREE_SPAN * width:
        raise UserError(
            f"{name} shows no vessel tree; remove it or, for lesion masks, add --masks lesions."
        )
    return vessels[None]


def _read_lesions(image: Image.Image, name: str) -> np.ndarray:
    colors = np.asarray(image.convert("RGB"))
    class_ids = colors[..., 0]
    is_valid = class_ids.max() <= LESION_CHANNEL_COUNT and (colors == colors[..., :1]).all()
    if not is_valid or measure_longest_span(class_ids == 1) > _MAX_LESION_SPAN * max(image.size):
        raise UserError(
            f"{name} is no lesion mask, which is greyscale with 0 for no lesion, 1 for red and 2 "
            "for bright lesions. For vessel masks, add vessels to --masks."
        )
    return np.stack([class_ids == 1 + channel for channel in range(LESION_CHANNEL_COUNT)])
