"""The final masks of accepted images, which must agree with the pixels that are written.

A jointly generated mask steers its image, but the image omits some of its structures and adds
others. The model's segmenters therefore label each accepted image again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ..model.checkpoint import Checkpoint
from ..model.components import load_segmenter
from ..model.mask_prediction import LesionPredictor, MaskPredictor
from ..runtime.device import to_device
from ..runtime.grades import round_to_grade
from ..transforms.batch import ImageBatch


@dataclass(frozen=True)
class MaskLabeller:
    """Refines vessel masks and predicts lesion masks, for each predictor that is present."""

    checkpoint: Checkpoint
    predict_vessels: MaskPredictor | None
    predict_lesions: LesionPredictor | None

    @classmethod
    def load(cls, checkpoint: Checkpoint, *, vessels: bool, lesions: bool) -> Self:
        """Load the segmenters of the masks that the output keeps."""
        predict_vessels = None
        if vessels and checkpoint.recipe.get_pairs().clean_masks:
            predict_vessels = MaskPredictor(load_segmenter(checkpoint), checkpoint.device_context)
        return cls(checkpoint, predict_vessels, LesionPredictor(checkpoint) if lesions else None)

    def __call__(self, images: ImageBatch, severities: Sequence[float]) -> ImageBatch:
        """Return `images` with their final masks, given the severity of each."""
        recipe = self.checkpoint.recipe
        if self.predict_vessels:
            predicted = self.predict_vessels(images.resize(recipe.get_pairs().size))
            predicted = images.with_vessel_masks(predicted).require_vessel_masks()
            # The generated mask bridges gaps, and the prediction adds the vessels that it lacks.
            images = replace(images, vessel_masks=(images.require_vessel_masks() + predicted) / 2)
        if self.predict_lesions:
            # Grade 0 has no lesions by definition.
            is_diseased = [round_to_grade(x) > 0 or not recipe.is_graded for x in severities]
            gates = to_device(torch.tensor(is_diseased).float(), images.pixels.device)
            images = images.with_lesion_masks(
                self.predict_lesions(images) * gates.view(-1, 1, 1, 1)
            )
        return images
