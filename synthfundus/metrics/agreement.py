"""Agreement between continuous scores and grades, with confidence intervals."""

from typing import TypedDict

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight

from .bootstrap import sample_bootstrap_weights, summarize_resamples
from .ordinal import balance_rows, compute_qwk, round_to_grades

_MIN_IMAGES, _MIN_SHORTCUT_IMAGES, _MAX_SHORTCUT_IMAGES = 20, 50, 2000
_RESAMPLE_COUNT, _FOLD_COUNT = 500, 5


class QwkEstimate(TypedDict):
    """A class-balanced QWK of `count` images and its 95% interval, or the `reason` for None."""

    count: int
    qwk: float | None
    interval: list[float] | None
    reason: str | None


class GradeAgreement(QwkEstimate):
    """Adds the confusion matrix (true, predicted) and each true grade's mean score."""

    confusion: list[list[int]]
    mean_scores: list[float | None]


def compute_grade_agreement(
    grades: np.ndarray, scores: np.ndarray, groups: np.ndarray | None = None, *, grade_count: int
) -> GradeAgreement:
    """Compare scores with grades.

    Args:
        grades: (images,) true grades.
        scores: (images,) continuous predictions on the grade scale.
        groups: (images,) patient ids for the bootstrap. By default each image is its own group.
        grade_count: The number of grades in the label scale.
    """
    shape = grade_count, grade_count
    cell_indices, cell_count = (
        grades * grade_count + round_to_grades(scores, grade_count),
        grade_count**2,
    )
    counts, sums = (np.bincount(grades, weights, grade_count) for weights in (None, scores))
    result: GradeAgreement = {
        "count": len(grades),
        "confusion": np.bincount(cell_indices, minlength=cell_count).reshape(shape).tolist(),
        "mean_scores": [
            round(total / count, 3) if count else None
            for total, count in zip(sums.tolist(), counts.tolist(), strict=True)
        ],
        "qwk": None,
        "interval": None,
        "reason": _describe_insufficient_data(grades, _MIN_IMAGES),
    }
    if result["reason"] is None:
        groups = np.arange(len(grades)) if groups is None else groups
        resamples = sample_bootstrap_weights(groups, _RESAMPLE_COUNT)
        matrices = [np.bincount(cell_indices, weights, cell_count) for weights in resamples]
        qwk = summarize_resamples(compute_qwk(balance_rows(np.reshape(matrices, (-1, *shape)))))
        result["qwk"], result["interval"] = qwk["value"], qwk["interval"]
    return result


def compute_shortcut_qwk(
    features: np.ndarray, grades: np.ndarray, groups: np.ndarray
) -> QwkEstimate:
    """Measure how well a cross-validated tree ensemble predicts grades from nuisance features.

    Args:
        features: (images, width) features that should carry no information about the grade.
        grades: (images,) true grades.
        groups: (images,) patient ids. No group spans two folds.
    """
    indices = np.random.default_rng(0).permutation(len(grades))[:_MAX_SHORTCUT_IMAGES]
    features, grades, groups = features[indices], grades[indices], groups[indices]
    reason = _describe_insufficient_data(grades, _MIN_SHORTCUT_IMAGES)
    if not reason and len(np.unique(groups)) < _FOLD_COUNT:
        reason = f"needs {_FOLD_COUNT} different eyes or patients"
    if reason:
        return {"count": len(grades), "qwk": None, "interval": None, "reason": reason}
    scores = cross_val_predict(
        ExtraTreesRegressor(50, min_samples_leaf=5, random_state=0),
        features,
        grades,
        groups=groups,
        cv=GroupKFold(_FOLD_COUNT, shuffle=True, random_state=0),
        params={"sample_weight": compute_sample_weight("balanced", grades)},
    )
    # Trees average their targets, so no score exceeds the highest grade that occurs.
    agreement = compute_grade_agreement(grades, scores, groups, grade_count=grades.max() + 1)
    qwk, interval = agreement["qwk"], agreement["interval"]
    return {"count": len(grades), "qwk": qwk, "interval": interval, "reason": None}


def _describe_insufficient_data(grades: np.ndarray, min_count: int) -> str | None:
    if len(grades) < min_count:
        return f"needs {min_count} images, and there are {len(grades)}"
    return "needs two grades, and there is one" if len(np.unique(grades)) < 2 else None
