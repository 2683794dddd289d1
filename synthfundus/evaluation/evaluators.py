"""Graders that check a set's labels. An evaluator must not have filtered the set."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..datasets.images import DecodedImage, collate_images
from ..features.reference import ReferenceDataset
from ..filters.grader_inference import GraderInference
from ..ingest.lookup import is_trained_on
from ..metrics.linear_probe import RidgeGrader
from ..model.checkpoint import Checkpoint, read_model
from ..model.components import load_grader
from ..model.lineage import get_grader_checksums
from ..runtime.device import DeviceContext
from ..runtime.errors import UserError
from ..storage.manifests import SetManifest
from ..storage.tensor_io import TensorDict
from ..transforms.fov import resize_fov_image


class GradeEvaluator(Protocol):
    """Predicts continuous grades.

    Attributes:
        name: A description for the report.
        held_out_mask: The reference rows (M,) that the evaluator was not trained on.
    """

    name: str
    held_out_mask: Tensor

    def __call__(self, images: Sequence[DecodedImage], extracted: TensorDict) -> Tensor:
        """Return scores (N,) for `images`, given their `FeatureExtractor` output."""

    def score_held_out(self) -> Tensor:
        """Return scores for the rows in `held_out_mask`."""


class LinearProbe:
    """A `GradeEvaluator` fitted by ridge regression on the real training images' features."""

    def __init__(
        self, reference: ReferenceDataset, real_features: TensorDict, extractor_name: str
    ) -> None:
        self.name = f"a linear probe on {extractor_name} features, fitted on real training images"
        self.held_out_mask = reference.get_held_out_mask()
        probe_features = real_features["probe_features"]
        self._held_out_features = probe_features[self.held_out_mask]
        self._regressor = RidgeGrader(
            probe_features, reference.grades, ~self.held_out_mask, grade_count=reference.grade_count
        )

    def __call__(self, images: Sequence[DecodedImage], extracted: TensorDict) -> Tensor:
        return self._regressor(extracted["probe_features"])

    def score_held_out(self) -> Tensor:
        return self._regressor(self._held_out_features)


class CheckpointGrader:
    """A `GradeEvaluator` that runs a trained model's CORAL grader, as the ordinal paper does.

    Args:
        path: The model directory.
        set_manifest: The manifest of the set to evaluate; None for a directory of images.
        reference: The real data, which must be the model's only training data.
        device_context: The device to run on.

    Raises:
        UserError: If the grader is missing, filtered the set, or was trained on other data.
    """

    def __init__(
        self,
        path: Path,
        set_manifest: SetManifest | None,
        reference: ReferenceDataset,
        device_context: DeviceContext,
    ) -> None:
        recipe, self.manifest = read_model(path)
        if recipe.grader is None or not reference.graded:
            raise UserError(f"--judge {path}: the model or the set has no grades; omit --judge.")
        filtering_graders = set(set_manifest.grader_checksums if set_manifest else ())
        if filtering_graders.intersection(get_grader_checksums(self.manifest)):
            raise UserError(
                f"The grader of --judge {path} filtered this set, so it cannot judge it; "
                "pass another model, or omit --judge."
            )
        if self.manifest.parents or not is_trained_on(self.manifest, reference.manifest):
            raise UserError(
                f"--judge {path} was not trained only on {reference.path}, so its held-out images "
                "are unknown; pass its training data as --real, or omit --judge."
            )
        self.name = f"the CORAL grader ({recipe.grader.backbone.name}) of a {recipe.name} model"
        self.held_out_mask = reference.get_held_out_mask(recipe.validation_fraction)
        self._reference, self._recipe, self._device = reference, recipe, device_context.device
        checkpoint = Checkpoint(path, recipe, device_context)
        self._grader = GraderInference(
            load_grader(checkpoint), checkpoint.normalization, device_context
        )

    def __call__(self, images: Sequence[DecodedImage], extracted: TensorDict) -> Tensor:
        resized = [
            replace(image, pixels=resize_fov_image(image.pixels, image.aperture, self._recipe.size))
            for image in images
        ]
        return self._grader(collate_images(resized, self._device)).grades.cpu()

    def score_held_out(self) -> Tensor:
        images = self._reference.iter_images(self.held_out_mask.nonzero()[:, 0])
        return torch.cat([self(batch, {}) for batch in batched(images, self._recipe.batch_size)])
