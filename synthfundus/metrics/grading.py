"""Metrics of an ordinal classifier, vectorized over bootstrap resamples."""

import numpy as np
from scipy.sparse import csr_array

from ..runtime.grades import LabelScale
from .ordinal import compute_qwk


def compute_grading_metrics(
    grades: np.ndarray, logits: np.ndarray, weights: np.ndarray, classes: LabelScale
) -> dict[str, np.ndarray]:
    """Compute QWK, balanced accuracy, AUROC and each grade's recall.

    Args:
        grades: (images,) true grades.
        logits: (images, grade_count - 1). Column k is the logit of "grade > k".
        weights: (resamples, images) sample weights.
        classes: The label scale. Only ICDR defines `auroc_referable`, as grade 2 or higher.

    Returns:
        (resamples,) values by metric name, NaN where a metric is undefined.
    """
    grade_count = len(classes)
    cell_indices = grade_count * grades + (logits > 0).sum(1)
    matrices = _sum_by_bin(weights, cell_indices, grade_count**2)
    matrices = matrices.reshape(-1, grade_count, grade_count)
    auroc_names = ["auroc_any", "auroc_referable"] if classes.is_icdr else ["auroc_any"]
    support = matrices.sum(2)
    with np.errstate(invalid="ignore"):
        recalls = matrices.diagonal(0, 1, 2) / support
        return {
            "qwk": np.where((support > 0).sum(1) > 1, compute_qwk(matrices), np.nan),
            "balanced_accuracy": np.nanmean(recalls, 1),
            **{
                name: _compute_auroc(grades > k, logits[:, k], weights)
                for k, name in enumerate(auroc_names)
            },
            **{f"recall_{grade}": recalls[:, grade] for grade in range(grade_count)},
        }


def _compute_auroc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    distinct_scores, ranks = np.unique(scores, return_inverse=True)
    totals = _sum_by_bin(weights, 2 * ranks + is_positive, 2 * len(distinct_scores))
    negatives, positives = totals[:, ::2], totals[:, 1::2]
    concordant = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return concordant / (positives.sum(1) * negatives.sum(1))


def _sum_by_bin(weights: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    indices = np.arange(len(bins))
    return weights @ csr_array((np.ones(len(bins)), (indices, bins)), (len(bins), bin_count))
