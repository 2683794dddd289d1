"""The lesion masks of prepared photographs: annotated, or else model-labelled."""

from collections.abc import Callable, Sequence
from itertools import batched, compress

import numpy as np
import torch
from torch import Tensor

from ..runtime.device import get_chunk_size
from ..runtime.logging import track_progress
from ..storage.png import decode_png
from ..storage.shards import read_column, read_samples
from ..transforms.batch import LESION_CHANNEL_COUNT, ImageBatch
from .images import collate_images, decode_samples, resize_mask
from .prepared import PreparedDataset

# Maps images to boolean masks (batch, 2, resolution, resolution).
type PredictLesions = Callable[[ImageBatch], Tensor]

# The class ids of the prepared `lesion_mask` column that make up red and bright lesions.
_CLASS_IDS_BY_CHANNEL = (1, 2), (3, 4)
# Those of a generated set's column.
_GENERATED_CLASS_IDS_BY_CHANNEL = (1,), (2,)


def find_annotated_rows(dataset: PreparedDataset) -> Tensor:
    """Return a boolean mask of the trainval rows that have a lesion annotation."""
    return dataset.find_rows_with_value("lesion_mask")


def decode_lesion_annotation(png: bytes, resolution: int) -> np.ndarray:
    """Return a prepared annotation as boolean red and bright masks (2, resolution, resolution)."""
    return _decode_channels(png, _CLASS_IDS_BY_CHANNEL, resolution)


def decode_generated_lesion_mask(png: bytes, resolution: int) -> np.ndarray:
    """Return a generated set's mask as boolean red and bright masks (2, resolution, resolution)."""
    return _decode_channels(png, _GENERATED_CLASS_IDS_BY_CHANNEL, resolution)


def _decode_channels(
    png: bytes, ids_by_channel: Sequence[Sequence[int]], resolution: int
) -> np.ndarray:
    class_ids = decode_png(png)
    channels = (np.isin(class_ids, ids) * np.uint8(255) for ids in ids_by_channel)
    return np.stack([resize_mask(channel, resolution) > 127 for channel in channels])


def load_lesion_masks(
    dataset: PreparedDataset,
    resolution: int,
    predict_lesions: PredictLesions | None,
    device: torch.device,
) -> Tensor:
    """Return each trainval row's bit-packed masks, uint8 (rows, 2, resolution, resolution / 8).

    Grade 0 has no lesions by definition. `predict_lesions` labels the other rows that have no
    annotation; without it they are empty.
    """
    shards, is_annotated = dataset.trainval_shards, find_annotated_rows(dataset)
    is_selected = is_annotated
    if predict_lesions is not None:
        is_selected = is_annotated | (torch.tensor(read_column(shards, "label")) != 0)
    rows = is_selected.nonzero()[:, 0].tolist()
    samples = compress(read_samples(shards), is_selected.tolist())
    shape = len(is_annotated), LESION_CHANNEL_COUNT, resolution, resolution // 8
    packed_masks = np.zeros(shape, np.uint8)
    with track_progress("Segmenting lesions") as update_progress:
        for images in batched(decode_samples(samples, resolution), get_chunk_size(device)):
            if predict_lesions is not None:
                masks = predict_lesions(collate_images(images, device)).cpu()
            for position, image in enumerate(images):
                png = image.columns.get("lesion_mask")
                mask = decode_lesion_annotation(png, resolution) if png else masks[position].numpy()
                packed_masks[rows[image.index]] = np.packbits(mask, -1)
            update_progress(images[-1].index + 1, len(rows))
    return torch.from_numpy(packed_masks)
