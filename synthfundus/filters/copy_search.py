"""Nearest-neighbour search for copies of known eyes, by the correlation of fine detail."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ingest.deduplication import SAME_EYE_THRESHOLD
from ..runtime.device import DeviceContext
from ..transforms.batch import ImageBatch
from ..transforms.descriptors import compute_descriptors, compute_detail_maps, describe_detail_maps
from .alignment import AlignedSearch, prepare_queries

DESCRIPTOR_KEY = "descriptors"
# However held-out images score, a similarity at which `prepare` finds one eye is a copy.
MAX_COPY_THRESHOLD = SAME_EYE_THRESHOLD
# Alignment raises the similarity of any two eyes, so it counts only above what chance reaches.
MIN_ALIGNED_SIMILARITY = 0.6
_ROTATION_STEP_DEGREES = 3
_INDEX_BLOCK_ROWS = 8192


class CopyMatches(NamedTuple):
    """Each image's best similarity, its index row, and whether it is mirrored. All (batch,)."""

    similarities: Tensor
    rows: Tensor
    mirrored: Tensor


class CopySearch:
    """Finds each image's most similar row in an index of descriptors.

    Args:
        index: Descriptors (rows, DESCRIPTOR_LENGTH). Several count as their concatenation.
        max_rotation_degrees: Rotations up to this angle are searched, each also mirrored.
        device_context: Where the index is kept and searched.
        upside_down: Whether to search those rotations plus 180 degrees too.
        aligned: Whether to also find shifted, zoomed or further rotated copies, by registration.
    """

    def __init__(
        self,
        index: Tensor | Sequence[Tensor],
        max_rotation_degrees: float,
        device_context: DeviceContext,
        upside_down: bool = False,
        aligned: bool = True,
    ) -> None:
        step_count = math.ceil(max_rotation_degrees / _ROTATION_STEP_DEGREES)
        angles = [float(s * _ROTATION_STEP_DEGREES) for s in range(-step_count, step_count + 1)]
        angles += [180 + angle for angle in angles] * upside_down
        self._orientations = tuple(
            (mirrored, angle) for mirrored in (False, True) for angle in angles
        )
        self._blocks = [
            block.to(device_context.device, device_context.dtype)
            for descriptors in ([index] if isinstance(index, Tensor) else index)
            for block in descriptors.split(_INDEX_BLOCK_ROWS)
        ]
        self._aligned_searches = [AlignedSearch(block) for block in self._blocks if aligned]

    def __call__(self, pixels: Tensor) -> CopyMatches:
        """Search for uint8 images (batch, height, width, 3)."""
        pixels = pixels.to(self._blocks[0].device)
        detail_maps = compute_detail_maps(pixels)
        queries = describe_detail_maps(detail_maps, self._orientations).to(self._blocks[0].dtype)
        aligned_queries = prepare_queries(pixels, detail_maps) if self._aligned_searches else None
        offset, matches = 0, []
        for number, block in enumerate(self._blocks):
            # (batch, 2, rows): the best unmirrored orientation, and the best mirrored one.
            by_mirroring = (queries @ block.T).unflatten(1, (2, -1)).amax(2)
            similarities, indices = by_mirroring.flatten(1).float().max(1)
            matches.append((similarities, offset + indices % len(block), indices >= len(block)))
            if aligned_queries is not None:
                similarities, rows, mirrored = self._aligned_searches[number](aligned_queries)
                similarities = similarities.masked_fill(
                    ~(similarities > MIN_ALIGNED_SIMILARITY), -1
                )
                matches.append((similarities, offset + rows, mirrored))
            offset += len(block)
        columns = [torch.stack(column) for column in zip(*matches, strict=True)]
        best = columns[0].argmax(0, keepdim=True)
        return CopyMatches(*(column.gather(0, best)[0] for column in columns))


def build_copy_index(batches: Iterable[ImageBatch]) -> Tensor:
    """Return the float16 descriptors (count, DESCRIPTOR_LENGTH) of the images, on the CPU."""
    return torch.cat([compute_descriptors(images.pixels)[:, 0].half().cpu() for images in batches])


def render_vessel_masks(images: ImageBatch) -> ImageBatch:
    """Render masks as dark vessels on a grey background, so that image descriptors apply."""
    gray_levels = (200 - 100 * images.require_vessel_masks()[:, 0]).byte()
    return ImageBatch(gray_levels[..., None].expand(-1, -1, -1, 3), images.apertures)
