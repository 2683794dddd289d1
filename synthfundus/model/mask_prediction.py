"""Segmentation of vessels and lesions with a model's segmenters."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..config.components import LesionSegmenterConfig
from ..networks.layers import apply_box_filter
from ..runtime.device import DeviceContext, get_chunk_size
from ..transforms.batch import ImageBatch
from ..transforms.contrast import normalize_contrast
from ..transforms.mask_cleanup import binarize_vessel_mask
from .checkpoint import Checkpoint
from .components import load_segmenter

# An edit should also remove low-probability lesions.
_EDITING_THRESHOLD = 0.1
# A fraction of the image width. The bright rim of the FOV resembles an exudate.
_RIM_FILTER_WIDTH = 1 / 48


@dataclass(frozen=True)
class MaskPredictor:
    """Runs a vessel or lesion segmenter, for probabilities (batch, classes, size, size)."""

    segmenter: nn.Module
    device_context: DeviceContext

    @torch.no_grad()
    def __call__(self, images: ImageBatch) -> Tensor:
        """Return the probabilities of `images`, which are 0 outside the FOV."""
        return self.predict_normalized(normalize_contrast(images)[0]) * images.get_fov_masks()

    def predict_normalized(self, normalized: Tensor) -> Tensor:
        """Return the probabilities of contrast-normalized images."""
        chunks = normalized.split(get_chunk_size(normalized.device))
        with self.device_context.autocast():
            return torch.cat([*map(self.segmenter, chunks)]).sigmoid()


class LesionPredictor:
    """Predicts boolean masks (batch, 2, resolution, resolution) of red and bright lesions."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.resolution = checkpoint.recipe.get_component(
            "lesion_segmenter", LesionSegmenterConfig
        ).size
        segmenter = load_segmenter(checkpoint, "lesion_segmenter")
        self._predict = MaskPredictor(segmenter, checkpoint.device_context)

    @torch.no_grad()
    def __call__(self, images: ImageBatch, threshold: float = 0.5) -> Tensor:
        images = images.resize(self.resolution)
        filter_width = int(self.resolution * _RIM_FILTER_WIDTH) | 1
        is_interior = apply_box_filter(images.get_fov_masks(), filter_width) > 0.999
        return (self._predict(images) > threshold) & is_interior


def attach_predicted_masks(checkpoint: Checkpoint, images: ImageBatch) -> ImageBatch:
    """Return `images` with the vessel and lesion masks that the model generates, if any."""
    recipe, labelled = checkpoint.recipe, images
    if recipe.pairs:
        predict_vessels = MaskPredictor(load_segmenter(checkpoint), checkpoint.device_context)
        resized = images.resize(recipe.pairs.size)
        maps = (
            x[:, 0].cpu().numpy() for x in (predict_vessels(resized), resized.get_fov_masks() > 0)
        )
        masks = torch.from_numpy(np.stack([*map(binarize_vessel_mask, *maps)]))
        labelled = labelled.with_vessel_masks(masks[:, None].float().to(images.pixels.device))
    if recipe.has_lesions:
        lesion_masks = LesionPredictor(checkpoint)(images, _EDITING_THRESHOLD)
        labelled = labelled.with_lesion_masks(lesion_masks.float())
    return labelled
