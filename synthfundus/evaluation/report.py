"""Computation of an evaluation report."""

from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..datasets.sources import ImageSource
from ..features.comparison import PatientSplits, compare_by_grade, compare_features
from ..features.extractor import FeatureExtractor, stack_haze_features
from ..features.reference import ReferenceDataset
from ..filters.copy_search import CopySearch
from ..ingest.lookup import is_trained_on
from ..metrics.agreement import compute_grade_agreement, compute_shortcut_qwk
from ..runtime.grades import UNGRADED
from ..runtime.logging import log_info
from ..storage.tensor_io import TensorDict
from ..storage.workspace import Workspace
from .copies import compute_baseline_similarities, compute_copy_metrics, find_first_occurrences
from .evaluators import GradeEvaluator, LinearProbe
from .pairs import ReferencePairs, compute_pair_metrics
from .scan import DatasetFeatures, scan_images
from .schema import (
    NearestNeighbor,
    RealSubsetMetrics,
    Report,
    ReportMetrics,
    SharpnessMetrics,
    SourceMetrics,
)
from .verdict import determine_verdict

# The rotation augmentation assumed for an unknown generator.
_DEFAULT_ROTATION_DEGREES = 12


class Evaluation(NamedTuple):
    """A report, each image's nearest real neighbour, and the data for the HTML page."""

    report: Report
    nearest_neighbors: list[NearestNeighbor]
    features: DatasetFeatures


def evaluate_source(
    source: ImageSource,
    reference: ReferenceDataset,
    extractor: FeatureExtractor,
    evaluator: GradeEvaluator | None,
    workspace: Workspace,
) -> Evaluation:
    """Measure the synthetic images of `source` against `reference`.

    Args:
        source: The synthetic images.
        reference: The real images.
        extractor: The feature network.
        evaluator: The grader that checks the labels; None fits a `LinearProbe`.
        workspace: Holds the cache of real features.
    """
    context = extractor.device_context
    lineage = source.manifest.model if source.manifest else None
    fid_gate = source.manifest.fid_gate if source.manifest else None
    # A generator also trains on ungraded images, so the copy search includes them.
    searched = reference.include_ungraded()
    real_features = reference.load_features(extractor, workspace)
    copy_index = searched.load_descriptors(workspace)
    evaluator = evaluator or LinearProbe(reference, real_features, extractor.name)
    denoiser = lineage.recipe.denoiser if lineage else None
    degrees = denoiser.max_rotation_degrees if denoiser else _DEFAULT_ROTATION_DEGREES
    upside_down = bool(denoiser and denoiser.reorientation_probability)
    real_pairs = ReferencePairs.load(reference, degrees, context) if source.has_masks else None
    features = scan_images(
        source.iter_images(reference.resolution),
        sum(source.grade_counts),
        extractor,
        evaluator,
        CopySearch(copy_index, degrees, context, upside_down),
        real_pairs.mask_search if real_pairs else None,
    )
    columns = features.columns

    log_info("Computing metrics")
    grades = columns["grades"].numpy()
    first_rows = find_first_occurrences(columns.pop("descriptors"), context).numpy()
    # Duplicates share a cross-validation fold; otherwise the forest could memorise them.
    groups = np.r_[first_rows, np.arange(len(first_rows), len(grades))]
    held_out = evaluator.held_out_mask if searched is reference else searched.get_held_out_mask()
    train_search = CopySearch(copy_index[~held_out], degrees, context, upside_down)
    baseline = compute_baseline_similarities(searched, train_search, held_out, context.device)
    real_metrics = _RealMetrics(reference, real_features, evaluator)
    overall = real_metrics.measure_subset(torch.ones_like(evaluator.held_out_mask))
    splits = PatientSplits.create(reference.grades, reference.groups)
    metrics: ReportMetrics = {
        "synthfundus_version": version("synthfundus"),
        "extractor": extractor.name,
        "hardware": str(context),
        "size": reference.resolution,
        "graded": source.has_grades,
        "classes": list(reference.manifest.classes),
        "set": {
            "name": source.path.name,
            "count": len(grades),
            "counts": _count_grades(columns["grades"], reference),
            "skipped": dict(source.skipped),
            "fid_gate": fid_gate.model_dump(mode="json") if fid_gate else None,
        },
        "real": {
            "name": reference.path.name,
            "count": len(reference.grades),
            "counts": overall["counts"],
            "sources": [credit.model_dump(mode="json") for credit in reference.manifest.sources],
            "trained_the_model": is_trained_on(lineage, reference.manifest) if lineage else None,
        },
        "realism": compare_by_grade(
            columns["features"], columns["grades"], real_features["features"], splits
        ),
        "grades": {
            "judge": evaluator.name,
            "set": compute_grade_agreement(
                grades, columns["scores"].numpy(), groups, grade_count=reference.grade_count
            ),
            "real": overall["grades"],
        },
        "shortcut": {
            "set": compute_shortcut_qwk(columns["shortcut_features"].numpy(), grades, groups),
            "real": overall["shortcut"],
        },
        "haze": {
            "set": compute_shortcut_qwk(columns["haze_features"].numpy(), grades, groups),
            "real": compute_shortcut_qwk(
                stack_haze_features(real_features).numpy(),
                reference.grades.numpy(),
                reference.groups.numpy(),
            ),
        },
        "sharpness": _summarize_sharpness(columns["sharpness"], real_features["sharpness"]),
        "repeats": {
            "compared": len(first_rows),
            "distinct": int((first_rows == np.arange(len(first_rows))).sum()),
        },
        "copies": compute_copy_metrics(columns["similarities"], baseline),
        "sources": real_metrics.compare_by_source(columns),
    }
    if source.has_masks:
        metrics["pairs"] = compute_pair_metrics(columns, real_pairs)
    report: Report = {**determine_verdict(metrics), **metrics}
    return Evaluation(report, _list_nearest_neighbors(source, columns, searched), features)


class _RealMetrics:
    """Metrics on subsets of the real images."""

    def __init__(
        self, reference: ReferenceDataset, real_features: TensorDict, evaluator: GradeEvaluator
    ) -> None:
        self._reference, self._features = reference, real_features["features"]
        self._held_out = evaluator.held_out_mask
        self._scores = evaluator.score_held_out() if self._held_out.any() else torch.empty(0)
        apertures = torch.tensor(reference.read_column("aperture"))
        self._shortcut_features = torch.cat([apertures, real_features["mean_colors"]], 1)

    def measure_subset(self, row_mask: Tensor) -> RealSubsetMetrics:
        grades, groups = self._reference.grades, self._reference.groups
        scored, scores = row_mask & self._held_out, self._scores[row_mask[self._held_out]]
        return {
            "counts": _count_grades(grades[row_mask], self._reference),
            "grades": compute_grade_agreement(
                grades[scored].numpy(),
                scores.numpy(),
                groups[scored].numpy(),
                grade_count=self._reference.grade_count,
            ),
            "shortcut": compute_shortcut_qwk(
                *(column[row_mask].numpy() for column in (self._shortcut_features, grades, groups))
            ),
        }

    def compare_by_source(self, columns: TensorDict) -> dict[str, SourceMetrics]:
        reference = self._reference
        sources = np.array(reference.read_column("source"))
        searched_sources = np.array(reference.include_ungraded().read_column("source"))
        nearest_sources = searched_sources[columns["nearest_rows"].numpy()]
        names = np.unique(sources).tolist()
        metrics: dict[str, SourceMetrics] = {}
        for name in names if len(names) > 1 else ():
            row_mask = torch.from_numpy(sources == name)
            splits = PatientSplits.create(reference.grades[row_mask], reference.groups[row_mask])
            metrics[name] = {
                **self.measure_subset(row_mask),
                "realism": compare_features(
                    columns["features"], columns["grades"], self._features[row_mask], splits
                ),
                "nearest_share": round(float((nearest_sources == name).mean()), 4),
            }
        return metrics


def _summarize_sharpness(sharpness: Tensor, real_sharpness: Tensor) -> SharpnessMetrics:
    return {
        "median": round(float(sharpness.median()), 4),
        "real_median": round(float(real_sharpness.median()), 4),
        "real_range": np.quantile(real_sharpness.double(), [0.05, 0.95]).round(4).tolist(),
    }


def _list_nearest_neighbors(
    source: ImageSource, columns: TensorDict, reference: ReferenceDataset
) -> list[NearestNeighbor]:
    """List each image's nearest real image, in descending similarity."""
    sources, files, labels = map(reference.read_column, ("source", "file", "label"))
    order = columns["similarities"].argsort(descending=True, stable=True)
    names = ("indices", "grades", "similarities", "nearest_rows", "mirrored")
    return [
        {
            "image": source.get_name(index),
            "grade": grade,
            "similarity": round(similarity, 4),
            "real_row": real_row,
            "real_source": sources[real_row],
            "real_file": files[real_row],
            "real_grade": None if labels[real_row] == UNGRADED else labels[real_row],
            "mirrored": mirrored,
        }
        for index, grade, similarity, real_row, mirrored in zip(
            *(columns[name][order].tolist() for name in names), strict=True
        )
    ]


def _count_grades(grades: Tensor, reference: ReferenceDataset) -> list[int]:
    return torch.bincount(grades, minlength=reference.grade_count).tolist()
