"""Prepared photographs with vessel masks, at the resolution of the masks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, compress

import numpy as np
import torch
from torch import Tensor

from ..runtime.logging import track_progress
from ..storage.shards import read_column, read_samples
from ..transforms.batch import ImageBatch
from ..transforms.fov import get_aperture_mask
from ..transforms.mask_cleanup import binarize_vessel_mask
from .images import DecodedImage, collate_images, decode_samples
from .prepared import PreparedDataset

# Maps images to vessel probabilities (batch, 1, resolution, resolution).
type PredictVessels = Callable[[ImageBatch], Tensor]


@dataclass(frozen=True)
class VesselPairDataset:
    """The trainval rows of `dataset` at `resolution`, some of which have vessel annotations."""

    dataset: PreparedDataset
    resolution: int

    @cached_property
    def is_annotated(self) -> Tensor:
        """A boolean mask of the rows that have a vessel annotation."""
        return self.dataset.find_rows_with_value("mask")

    @cached_property
    def is_high_resolution(self) -> Tensor:
        """A boolean mask of the rows whose source field of view spans at least `resolution`."""
        if not (has_fov := self.dataset.find_rows_with_value("field")).any():
            return has_fov  # Data without any masks does not record it.
        radii = torch.tensor(read_column(self.dataset.trainval_shards, "field"))[:, 2:]
        return 2 * radii.amin(1) >= self.resolution

    def list_annotated_sources(self) -> list[str]:
        """Return the sorted names of the sources that have annotations."""
        sources = read_column(self.dataset.trainval_shards, "source")
        return sorted({*compress(sources, self.is_annotated.tolist())})

    def load_masks(self, predict_vessels: PredictVessels | None, device: torch.device) -> Tensor:
        """Return every row's bit-packed mask, uint8 (rows, resolution, resolution / 8).

        Rows without an annotation are model-labelled by `predict_vessels`, or else empty.
        """
        samples, row_count = read_samples(self.dataset.trainval_shards), len(self.is_annotated)
        if predict_vessels is not None:
            images = decode_samples(samples, self.resolution)
            return pack_vessel_masks(images, row_count, predict_vessels, device)
        images = decode_samples((sample for sample in samples if sample.mask), self.resolution)
        masks = torch.zeros(row_count, self.resolution, self.resolution // 8, dtype=torch.uint8)
        annotated_count = int(self.is_annotated.sum())
        masks[self.is_annotated] = pack_vessel_masks(images, annotated_count, None, device)
        return masks


def pack_vessel_masks(
    images: Iterable[DecodedImage],
    image_count: int,
    predict_vessels: PredictVessels | None,
    device: torch.device,
) -> Tensor:
    """Return the bit-packed masks of `images`, uint8 (image_count, resolution, resolution / 8).

    `predict_vessels` labels the images that have no mask, and is required if there are any.
    """
    packed_masks, completed = bytearray(), 0
    with track_progress("Segmenting vessels") as update_progress:
        for batch in batched(images, 1 if device.type == "cpu" else 32):
            unlabelled = [image for image in batch if image.vessel_mask is None]
            predictions = iter(
                predict_vessels(collate_images(unlabelled, device))[:, 0].cpu().numpy()
                if predict_vessels and unlabelled
                else ()
            )
            for image in batch:
                if image.vessel_mask is None:
                    fov_mask = get_aperture_mask(image.aperture, len(image.pixels))
                    mask = binarize_vessel_mask(next(predictions), fov_mask)
                else:
                    mask = image.vessel_mask > 127
                packed_masks += np.packbits(mask, 1).tobytes()
            update_progress(completed := completed + len(batch), image_count)
    return torch.frombuffer(packed_masks, dtype=torch.uint8).view(image_count, len(mask), -1)
