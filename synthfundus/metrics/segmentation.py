"""Metrics of binary segmentation."""

import numpy as np
from torch import Tensor

# Evenly spaced logits, which resolve the small probabilities of a rare class.
_PROBABILITY_BIN_EDGES = 1 / (1 + np.exp(-np.linspace(-12, 12, 255)))


def compute_dice(masks: Tensor, reference_masks: Tensor) -> Tensor:
    """Return the soft Dice coefficient (batch,) of masks (batch, 1, height, width).

    The denominator is squared, so that equal soft masks also score 1.
    """
    squared_sums = (masks.square() + reference_masks.square()).sum((1, 2, 3))
    return 2 * (masks * reference_masks).sum((1, 2, 3)) / (squared_sums + 1e-6)


def compute_confusion_counts(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the pixel counts (TN, FP, FN, TP) of two boolean arrays of equal shape."""
    return np.bincount((2 * targets + predictions).ravel(), minlength=4)


def compute_segmentation_metrics(confusion_counts: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric (...) of (..., 4) counts. F1 equals Dice. An undefined ratio is 0."""
    tn, fp, fn, tp = np.moveaxis(confusion_counts.astype(float), -1, 0)

    def divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return numerator / np.where(denominator > 0, denominator, np.inf)

    determinant = tp * tn - fp * fn
    return {
        "jaccard": divide(tp, tp + fp + fn),
        "mcc": divide(determinant, np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
        "kappa": divide(2 * determinant, (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn)),
        "f1": divide(2 * tp, 2 * tp + fp + fn),
        "precision": divide(tp, tp + fp),
        "recall": divide(tp, tp + fn),
        "accuracy": divide(tp + tn, tp + tn + fp + fn),
    }


def select_f1_threshold(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """Return the multiple of 0.01 that maximizes the F1 of `probabilities >= threshold`."""
    bins = (probabilities * 100).astype(int).clip(0, 99)
    predicted_counts, true_positives = (
        np.bincount(bins, weights, 100)[::-1].cumsum()[::-1] for weights in (None, targets)
    )
    return int((true_positives / (predicted_counts + targets.sum() + 1e-9)).argmax()) / 100


def compute_probability_histograms(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the pixel counts (2, bins) by probability, of the negatives and of the positives."""
    bin_count = len(_PROBABILITY_BIN_EDGES) + 1
    bins = np.searchsorted(_PROBABILITY_BIN_EDGES, probabilities) + bin_count * targets
    return np.bincount(bins.ravel(), minlength=2 * bin_count).reshape(2, bin_count)


def compute_average_precision(histograms: np.ndarray) -> np.ndarray:
    """Return the area under the precision-recall curve (AUPR); 0 if there are no positives.

    Args:
        histograms: (..., 2, bins), sums of `compute_probability_histograms`.
    """
    descending = histograms[..., ::-1].astype(float)
    positives = descending[..., 1, :]
    precisions = positives.cumsum(-1) / np.maximum(descending.sum(-2).cumsum(-1), 1)
    return (precisions * positives).sum(-1) / np.maximum(positives.sum(-1), 1)
