"""Mixing real and synthetic images so that being synthetic does not predict the grade.

A classifier can tell synthetic images from real ones. If a rare grade is mostly synthetic, it
learns that difference instead of the disease, and misses real cases of that grade.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.data import WeightedRandomSampler

from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED
from .fundus_dataset import compute_balanced_weights

DEFAULT_SYNTHETIC_FRACTION = 0.2


def create_mixed_sampler(
    real_labels: Iterable[int],
    synthetic_labels: Iterable[int],
    synthetic_fraction: float = DEFAULT_SYNTHETIC_FRACTION,
    num_samples: int | None = None,
    generator: torch.Generator | None = None,
) -> WeightedRandomSampler:
    """Create a `DataLoader` sampler for the real images followed by the synthetic images.

    Every grade is equally likely and has the same synthetic fraction, so rare real images are
    oversampled. It never samples an ungraded image (label -1), or a grade without real images.

    Args:
        real_labels: The grade of each real training image, such as `dataset["label"]` or
            `ImageFolder.targets`.
        synthetic_labels: The grade of each synthetic image.
        synthetic_fraction: The probability that a sample is synthetic, above 0 and below 1.
        num_samples: Samples per epoch. Default: the total number of images.
        generator: The source of randomness. Default: torch's global generator.

    Returns:
        A sampler of indices into the concatenation, such as `ConcatDataset([real, synthetic])`.

    Raises:
        UserError: If an argument is invalid, or a real grade has no synthetic image.
    """
    if not (isinstance(synthetic_fraction, float) and 0 < synthetic_fraction < 1):
        raise UserError(
            f"synthetic_fraction must be above 0 and below 1, got {synthetic_fraction!r}."
        )
    if num_samples is not None and not (isinstance(num_samples, int) and num_samples > 0):
        raise UserError(f"num_samples must be a positive integer, got {num_samples!r}.")
    real_grades = _convert_labels(real_labels, "real_labels")
    synthetic_grades = _convert_labels(synthetic_labels, "synthetic_labels")
    if missing_grades := find_missing_grades(real_grades, synthetic_grades):
        raise UserError(
            f"synthetic_labels has no image of grade {', '.join(map(str, missing_grades))}, so "
            "being synthetic would predict the grade; create the set with `generate --top-up DATA`."
        )
    weights = torch.cat(compute_mixture_weights(real_grades, synthetic_grades, synthetic_fraction))
    return WeightedRandomSampler(weights.tolist(), num_samples or len(weights), generator=generator)


def find_missing_grades(real_grades: Tensor, synthetic_grades: Tensor) -> list[int]:
    """Return the grades that have a real image but no synthetic one."""
    return sorted(set(real_grades.tolist()) - set(synthetic_grades.tolist()) - {UNGRADED})


def compute_mixture_weights(
    real_grades: Tensor, synthetic_grades: Tensor, synthetic_fraction: float
) -> tuple[Tensor, Tensor]:
    """Return the sampling probabilities of the real and of the synthetic images.

    Both arguments are (images,) labels, for which `find_missing_grades` must be empty.
    """
    sampled_grades = real_grades[real_grades != UNGRADED].unique()

    def distribute(probability: float, grades: Tensor) -> Tensor:
        weights = compute_balanced_weights(grades) * torch.isin(grades, sampled_grades)
        return probability * weights / len(sampled_grades)

    return (
        distribute(1 - synthetic_fraction, real_grades),
        distribute(synthetic_fraction, synthetic_grades),
    )


def _convert_labels(labels: Iterable[int], parameter: str) -> Tensor:
    try:
        grades = torch.tensor(list(labels))
    except (TypeError, ValueError, RuntimeError):
        grades = torch.empty(0)
    is_valid = grades.ndim == 1 and not grades.is_floating_point() and len(grades) > 0
    if not is_valid or grades.long().min() < UNGRADED or grades.long().max() == UNGRADED:
        raise UserError(
            f"{parameter} must be a sequence of integer grades from 0, such as dataset['label'], "
            f"got {labels!r:.60}."
        )
    return grades.long()
