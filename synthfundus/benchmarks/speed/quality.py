"""The quality of a sampler's unfiltered images, by networks that took no part in generation."""

from statistics import fmean

import torch

from ...features.comparison import MIN_SAMPLE_SIZES
from ...features.extractor import FeatureExtractor
from ...features.reference import ReferenceDataset
from ...generation.unfiltered import sample_unfiltered
from ...metrics.distributions import compute_kid
from ...metrics.linear_probe import RidgeGrader
from ...metrics.ordinal import compute_balanced_qwk
from ...metrics.vessels import (
    compute_fragment_fraction,
    compute_ridge_correlation,
    compute_vessel_density,
)
from ...model.generator import ImageGenerator
from ...runtime.errors import UserError
from ...storage.tensor_io import TensorDict, write_batch_rows
from ...storage.workspace import Workspace

QualityMetrics = dict[str, float]

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 50, 10_000
_MAX_REAL_IMAGES_PER_GRADE = 2500
# The tolerances that define equal quality.
_MAX_RELATIVE_KID_INCREASE, _MAX_QWK_DECREASE = 0.1, 0.03


def validate_sample_count(count: int) -> None:
    """Raise `UserError` unless `count` images can be scored."""
    if not _MIN_IMAGE_COUNT <= count <= _MAX_IMAGE_COUNT:
        raise UserError(
            f"--n must be between {_MIN_IMAGE_COUNT} and {_MAX_IMAGE_COUNT:,}, got {count}."
        )


def keeps_quality(
    metrics: QualityMetrics, reference: QualityMetrics, tolerance_scale: float = 1
) -> bool:
    """Return whether KID and every QWK are within the scaled tolerances of `reference`."""
    kid_tolerance = tolerance_scale * _MAX_RELATIVE_KID_INCREASE * abs(reference["kid"])
    return metrics["kid"] - reference["kid"] <= kid_tolerance and all(
        reference[name] - value <= tolerance_scale * _MAX_QWK_DECREASE
        for name, value in metrics.items()
        if "qwk" in name
    )


class QualityEvaluator:
    """Compares a generator's samples with the `reference` images, in `extractor`'s features."""

    def __init__(
        self, reference: ReferenceDataset, extractor: FeatureExtractor, workspace: Workspace
    ) -> None:
        if torch.bincount(reference.grades).max() < MIN_SAMPLE_SIZES["kid"]:
            raise UserError(f"--real {reference.path} has too few images of any grade for a KID.")
        self._extractor, self._real_grades = extractor, reference.grades
        self._grade_count = reference.grade_count
        self._real = reference.load_features(extractor, workspace)
        self._is_held_out = reference.get_held_out_mask()
        self._probe = RidgeGrader(
            self._real["probe_features"],
            reference.grades,
            ~self._is_held_out,
            grade_count=reference.grade_count,
        )

    def __call__(self, generator: ImageGenerator, count: int, seed: int) -> QualityMetrics:
        """Score `count` images, balanced over grades. Undefined metrics are omitted.

        Returns:
            `kid` (× 1,000, averaged over grades), `grade_qwk` (a probe fitted on real images and
            tested on the samples), `utility_qwk` (the reverse), and `mask_*` statistics for pairs.
        """
        generated = self._extract_features(generator, count, seed)
        grades, kids = generated["grades"], []
        for grade in grades.unique():
            real = self._real["features"][self._real_grades == grade][:_MAX_REAL_IMAGES_PER_GRADE]
            if len(real) >= MIN_SAMPLE_SIZES["kid"]:
                kids.append(1000 * compute_kid(generated["features"][grades == grade], real))
        synthetic_probe = RidgeGrader(
            generated["probe_features"], grades, grade_count=self._grade_count
        )
        metrics = {
            "kid": fmean(kids),
            "grade_qwk": compute_balanced_qwk(
                grades.numpy(), self._probe(generated["probe_features"]).numpy(), self._grade_count
            ),
            "utility_qwk": compute_balanced_qwk(
                self._real_grades[self._is_held_out].numpy(),
                synthetic_probe(self._real["probe_features"][self._is_held_out]).numpy(),
                self._grade_count,
            ),
            **{name: float(x.mean()) for name, x in generated.items() if name.startswith("mask_")},
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def _extract_features(self, generator: ImageGenerator, count: int, seed: int) -> TensorDict:
        columns = TensorDict()
        for start, severities, images in sample_unfiltered(generator, count, seed, "Scoring"):
            batch = self._extractor(images) | {"grades": severities.long()}
            if (masks := images.vessel_masks) is not None:
                batch |= {
                    "mask_fit": compute_ridge_correlation(images.pixels, masks),
                    "mask_density": compute_vessel_density(masks, images.get_fov_masks()),
                    "mask_fragments": compute_fragment_fraction(masks),
                }
            write_batch_rows(columns, batch, start, count)
        return columns
