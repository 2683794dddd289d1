"""Accepted images, and their transfer from the device to the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.threads import map_in_threads
from ..transforms.batch import ImageBatch
from ..transforms.mask_cleanup import binarize_vessel_mask

# A generated thin vessel is fainter than a segmenter's prediction of one.
_LOW_THRESHOLD = 0.15

# A row's `severity`, `seed`, any `laterality`, and its scores, by column name.
Columns = dict[str, Any]


class AcceptedImage(NamedTuple):
    """One row on the host.

    Attributes:
        row: Its row number.
        columns: Its other values.
        pixels: uint8 RGB, (height, width, 3).
        vessel_mask: If requested, uint8 (height, width) of 0 and 255.
        lesion_mask: If requested, uint8 (height, width): 0 for none, 1 for red and 2 for bright.
    """

    row: int
    columns: Columns
    pixels: np.ndarray
    vessel_mask: np.ndarray | None = None
    lesion_mask: np.ndarray | None = None

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to encode, by the name of their field in a shard's `Sample`."""
        arrays = {"png": self.pixels, "mask": self.vessel_mask, "lesion_mask": self.lesion_mask}
        return {name: array for name, array in arrays.items() if array is not None}


class AcceptedBatch(NamedTuple):
    """The accepted candidates of one batch, at the output resolution and still on the device."""

    rows: list[int]
    images: ImageBatch
    columns: list[Columns]
    clean_masks: bool = False

    def to_host(self) -> list[AcceptedImage]:
        """Copy the images and their binarized masks to the host, with one synchronization."""
        images, tensors = self.images, {}
        if images.vessel_masks is not None:
            vessels = images.vessel_masks[:, 0].float()
            tensors["vessel_mask"] = vessels if self.clean_masks else 255 * (vessels > 0.5).byte()
        if images.lesion_masks is not None:
            fractions, channels = images.lesion_masks.max(1)
            tensors["lesion_mask"] = ((channels + 1) * (fractions > 0.5)).byte()
        if self.clean_masks:
            tensors["fov_mask"] = images.get_fov_masks()[:, 0].bool()
        arrays = _download_together(tensors | {"pixels": images.pixels})
        if self.clean_masks:
            rows = zip(arrays["vessel_mask"], arrays.pop("fov_mask"), strict=True)
            cleaned = np.stack(
                [*map_in_threads(lambda row: binarize_vessel_mask(*row, _LOW_THRESHOLD), rows)]
            )
            arrays["vessel_mask"] = cleaned * np.uint8(255)
        return [
            AcceptedImage(row, columns, **{name: array[i] for name, array in arrays.items()})
            for i, (row, columns) in enumerate(zip(self.rows, self.columns, strict=True))
        ]


def _download_together(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy tensors to the host as one buffer. Only the first may be wider than a byte."""
    buffers = [tensor.flatten().view(torch.uint8) for tensor in tensors.values()]
    packed = (torch.cat(buffers) if len(buffers) > 1 else buffers[0]).cpu()
    blocks = packed.split([len(buffer) for buffer in buffers])
    return {
        name: block.view(tensor.dtype).view(tensor.shape).numpy()
        for (name, tensor), block in zip(tensors.items(), blocks, strict=True)
    }
