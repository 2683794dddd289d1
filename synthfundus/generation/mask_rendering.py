"""`--from-masks`: one image for each of the user's vessel or lesion masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ..config.recipe import Recipe
from ..filters.pipeline import FilterPipeline
from ..ingest.given_masks import GivenMasks, MaskInput, MaskKind
from ..model.checkpoint import Checkpoint
from ..model.generator import SampleRequest
from ..model.inpainting import render_masks
from ..model.lesion_areas import measure_lesion_areas, select_likeliest_grades
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..transforms.batch import ImageBatch
from .planning import plan_balanced_severities
from .rejection_sampling import RejectionSampler


def select_mask_kind(vessels: bool, lesions: bool) -> MaskKind:
    """Return the kind of the given masks: vessels, unless only lesion masks are requested."""
    return "lesions" if lesions and not vessels else "vessels"


def open_given_masks(
    masks: PathLike | Sequence[MaskInput], kind: MaskKind, recipe: Recipe
) -> GivenMasks:
    """Validate `masks`, and that the model of `recipe` can render them.

    Raises:
        UserError: If it cannot, or a mask is invalid.
    """
    if not (recipe.can_inpaint or (recipe.is_cascade and kind == "vessels")):
        raise UserError(
            f"--from-masks needs a model that was trained with given masks, and this {recipe.name} "
            "model has denoiser.inpainting_probability 0; use --model starter, or train one."
        )
    return GivenMasks.open(masks, kind)


def plan_mask_severities(
    given: GivenMasks, count: int, severity: float | None, checkpoint: Checkpoint
) -> np.ndarray:
    """Return `count` severities: `severity`, else balanced or the likeliest for the lesions."""
    recipe = checkpoint.recipe
    if severity is not None:
        recipe.check_severities([severity])
        return np.full(count, severity)
    if given.kind == "vessels" or not recipe.is_graded:
        # Each pass over the masks starts one grade later, so that a mask gets every grade in turn.
        rows = np.arange(count)
        cycle = plan_balanced_severities(len(recipe.classes), recipe)
        return cycle[(rows % len(given) + rows // len(given)) % len(cycle)]
    moments = checkpoint.load_training_statistics().lesion_area_moments
    assert moments is not None
    batches = (given.load_batch([row], recipe.size) for row in range(min(count, len(given))))
    areas = torch.cat([measure_lesion_areas(batch.list_masks()[0]) for batch in batches])
    return np.resize(select_likeliest_grades(areas, moments).double().numpy(), count)


@dataclass(kw_only=True)
class MaskRenderer(RejectionSampler):
    """Samples from the teacher, and outputs each given mask in place of the generated one.

    It rejects nothing. Every mask must get its image, and the copy checks would reject a real
    vessel tree by design; `publish` refuses the set instead.
    """

    given: GivenMasks
    resolution: int

    @classmethod
    def from_sampler(cls, sampler: RejectionSampler, given: GivenMasks, resolution: int) -> Self:
        """Return a renderer with the networks and options of `sampler`."""
        pipeline = FilterPipeline([], grader=sampler.filter_pipeline.grader)
        labeller = replace(sampler.labeller, predict_vessels=None)
        if given.kind == "lesions":
            labeller = replace(labeller, predict_lesions=None)
        unfiltered = replace(
            sampler, filter_pipeline=pipeline, labeller=labeller, fill_batches=False
        )
        return cls(**vars(unfiltered), given=given, resolution=resolution)

    def generate_candidates(
        self, rows: Sequence[int], requests: Sequence[SampleRequest]
    ) -> ImageBatch:
        masks = self.given.load_batch(rows, self.generator.recipe.size)
        return render_masks(self.generator, requests, masks)

    def finish_images(
        self, rows: Sequence[int], images: ImageBatch, severities: Sequence[float]
    ) -> ImageBatch:
        images = super().finish_images(rows, images, severities)
        masks = self.given.load_batch(rows, self.resolution).to(images.pixels.device)
        if self.given.kind == "vessels":
            return replace(images, vessel_masks=masks.vessel_masks)
        return replace(images, lesion_masks=masks.lesion_masks)
