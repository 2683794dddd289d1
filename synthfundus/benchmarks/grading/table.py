"""Scores, paired gains and verdicts from every arm's logits."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
from matplotlib.figure import Figure

from ...metrics.bootstrap import (
    Estimate,
    Verdict,
    average_over_seeds,
    classify_gain,
    sample_bootstrap_weights,
    summarize_resamples,
)
from ...metrics.grading import compute_grading_metrics
from ...runtime.grades import LabelScale
from ...storage.tensor_io import TensorDict
from ..report import BLACK, BLUE, VERMILION, PlotRow, plot_intervals
from .arms import Arm
from .pools import OTHER_REAL, REAL, SYNTHETIC, VALIDATION, ImagePool

_RESAMPLE_COUNT = 1000
_COLORS = {REAL: BLACK, SYNTHETIC: BLUE, OTHER_REAL: VERMILION}


class Gain(Estimate):
    """A paired difference from the baseline arm."""

    verdict: Verdict


class ArmResult(TypedDict):
    """An arm's `scores` and `gains`, by test set and then by metric."""

    kind: str
    scores: dict[str, dict[str, Estimate]]
    gains: dict[str, dict[str, Gain]]


class ArmComparison(TypedDict):
    """`verdicts` are those of the `chosen` arm's QWK by test set, and `verdict` is the first."""

    verdict: Verdict
    verdicts: dict[str, Verdict]
    baseline: str
    chosen: str
    arms: dict[str, ArmResult]


def compare_arms(
    arms: Sequence[Arm],
    logits: Mapping[str, list[TensorDict]],
    pools: Mapping[str, ImagePool],
    classes: LabelScale,
) -> ArmComparison:
    """Score all arms. Only validation QWK selects the baseline and the chosen arm.

    Args:
        arms: The arms to compare.
        logits: By arm name, for each seed, the logits by pool name.
        pools: The `VALIDATION` pool and the test pools.
        classes: The label scale.
    """
    resamples = {
        name: _resample_metrics(logits, name, pool, classes) for name, pool in pools.items()
    }

    def select_best_arm(kind: str) -> str:
        names = (arm.name for arm in arms if arm.kind == kind)
        return max(names, key=lambda name: resamples[VALIDATION][name]["qwk"][:, 0].mean())

    baseline, chosen = select_best_arm(REAL), select_best_arm(SYNTHETIC)
    results = {arm.name: ArmResult(kind=arm.kind, scores={}, gains={}) for arm in arms}
    for pool_name, by_arm in resamples.items():
        for arm_name, by_metric in by_arm.items():
            results[arm_name]["scores"][pool_name] = {
                metric: summarize_resamples(average_over_seeds(values))
                for metric, values in by_metric.items()
            }
            if arm_name != baseline and pool_name != VALIDATION:
                results[arm_name]["gains"][pool_name] = {
                    metric: _summarize_gain(values - by_arm[baseline][metric])
                    for metric, values in by_metric.items()
                }
    verdicts = {name: gains["qwk"]["verdict"] for name, gains in results[chosen]["gains"].items()}
    return {
        "verdict": next(iter(verdicts.values())),
        "verdicts": verdicts,
        "baseline": baseline,
        "chosen": chosen,
        "arms": results,
    }


def plot_gains(comparison: ArmComparison) -> Figure:
    """Plot each arm's QWK gain over the baseline, with one panel per test set."""
    rows = [
        PlotRow(
            name + " (chosen)" * (name == comparison["chosen"]),
            _COLORS[arm["kind"]],
            {test_name: gains["qwk"] for test_name, gains in arm["gains"].items()},
        )
        for name, arm in comparison["arms"].items()
        if arm["gains"]
    ]
    scores = comparison["arms"][comparison["baseline"]]["scores"]
    titles = {
        test_name: f"{test_name}\nbaseline QWK {scores[test_name]['qwk']['value']:.3f}"
        for test_name in comparison["verdicts"]
    }
    axis_label = f"Gain in QWK over “{comparison['baseline']}”, with its 95% interval"
    return plot_intervals(rows, titles, axis_label, mark_zero=True)


def _resample_metrics(
    logits: Mapping[str, list[TensorDict]], pool_name: str, pool: ImagePool, classes: LabelScale
) -> dict[str, dict[str, np.ndarray]]:
    """Return (seeds, 1 + resamples) values by arm and metric, on resamples that all arms share."""
    grades = pool.dataset.grades.numpy()
    weights = sample_bootstrap_weights(pool.dataset.groups, _RESAMPLE_COUNT)
    resamples = {}
    for arm_name, by_seed in logits.items():
        runs = [
            compute_grading_metrics(grades, run[pool_name].numpy(), weights, classes)
            for run in by_seed
        ]
        resamples[arm_name] = {name: np.stack([run[name] for run in runs]) for name in runs[0]}
    return resamples


def _summarize_gain(differences: np.ndarray) -> Gain:
    estimate = summarize_resamples(average_over_seeds(differences))
    return {**estimate, "verdict": classify_gain(estimate)}
