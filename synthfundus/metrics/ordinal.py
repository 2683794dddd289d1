"""Quadratic weighted kappa (QWK) for ordered grades."""

import numpy as np
from sklearn.metrics import confusion_matrix


def round_to_grades(scores: np.ndarray, grade_count: int) -> np.ndarray:
    """Round continuous scores to the nearest valid grade. Halves round up."""
    return np.clip(np.floor(scores + 0.5), 0, grade_count - 1).astype(int)


def compute_balanced_qwk(grades: np.ndarray, scores: np.ndarray, grade_count: int) -> float | None:
    """Return the QWK of rounded `scores` with equal weight per grade; None for a single grade."""
    if len(np.unique(grades)) < 2:
        return None
    matrix = confusion_matrix(
        grades, round_to_grades(scores, grade_count), labels=range(grade_count)
    )
    return float(compute_qwk(balance_rows(matrix)))


def balance_rows(confusion_matrices: np.ndarray) -> np.ndarray:
    """Normalize (..., true, predicted) matrices so that every true grade has equal weight."""
    return confusion_matrices / np.maximum(confusion_matrices.sum(-1, keepdims=True), 1e-12)


def compute_qwk(confusion_matrices: np.ndarray) -> np.ndarray:
    """Return the QWK (...) of (..., true, predicted) confusion matrices."""
    observed, grades = confusion_matrices, np.arange(confusion_matrices.shape[-1])
    total = observed.sum((-2, -1), keepdims=True)
    expected = observed.sum(-1, keepdims=True) * observed.sum(-2, keepdims=True) / total
    costs = np.subtract.outer(grades, grades) ** 2
    expected_cost = np.maximum((costs * expected).sum((-2, -1)), 1e-12)
    return 1 - (costs * observed).sum((-2, -1)) / expected_cost
