"""Filters on the vessel tree and the optic disc, for models of image and mask pairs.

Their thresholds are bounded. Most held-out masks are the segmenter's own pseudo-labels, so they
agree with it better than any other correct mask would, and in hazy photographs they are sparser
and more fragmented than a generated mask should be.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..metrics.segmentation import compute_dice
from ..metrics.vessels import compute_fragment_fraction, compute_vessel_density
from ..model.components import load_segmenter
from ..model.lineage import MASK_INDEX
from ..model.mask_prediction import MaskPredictor
from ..transforms.batch import ImageBatch
from ..transforms.pair_corruptions import compute_distance_maps
from .base import CandidateBatch, Filter, FilterContext

DISC_RESOLUTION = 64
# In field-of-view radii. Detections closer together than this are one optic disc.
_MIN_DISC_SEPARATION = 0.35


class AnatomyFilter(Filter):
    """A filter of pairs that, with `filters.one_disc`, also applies to generated plain images."""

    requires_pair_model = True

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        return context.pairs or (context.recipe.filters.requires_vessels and context.generated)


class AgreementFilter(AnatomyFilter):
    """Rejects pairs whose mask differs from a segmentation of their image."""

    name, column = "agreement", "mask_error"
    description = "One minus the Dice coefficient of the mask and a segmentation of the image"
    threshold_bounds = (0.25, 0.6)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._predictor = MaskPredictor(load_segmenter(context.checkpoint), self.device_context)

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        # A mask that the set drops is not worth a forward pass of the segmenter.
        return context.pairs

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        images = candidates.images
        predicted = self._predictor.predict_normalized(candidates.contrast_normalized)
        return 1 - compute_dice(predicted * images.get_fov_masks(), images.require_vessel_masks())


class DensityFilter(AnatomyFilter):
    """Rejects masks with far more or far fewer vessel pixels than the training masks."""

    name, column = "density", "density_error"
    description = "Absolute difference between the log vessel density and its training median"
    threshold_bounds = (0.3, math.log(2))

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._median_log_density = context.checkpoint.load_tensors(MASK_INDEX)["log_density"]

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        return (compute_log_density(candidates.images) - self._median_log_density).abs()


class ConnectivityFilter(AnatomyFilter):
    """Rejects masks whose vessels are broken into short fragments."""

    name, column = "connectivity", "fragment_share"
    description = "Fraction of the vessel pixels that lie in short fragments"
    threshold_bounds = (0.1, 0.5)

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        return compute_fragment_fraction(candidates.images.require_vessel_masks())


class DiscFilter(AnatomyFilter):
    """Rejects images with no optic disc, or with two."""

    name, column = "disc", "disc_doubt"
    description = "Near 0 for one optic disc, and near 1 for none or two"
    threshold_bounds = (0.4, 0.6)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._disc_finder = load_segmenter(context.checkpoint, "disc_finder")

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        # It reads no mask, so it also applies to the plain images of an existing set.
        return context.pairs or context.recipe.filters.one_disc

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        downsampled = downsample_for_disc_finder(candidates.contrast_normalized)
        with self.device_context.autocast():
            return compute_disc_score(self._disc_finder(downsampled))


def compute_log_density(images: ImageBatch) -> Tensor:
    """Return the log of the fraction (batch,) of each field of view that is vessel."""
    density = compute_vessel_density(images.require_vessel_masks(), images.get_fov_masks())
    return (density + 1e-3).log()


def downsample_for_disc_finder(normalized: Tensor) -> Tensor:
    """Average-pool images (batch, 3, height, width) to `DISC_RESOLUTION`."""
    return F.adaptive_avg_pool2d(normalized, DISC_RESOLUTION)


def compute_disc_score(logits: Tensor) -> Tensor:
    """Score a disc heatmap by how unlikely it is to show exactly one optic disc.

    Args:
        logits: The disc finder's output (batch, 1, DISC_RESOLUTION, DISC_RESOLUTION).

    Returns:
        The greater (batch,) of one minus the peak probability and the probability of a second,
        separate peak.
    """
    probabilities = F.avg_pool2d(logits.sigmoid(), 3, 1, 1)
    peak, peak_index = probabilities.flatten(1).max(1)
    cells = torch.stack([peak_index % DISC_RESOLUTION, peak_index // DISC_RESOLUTION], 1)
    distances = compute_distance_maps((cells + 0.5) * 2 / DISC_RESOLUTION - 1, DISC_RESOLUTION)
    second_peak = (probabilities * (distances > _MIN_DISC_SEPARATION)).amax((1, 2, 3))
    return torch.maximum(1 - peak, second_peak)
