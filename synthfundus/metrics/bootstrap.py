"""Cluster bootstrap by patient. Index 0 of a resample axis holds the observed value."""

from typing import Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

Verdict = Literal["helps", "harms", "no evidence"]


class Estimate(TypedDict):
    """A point estimate and its 95% confidence interval. Both are None if it is undefined."""

    value: float | None
    interval: list[float] | None


def sample_bootstrap_weights(groups: ArrayLike, resample_count: int, seed: int = 0) -> np.ndarray:
    """Resample whole groups with replacement.

    Args:
        groups: (images,) patient ids.
        resample_count: Number of bootstrap resamples.
        seed: Equal seeds give equal resamples, which makes differences paired.

    Returns:
        (1 + resample_count, images) multiplicities. Row 0 is all ones.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    group_count, rng = group_indices.max() + 1, np.random.default_rng(seed)
    weights = np.ones((1 + resample_count, len(group_indices)), np.uint8)
    for row in weights[1:]:
        sampled_groups = rng.integers(group_count, size=group_count)
        row[:] = np.bincount(sampled_groups, minlength=group_count)[group_indices]
    return weights


def average_over_seeds(values: np.ndarray) -> np.ndarray:
    """Average over training seeds, and add the mean's standard error to the resamples.

    Args:
        values: (seeds, 1 + resamples), with at least two seeds.

    Returns:
        (1 + resamples,). The added noise follows Student's t with `seeds - 1` degrees of freedom.
    """
    seed_count, mean = len(values), values.mean(0)
    standard_error = values[:, 0].std(ddof=1) / seed_count**0.5
    mean[1:] += standard_error * np.random.default_rng(0).standard_t(seed_count - 1, len(mean) - 1)
    return mean


def summarize_resamples(values: np.ndarray) -> Estimate:
    """Return the estimate for (1 + resamples,) values. NaN resamples are ignored."""
    if np.isnan(values[0]):
        return {"value": None, "interval": None}
    interval = np.nanquantile(values[1:], [0.025, 0.975])
    return {"value": round(float(values[0]), 4), "interval": interval.round(4).tolist()}


def classify_gain(gain: Estimate) -> Verdict:
    """Return whether the interval of a paired difference is above, below or across zero."""
    lower, upper = gain["interval"] or (0, 0)
    return "helps" if lower > 0 else "harms" if upper < 0 else "no evidence"
