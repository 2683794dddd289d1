"""Scores and paired gains from each arm's pixel counts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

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
from ...storage.tensor_io import TensorDict
from ..report import BLACK, BLUE, GREEN, VERMILION, PlotRow, plot_intervals
from .target import SegmentationTarget

MEAN, ACROSS = "mean", "across"
_TITLES = {MEAN: "Mean of the test sets", ACROSS: "Mean of the other test sets"}
_COLORS = {"real": BLACK, "synthetic": VERMILION, "both": BLUE, "control": GREEN}
_RESAMPLE_COUNT = 2000

# (seeds, 1 + resamples) values by metric.
_Resamples = dict[str, np.ndarray]


class Arm(NamedTuple):
    """The source of an arm's `real` pairs and the `size` of its synthetic ones.

    The control has neither: it trains on model-labelled photographs.
    """

    real: str | None = None
    size: int | None = None

    @property
    def kind(self) -> str:
        if self.real:
            return "both" if self.size else "real"
        return "synthetic" if self.size else "control"

    @property
    def name(self) -> str:
        parts = [self.real, f"synthetic {self.size} px" if self.size else None]
        return " + ".join(filter(None, parts)) or "model-labelled photographs"


class ArmResult(TypedDict):
    """An arm's probability `thresholds` by seed and class, and `scores` by test set and metric."""

    kind: str
    real: str | None
    size: int | None
    thresholds: list[list[float]]
    scores: dict[str, dict[str, Estimate]]


class Gain(Estimate):
    """The paired gain in the primary metric of a mixed `arm` over its real pairs alone."""

    arm: str
    test: str
    outcome: Verdict


class ArmComparison(TypedDict):
    """`columns` maps each key of an arm's `scores` to its title."""

    columns: dict[str, str]
    arms: dict[str, ArmResult]
    gains: list[Gain]


def compare_arms(
    results: Mapping[Arm, Sequence[TensorDict]],
    groups: Mapping[str, Sequence[int]],
    target: SegmentationTarget,
) -> ArmComparison:
    """Score all arms on bootstrap resamples that they share, so that gains are paired.

    Every interval covers both the test patients and the training seeds.

    Args:
        results: By arm, each seed's `thresholds`, and its (images, length) counts as `test.NAME`.
        groups: Each test set's patient ids.
        target: Computes the metrics.
    """
    weights = {
        name: sample_bootstrap_weights(patient_ids, _RESAMPLE_COUNT, seed)
        for seed, (name, patient_ids) in enumerate(groups.items())
    }
    resamples = {
        arm: _resample_metrics(arm, runs, weights, target) for arm, runs in results.items()
    }
    gains: list[Gain] = []
    primary = target.primary_metric
    for arm in (arm for arm in resamples if arm.kind == "both"):
        for name, metrics in resamples[arm].items():
            gain = _summarize(metrics[primary] - resamples[Arm(arm.real)][name][primary])
            gains.append({"arm": arm.name, "test": name, **gain, "outcome": classify_gain(gain)})
    return {
        "columns": {
            name: _TITLES.get(name, name) for by_test in resamples.values() for name in by_test
        },
        "arms": {
            arm.name: {
                "kind": arm.kind,
                "real": arm.real,
                "size": arm.size,
                "thresholds": [run["thresholds"].tolist() for run in results[arm]],
                "scores": {
                    name: {metric: _summarize(x) for metric, x in metrics.items()}
                    for name, metrics in by_test.items()
                },
            }
            for arm, by_test in resamples.items()
        },
        "gains": gains,
    }


def plot_scores(comparison: ArmComparison, target: SegmentationTarget) -> Figure:
    """Plot each arm's primary metric, with one panel per test set."""
    rows = [
        PlotRow(
            name,
            _COLORS[arm["kind"]],
            {test: s[target.primary_metric] for test, s in arm["scores"].items()},
        )
        for name, arm in comparison["arms"].items()
    ]
    axis_label = f"{target.primary_title}, with its 95% interval over test patients and seeds"
    return plot_intervals(rows, comparison["columns"], axis_label)


def _resample_metrics(
    arm: Arm,
    runs: Sequence[TensorDict],
    weights: Mapping[str, np.ndarray],
    target: SegmentationTarget,
) -> dict[str, _Resamples]:
    """Return the metrics of each test set, of their mean, and of the sets unseen in training."""
    by_test = {
        name: target.compute_metrics(
            np.stack([test_weights @ run[f"test.{name}"].numpy() for run in runs])
        )
        for name, test_weights in weights.items()
    }
    means = {MEAN: _average([*by_test.values()])} if len(by_test) > 1 else {}
    if means and arm.real in by_test:
        means[ACROSS] = _average([x for name, x in by_test.items() if name != arm.real])
    return by_test | means


def _summarize(values: np.ndarray) -> Estimate:
    return summarize_resamples(average_over_seeds(values))


def _average(resamples: Sequence[_Resamples]) -> _Resamples:
    return {name: np.mean([metrics[name] for metrics in resamples], 0) for name in resamples[0]}
