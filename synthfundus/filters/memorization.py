"""The copy checks, which reject images and masks that repeat the vessels of a training eye."""

from collections.abc import Sequence

from torch import Tensor

from ..config.recipe import Recipe
from ..metrics.vessels import compute_vessel_density
from ..model.lineage import COPY_INDEX, MASK_INDEX
from .base import CalibrationScores, CandidateBatch, Filter, FilterContext, compute_upper_quantile
from .copy_search import MAX_COPY_THRESHOLD, MIN_ALIGNED_SIMILARITY, CopySearch, render_vessel_masks

# Sparser masks identify no one, and match any other nearly empty mask.
_MIN_IDENTIFYING_DENSITY = 0.01


class CopyFilter(Filter):
    """Rejects images that match a training image, in any orientation that the denoiser saw."""

    name, column = "copies", "copy_similarity"
    description = "Highest correlation with the fine detail of a training image"
    is_copy_check = True

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._search = _build_search(context, COPY_INDEX, context.extra_descriptors)

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        return context.checkpoint.has_tensors(COPY_INDEX) or bool(context.extra_descriptors)

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        return self._search(candidates.images.pixels).similarities

    @classmethod
    def select_threshold(cls, scores: CalibrationScores, recipe: Recipe) -> float:
        # A held-out photograph that shows a training eye again must not loosen the check.
        clean = scores.clean.where(scores.clean <= MIN_ALIGNED_SIMILARITY, scores.clean.median())
        # Unweighted, because false positives come from camera reflections and not from disease.
        return min(compute_upper_quantile(clean, recipe.filters.copies), MAX_COPY_THRESHOLD)


class MaskCopyFilter(Filter):
    """Rejects pairs whose vessel mask matches a training mask."""

    name, column = "mask_copies", "mask_copy_similarity"
    description = "Highest correlation of the mask with a training mask"
    is_copy_check = requires_pair_model = True
    threshold_bounds = (0, MAX_COPY_THRESHOLD)

    def __init__(self, context: FilterContext) -> None:
        super().__init__(context)
        self._search = _build_search(context, MASK_INDEX, context.extra_mask_descriptors)

    @classmethod
    def is_applicable(cls, context: FilterContext) -> bool:
        # A published model keeps the file, for its vessel density, without the descriptors.
        return context.pairs and bool(
            context.extra_mask_descriptors or context.checkpoint.load_descriptors(MASK_INDEX)
        )

    def compute_scores(self, candidates: CandidateBatch) -> Tensor:
        images = candidates.images
        similarities = self._search(render_vessel_masks(images).pixels).similarities
        density = compute_vessel_density(images.require_vessel_masks(), images.get_fov_masks())
        return similarities * (density >= _MIN_IDENTIFYING_DENSITY)


def _build_search(context: FilterContext, name: str, extra: Sequence[Tensor]) -> CopySearch:
    index = [*context.checkpoint.load_descriptors(name), *extra]
    config, device_context = context.recipe.denoiser, context.checkpoint.device_context
    upside_down = config.reorientation_probability > 0
    return CopySearch(index, config.max_rotation_degrees, device_context, upside_down)
