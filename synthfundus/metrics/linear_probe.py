"""A linear probe from frozen features to grades, fitted in closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_TRAINING_IMAGES = 4000
# The L2 penalty per feature, for standardized features and a weighted mean squared error.
_L2_PENALTY = 0.002


class RidgeGrader:
    """Class-balanced ridge regression. Constructing it fits it.

    Args:
        features: (images, width).
        grades: (images,) integer labels.
        training_mask: (images,) bool, True for the rows to fit. Default: all.
        grade_count: The number of grades in the label scale, which bounds the scores.
    """

    def __init__(
        self,
        features: Tensor,
        grades: Tensor,
        training_mask: Tensor | None = None,
        *,
        grade_count: int,
    ) -> None:
        self._max_grade = grade_count - 1
        rows = torch.arange(len(grades)) if training_mask is None else training_mask.nonzero()[:, 0]
        # Round-robin over grades, so that the cap drops only images of the common grades.
        rows = rows[_rank_within_grade(grades[rows]).argsort(stable=True)[:_MAX_TRAINING_IMAGES]]
        features, grades = features[rows].float(), grades[rows]
        weights = 1 / torch.bincount(grades)[grades]
        weights /= weights.sum()
        self._feature_mean, self._intercept = weights @ features, weights @ grades.float()
        feature_std = features.std(0, correction=0)
        feature_std += 0.01 * feature_std.mean() + 1e-9
        x, y = (features - self._feature_mean) / feature_std, grades - self._intercept
        # The dual form, because there are fewer images than features.
        dual_coefficients = torch.linalg.solve(
            (x @ x.T).double() + (_L2_PENALTY * x.shape[1] / weights).diag(), y.double()
        )
        coefficients = dual_coefficients.float() @ x
        # Ridge shrinks predictions towards the mean, so they are rescaled to the grades' variance.
        scale = (weights @ y**2 / (weights @ (x @ coefficients) ** 2 + 1e-12)).sqrt()
        self._coefficients = coefficients / feature_std * scale

    def __call__(self, features: Tensor) -> Tensor:
        """Return continuous grade scores (images,) for features (images, width)."""
        scores = (features.float() - self._feature_mean) @ self._coefficients + self._intercept
        return scores.clamp(0, self._max_grade)


def _rank_within_grade(grades: Tensor) -> Tensor:
    """Return each row's 1-based position among the rows of its grade."""
    return F.one_hot(grades).cumsum(0).gather(1, grades[:, None])[:, 0]
