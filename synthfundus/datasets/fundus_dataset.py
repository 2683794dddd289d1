"""Decoded photographs with random access, and grade-balanced sampling."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..runtime.device import DeviceContext, to_device
from ..runtime.grades import UNGRADED
from ..transforms.batch import ImageBatch


@dataclass(frozen=True)
class FundusDataset:
    """A selection of rows from a memory-mapped pixel cache.

    Attributes:
        pixels: The whole cache, uint8 (cache rows, resolution, resolution, 3).
        rows: The cache row of each example, (n,).
        grades: The grade of each example, or `UNGRADED`, (n,).
        apertures: The field-of-view aperture of each example, (n, 4).
        groups: The patient group of each example, (n,).
        packed_vessel_masks: Bit-packed, of any resolution, uint8 (cache rows, size, size / 8).
        packed_lesion_masks: Likewise, uint8 (cache rows, 2, size, size / 8).
        gpu_pixels: A copy of `pixels` from `cache_on_gpu`.
    """

    pixels: np.ndarray
    rows: Tensor
    grades: Tensor
    apertures: Tensor
    groups: Tensor
    packed_vessel_masks: Tensor | None = None
    packed_lesion_masks: Tensor | None = None
    gpu_pixels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def resolution(self) -> int:
        """The side length of the images in pixels."""
        return self.pixels.shape[1]

    def subset(self, index: Tensor) -> Self:
        """Return the examples selected by an integer or boolean `index`."""
        return replace(
            self,
            rows=self.rows[index],
            grades=self.grades[index],
            apertures=self.apertures[index],
            groups=self.groups[index],
        )

    def select_graded(self) -> Self:
        """Return the examples that have a grade."""
        return self.subset(self.grades != UNGRADED)

    def select_first(self, max_count: int) -> Self:
        """Return the first examples, which are a random sample because `prepare` shuffles rows."""
        return self.subset(torch.arange(min(len(self), max_count)))

    def drop_grades(self) -> Self:
        """Return all examples marked as ungraded."""
        return replace(self, grades=torch.full_like(self.grades, UNGRADED))

    def with_vessel_masks(self, packed_masks: Tensor) -> Self:
        """Return the same examples with a vessel mask for each cache row."""
        return replace(self, packed_vessel_masks=packed_masks)

    def with_lesion_masks(self, packed_masks: Tensor) -> Self:
        """Return the same examples with lesion masks for each cache row."""
        return replace(self, packed_lesion_masks=packed_masks)

    def cache_on_gpu(self, device_context: DeviceContext) -> Self:
        """Return the same examples with their pixels and masks on the GPU, if they fit."""
        if not device_context.can_cache_on_gpu(self.pixels.nbytes):
            return self
        device, masks = device_context.device, (self.packed_vessel_masks, self.packed_lesion_masks)
        vessel_masks, lesion_masks = (None if x is None else x.to(device) for x in masks)
        return replace(
            self,
            gpu_pixels=torch.tensor(self.pixels, device=device),
            packed_vessel_masks=vessel_masks,
            packed_lesion_masks=lesion_masks,
        )

    def get_batch(self, indices: Tensor, device: torch.device) -> ImageBatch:
        """Return the examples at `indices` on `device`, with any masks."""
        rows = self.rows[indices]
        if self.gpu_pixels is None:
            pixels = to_device(torch.from_numpy(self.pixels[rows.numpy()]), device)
        else:
            rows = to_device(rows, device)
            pixels = self.gpu_pixels[rows]
        images = ImageBatch(pixels, self.apertures[indices])
        if self.packed_vessel_masks is not None:
            images = images.with_vessel_masks(
                _unpack_masks(self.packed_vessel_masks[rows, None], device)
            )
        if self.packed_lesion_masks is not None:
            images = images.with_lesion_masks(_unpack_masks(self.packed_lesion_masks[rows], device))
        return images

    def get_resampled_batch(
        self, indices: Tensor, device: torch.device, *resolutions: int
    ) -> ImageBatch:
        """Return the images at `indices`, without masks, resized to each of `resolutions` in turn.

        Resizing runs on the host, so resizing after `get_batch` would wait for the device.
        """
        pixels = torch.from_numpy(self.pixels[self.rows[indices].numpy()])
        images = ImageBatch(pixels, self.apertures[indices])
        return reduce(ImageBatch.resize, resolutions, images).to(device)

    def iter_batches(self, batch_size: int, device: torch.device) -> Iterator[ImageBatch]:
        """Yield all examples in order."""
        index_batches = torch.arange(len(self)).split(batch_size)
        return (self.get_batch(indices, device) for indices in index_batches)


class DatasetSplits(NamedTuple):
    """The training examples and the examples held out for validation and calibration."""

    train: FundusDataset
    held_out: FundusDataset

    def with_vessel_masks(self, packed_masks: Tensor) -> "DatasetSplits":
        """Return both splits with a vessel mask for each cache row."""
        return DatasetSplits(*(split.with_vessel_masks(packed_masks) for split in self))

    def with_lesion_masks(self, packed_masks: Tensor) -> "DatasetSplits":
        """Return both splits with lesion masks for each cache row."""
        return DatasetSplits(*(split.with_lesion_masks(packed_masks) for split in self))


def _unpack_masks(packed_masks: Tensor, device: torch.device) -> Tensor:
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=device)
    return ((to_device(packed_masks, device)[..., None] >> shifts) & 1).flatten(-2).float()


def compute_balanced_weights(grades: Tensor) -> Tensor:
    """Return weights (n,) that sum to 1 for each grade. Ungraded examples get the mean weight."""
    is_graded = grades != UNGRADED
    counts = torch.bincount(grades[is_graded], minlength=1)
    # Ungraded examples are not a class to oversample: they may be a few from another camera.
    mean_weight = (counts > 0).sum() / is_graded.sum() if is_graded.any() else 1.0
    return (1 / counts[grades]).where(is_graded, mean_weight)


def sample_balanced_indices(
    grades: Tensor, count: int, balance: float = 1.0, weights: Tensor | None = None
) -> Tensor:
    """Sample `count` indices into `grades` with replacement.

    A `balance` of 1 makes every grade equally likely, and 0 every example. `weights` (n,) are the
    examples' relative probabilities within each grade.
    """
    probabilities = compute_balanced_weights(grades) ** balance
    if weights is not None:
        _, groups, counts = grades.unique(return_inverse=True, return_counts=True)
        probabilities = probabilities * weights * (counts / groups.bincount(weights))[groups]
    return torch.multinomial(probabilities, count, replacement=True)
