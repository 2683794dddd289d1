"""Contact sheets: captioned grids of images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..runtime.grades import UNGRADED, LabelScale
from .atomic_io import write_atomically
from .shards import Sample

COLUMN_COUNT = 8
_TILE_SIZE = 192
_CAPTION_HEIGHT = 16

# The uint8 images of each row, keyed by one caption or by a tuple with a caption for each image.
SheetRows = Mapping[Any, Sequence[np.ndarray]]


def render_contact_sheet(rows: SheetRows, tile_size: int = _TILE_SIZE) -> Image.Image:
    """Render `rows` with each image resized to `tile_size` pixels."""
    column_count, row_height = max(map(len, rows.values())), tile_size + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (column_count * tile_size, len(rows) * row_height))
    for row, (captions, images) in enumerate(rows.items()):
        for column, caption in enumerate([captions] if isinstance(captions, str) else captions):
            ImageDraw.Draw(sheet).text((column * tile_size + 4, row * row_height + 2), caption)
        for column, pixels in enumerate(images):
            tile = Image.fromarray(pixels).resize((tile_size, tile_size), Image.Resampling.LANCZOS)
            sheet.paste(tile, (column * tile_size, row * row_height + _CAPTION_HEIGHT))
    return sheet


def write_contact_sheet(path: Path, rows: SheetRows) -> None:
    """Write `rows` to `path` as a PNG, atomically."""
    with write_atomically(path) as temporary_path:
        render_contact_sheet(rows).save(temporary_path, "PNG")


def group_samples_by_grade(
    samples: Iterable[Sample], classes: LabelScale
) -> dict[str, list[np.ndarray]]:
    """Return a captioned row of the first samples of each grade. A mask follows its image."""
    rows: dict[int, list[np.ndarray]] = defaultdict(list)
    for sample in samples:
        if len(rows[sample.label]) < COLUMN_COUNT:
            mask = sample.decode_mask()
            rows[sample.label] += [sample.decode_image(), *([] if mask is None else [mask])]
    return {_format_caption(grade, classes): rows[grade][:COLUMN_COUNT] for grade in sorted(rows)}


def overlay_vessel_mask(pixels: np.ndarray, vessel_mask: np.ndarray) -> np.ndarray:
    """Blend `vessel_mask` (height, width), from 0 to 255, in cyan over uint8 RGB `pixels`."""
    opacity = vessel_mask[..., None] * (0.6 / 255)
    return (pixels * (1 - opacity) + np.array([0, 255, 255]) * opacity).astype(np.uint8)


def overlay_lesion_mask(pixels: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Blend red lesions (id 1) in green and bright ones (id 2) in blue over uint8 RGB `pixels`.

    `class_ids` (height, width) may have another resolution.
    """
    resized = Image.fromarray(class_ids).resize(pixels.shape[1::-1], Image.Resampling.NEAREST)
    colors = np.array([[0, 0, 0], [0, 255, 0], [0, 64, 255]])[np.asarray(resized)]
    opacity = 0.6 * colors.any(2, keepdims=True)
    return (pixels * (1 - opacity) + colors * opacity).astype(np.uint8)


def _format_caption(grade: int, classes: LabelScale) -> str:
    return "no grade" if grade == UNGRADED else f"{grade} {classes[grade]}"
