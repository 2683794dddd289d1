"""Selecting thresholds on held-out photographs, and auditing them with injected corruptions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..datasets.fundus_dataset import FundusDataset
from ..model.checkpoint import Checkpoint
from ..runtime.grades import LabelScale
from ..storage.manifests import Audit, AuditResult
from ..storage.tensor_io import concatenate_batches
from ..transforms.batch import ImageBatch
from ..transforms.corruptions import add_blur, add_noise
from .base import CalibrationScores, Filter, FilterContext
from .pipeline import FilterPipeline, Scores, find_failures
from .registry import select_filter_classes

MAX_CLEAN_COUNT = 1000
MAX_CORRUPTED_COUNT = 100
_MAX_BLURRED_PASS_RATE = 0.05

Transform = Callable[[ImageBatch], ImageBatch]


class Calibration(NamedTuple):
    """Thresholds by filter name, and the fraction of each audit case that they reject."""

    thresholds: dict[str, float]
    audit: Audit


class ScoredDataset(NamedTuple):
    """A dataset and every filter's scores of its images."""

    scores: Scores
    dataset: FundusDataset


@dataclass(frozen=True)
class Calibrator:
    """Scores real photographs with `filters`, and selects their thresholds."""

    checkpoint: Checkpoint
    filters: Sequence[Filter]
    fixed_thresholds: dict[str, float] = field(default_factory=dict)

    def score_dataset(
        self, dataset: FundusDataset, transform: Transform = lambda images: images
    ) -> ScoredDataset:
        """Score `dataset` after `transform`, with its grades as the target severities."""
        batch_size, pipeline = self.checkpoint.recipe.batch_size, FilterPipeline([*self.filters])
        batches = dataset.iter_batches(batch_size, self.checkpoint.device_context.device)
        scores = [
            pipeline.compute_scores(transform(images), grades.float())
            for images, grades in zip(batches, dataset.grades.split(batch_size), strict=True)
        ]
        return ScoredDataset(concatenate_batches(scores), dataset)

    def calibrate(
        self, cases: dict[str, ScoredDataset], generated_scores: Tensor | None = None
    ) -> Calibration:
        """Select thresholds on `cases["clean"]`, and measure the rejection rates of every case.

        The audit is cross-validated over two folds of patients. Tested on the images that set
        them, thresholds would reject clean images at exactly the configured rate.
        """
        clean_scores, clean = cases["clean"]

        def select_thresholds(rows: Tensor) -> dict[str, float]:
            return {
                f.name: f.select_threshold(
                    CalibrationScores(
                        clean_scores[f.name][rows], clean.grades[rows], generated_scores
                    ),
                    self.checkpoint.recipe,
                )
                for f in self.filters
            } | self.fixed_thresholds

        first_fold_groups = clean.groups.unique()[::2]
        in_first_fold = torch.isin(clean.groups, first_fold_groups)
        thresholds = select_thresholds(torch.ones_like(in_first_fold))
        first_fold_thresholds, second_fold_thresholds = (
            select_thresholds(rows) if rows.any() else thresholds
            for rows in (in_first_fold, ~in_first_fold)
        )
        audit = {}
        for case, (scores, dataset) in cases.items():
            by_first = find_failures(scores, first_fold_thresholds)
            by_second = find_failures(scores, second_fold_thresholds)
            in_first_fold = torch.isin(dataset.groups, first_fold_groups)
            failures = {n: by_second[n].where(in_first_fold, by_first[n]) for n in scores}
            failures["any"] = torch.stack(list(failures.values())).any(0)
            rates = {n: round(float(failed.float().mean()), 4) for n, failed in failures.items()}
            audit[case] = AuditResult(count=len(dataset), rejected=rates)
        return Calibration(thresholds, audit)


def calibrate_image_filters(
    checkpoint: Checkpoint,
    training: FundusDataset,
    held_out: FundusDataset,
    generated_scores: Tensor | None,
    reconstruct: Transform | None = None,
    fixed_thresholds: dict[str, float] | None = None,
) -> Calibration:
    """Calibrate the filters that need no pair model. Corruptions use the global generator.

    Args:
        checkpoint: A model whose networks, copy index and feature Gaussian are already saved.
        training: Its training photographs, which the copy check should reject.
        held_out: Photographs of other patients, which set the thresholds.
        generated_scores: Discriminator scores (count,) of generated images that it was not
            trained on, or None for a model without grades.
        reconstruct: The autoencoder's round trip. The distance filter must then pass
            reconstructed photographs too, as long as blurred ones still fail.
        fixed_thresholds: Thresholds, by filter name, that are audited but not selected.

    Returns:
        The thresholds and their audit.
    """
    context, is_graded = FilterContext(checkpoint), checkpoint.recipe.is_graded
    # Constructing a network consumes random numbers, on which the corruptions must not depend.
    with torch.random.fork_rng(devices=[]):
        filters = [f(context) for f in select_filter_classes(context) if not f.requires_pair_model]
    calibrator = Calibrator(checkpoint, filters, fixed_thresholds or {})
    if is_graded:
        training, held_out = training.select_graded(), held_out.select_graded()
    subset = held_out.select_first(MAX_CORRUPTED_COUNT)
    clean = calibrator.score_dataset(held_out.select_first(MAX_CLEAN_COUNT))
    cases = {"clean": clean}
    if is_graded:
        mislabelled = replace(
            subset, grades=_sample_distant_grades(subset.grades, checkpoint.recipe.classes)
        )
        cases |= {
            "mislabelled": calibrator.score_dataset(mislabelled),
            "blurred": calibrator.score_dataset(subset, add_blur),
            "noisy": calibrator.score_dataset(subset, add_noise),
        }
    if is_graded and reconstruct:
        reconstructed = calibrator.score_dataset(clean.dataset, reconstruct).scores["distance"]
        max_distance = cases["blurred"].scores["distance"].quantile(_MAX_BLURRED_PASS_RATE)
        reconstructed = reconstructed.minimum(max_distance)
        clean.scores["distance"] = clean.scores["distance"].maximum(reconstructed)
    cases["training_images"] = calibrator.score_dataset(training.select_first(MAX_CORRUPTED_COUNT))
    return calibrator.calibrate(cases, generated_scores)


def estimate_calibration_cost(training_count: int, held_out_count: int) -> float:
    """Estimate the cost of indexing and calibration, in single-image grader evaluations."""
    corrupted_count = 4 * min(held_out_count, MAX_CORRUPTED_COUNT)
    return 0.1 * training_count + 1.4 * (min(held_out_count, MAX_CLEAN_COUNT) + corrupted_count)


def _sample_distant_grades(grades: Tensor, classes: LabelScale) -> Tensor:
    is_distant = (torch.tensor(classes.grades) - grades[:, None]).abs() >= classes.min_large_error
    return torch.multinomial(is_distant.float(), 1)[:, 0]
