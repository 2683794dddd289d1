"""Distribution metrics of a synthetic set, with a real-versus-real baseline of equal sample size.

Each round splits the real patients in half. A sample of the synthetic set and a sample of the
second half are both measured against the first half; the latter is the baseline, reported as
`floor`. No sample exceeds half of its population, so the standard deviation across rounds bounds
the standard error of their mean (Shao and Wu, 1989).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypedDict

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from ..datasets.splits import split_groups
from ..metrics.distributions import compute_fid, compute_kid, compute_precision_recall_coverage
from ..runtime.grades import MAX_CLASS_COUNT

MetricName = Literal["fid", "kid", "precision", "recall", "coverage"]

# The grades of the longest label scale. Those beyond a shorter scale have no rows.
_ALL_GRADES = range(MAX_CLASS_COUNT)
MIN_SAMPLE_SIZES: dict[MetricName, int] = {
    "fid": 100,
    "kid": 10,
    "precision": 10,
    "recall": 10,
    "coverage": 10,
}
METRIC_TITLES: dict[MetricName, str] = {
    "kid": "KID ×1,000",
    "fid": "FID",
    "precision": "Precision",
    "recall": "Recall",
    "coverage": "Coverage",
}
_MAX_SAMPLE_SIZE = 2500
# Large samples have low variance and high cost, so they get fewer rounds.
_MIN_ROUNDS, _MAX_ROUNDS, _TOTAL_SAMPLE_BUDGET = 4, 20, 6000


class MetricEstimate(TypedDict):
    """A metric's mean, 95% interval and real-versus-real baseline, or the `reason` for none."""

    value: float | None
    interval: list[float] | None
    floor: float | None
    reason: str | None


class Comparison(TypedDict):
    """All distribution metrics for one grade or one mix of grades. KID is scaled by 1,000."""

    generated: int
    sample_size: int
    rounds: int
    grades_left_out: list[int]
    fid: MetricEstimate
    kid: MetricEstimate
    precision: MetricEstimate
    recall: MetricEstimate
    coverage: MetricEstimate


@dataclass(frozen=True)
class PatientSplits:
    """Repeated random halvings of the real images that keep each patient in one half.

    Attributes:
        rounds: Shuffled row indices, indexed by `[round][half][grade]`.
    """

    rounds: list[list[list[np.ndarray]]]

    @classmethod
    def create(cls, grades: Tensor, groups: Tensor) -> "PatientSplits":
        """Split images with the given `grades` (N,) and patient `groups` (N,)."""
        grades_by_group, rounds = defaultdict(list), []
        for group, grade in zip(groups.tolist(), grades.tolist(), strict=True):
            grades_by_group[group].append(grade)
        for seed in range(_MAX_ROUNDS):
            half_by_group = split_groups(grades_by_group, {"first": 0.5, "second": 0.5}, seed)
            order = np.random.default_rng(seed).permutation(len(grades))
            in_first = np.array([half_by_group[g] == "first" for g in groups.numpy()[order]], bool)
            shuffled_grades = grades.numpy()[order]
            rounds.append(
                [
                    [order[in_half & (shuffled_grades == grade)] for grade in _ALL_GRADES]
                    for in_half in (in_first, ~in_first)
                ]
            )
        return cls(rounds)

    @cached_property
    def available_counts(self) -> np.ndarray:
        """The minimum image count of each grade over all halves."""
        return np.min([[list(map(len, half)) for half in halves] for halves in self.rounds], (0, 1))

    def find_scarce_grades(self, counts: Sequence[int]) -> list[int]:
        """Return the grades present in `counts` that have too few real images for any metric."""
        min_size = min(MIN_SAMPLE_SIZES.values())
        return [
            g for g, count in enumerate(counts) if count and self.available_counts[g] < min_size
        ]

    def compute_quotas(self, counts: Sequence[int]) -> np.ndarray:
        """Return the largest per-grade sample sizes that are proportional to `counts`."""
        requested = np.array(counts) / 2
        limits = [self.available_counts[g] / requested[g] for g in np.flatnonzero(requested)]
        fraction = min(1, _MAX_SAMPLE_SIZE / max(requested.sum(), 1), *limits)
        return np.floor(requested * fraction + 1e-9).astype(int)

    def explain_shortage(self, metric: MetricName, counts: Sequence[int]) -> str | None:
        """Return why a set with per-grade `counts` is too small for `metric`, or None."""
        min_size, available = MIN_SAMPLE_SIZES[metric], self.available_counts
        if self.compute_quotas(counts).sum() >= min_size:
            return None
        if sum(count // 2 for count in counts) < min_size:
            return f"needs {2 * min_size} generated images, and there are {sum(counts)}"
        grade = min(np.flatnonzero(counts).tolist(), key=lambda g: available[g] / counts[g])
        required_count = 2 * math.ceil(min_size * counts[grade] / sum(counts))
        return (
            f"needs {required_count} real images of grade {grade}, and has {2 * available[grade]} "
            "that split evenly by patient"
        )


def compare_features(
    features: Tensor,
    grades: Tensor,
    real_features: Tensor,
    splits: PatientSplits,
    grade: int | None = None,
) -> Comparison:
    """Compare synthetic features with real ones that are sampled to the same mix of grades.

    Args:
        features: Synthetic features (N, D).
        grades: Their grades (N,).
        real_features: Real features (M, D).
        splits: Patient splits of the M real rows.
        grade: Restrict the comparison to this grade; None uses all grades.
    """
    rows_by_grade = [
        np.flatnonzero((grades.numpy() == g) & (grade in (None, g))) for g in _ALL_GRADES
    ]
    # A grade that is scarce in the real data must not shrink the sample of the other grades.
    excluded_grades = splits.find_scarce_grades(list(map(len, rows_by_grade)))
    if len(excluded_grades) == sum(len(rows) > 0 for rows in rows_by_grade):
        excluded_grades = []
    for excluded_grade in excluded_grades:
        rows_by_grade[excluded_grade] = rows_by_grade[excluded_grade][:0]
    counts = list(map(len, rows_by_grade))
    quotas = splits.compute_quotas(counts)
    sample_size, rng = int(quotas.sum()), np.random.default_rng(0)
    round_count = min(max(_TOTAL_SAMPLE_BUDGET // max(sample_size, 1), _MIN_ROUNDS), _MAX_ROUNDS)

    def select_sample(population: Tensor, shuffled_rows: Sequence[np.ndarray]) -> Tensor:
        selected = [rows[:quota] for rows, quota in zip(shuffled_rows, quotas, strict=True)]
        return population[np.concatenate(selected)].float()

    synthetic_rounds, baseline_rounds = [], []
    for first_half, second_half in splits.rounds[:round_count]:
        reference = select_sample(real_features, first_half)
        synthetic = select_sample(features, [rng.permutation(rows) for rows in rows_by_grade])
        baseline = select_sample(real_features, second_half)
        synthetic_rounds.append(_compute_metrics(synthetic, reference))
        baseline_rounds.append(_compute_metrics(baseline, reference))

    def estimate_metric(metric: MetricName, lower: float, upper: float) -> MetricEstimate:
        if reason := splits.explain_shortage(metric, counts):
            if excluded_grades:
                reason += f" (excluding grade {', '.join(map(str, excluded_grades))})"
            return {"value": None, "interval": None, "floor": None, "reason": reason}
        values = [metrics[metric] for metrics in synthetic_rounds]
        mean = np.mean(values)
        margin = stats.t.ppf(0.975, round_count - 1) * np.std(values, ddof=1)
        return {
            "value": round(float(mean), 4),
            "interval": np.clip([mean - margin, mean + margin], lower, upper).round(4).tolist(),
            "floor": round(float(np.mean([metrics[metric] for metrics in baseline_rounds])), 4),
            "reason": None,
        }

    return {
        "generated": sum(counts),
        "sample_size": sample_size,
        "rounds": round_count,
        "grades_left_out": excluded_grades,
        "fid": estimate_metric("fid", 0, np.inf),
        "kid": estimate_metric("kid", -np.inf, np.inf),
        "precision": estimate_metric("precision", 0, 1),
        "recall": estimate_metric("recall", 0, 1),
        "coverage": estimate_metric("coverage", 0, 1),
    }


def compare_by_grade(
    features: Tensor, grades: Tensor, real_features: Tensor, splits: PatientSplits
) -> dict[str, Comparison]:
    """Run `compare_features` for each grade present (keys "0", "1", ...) and for "all"."""
    selections = {str(grade): grade for grade in torch.unique(grades).tolist()} | {"all": None}
    return {
        key: compare_features(features, grades, real_features, splits, grade)
        for key, grade in selections.items()
    }


def list_measured_metrics(comparisons: Iterable[Comparison]) -> list[MetricName]:
    """Return the metrics, in display order, that have a value in any of `comparisons`."""
    sample_size = max((comparison["sample_size"] for comparison in comparisons), default=0)
    return [metric for metric in METRIC_TITLES if sample_size >= MIN_SAMPLE_SIZES[metric]]


def _compute_metrics(sample: Tensor, reference: Tensor) -> dict[str, float]:
    metrics = {}
    if len(sample) >= MIN_SAMPLE_SIZES["fid"]:
        metrics["fid"] = compute_fid(sample, reference)
    if len(sample) >= MIN_SAMPLE_SIZES["kid"]:
        metrics["kid"] = 1000 * compute_kid(sample, reference)
    if len(sample) >= MIN_SAMPLE_SIZES["coverage"]:
        metrics["precision"], metrics["recall"], metrics["coverage"] = (
            compute_precision_recall_coverage(sample, reference)
        )
    return metrics
