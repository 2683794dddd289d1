import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from procedural_fundus import render_fundus, render_vessel_mask
from sklearn import metrics

from synthfundus.metrics.segmentation import (
    compute_average_precision,
    compute_confusion_counts,
    compute_probability_histograms,
    compute_segmentation_metrics,
    select_f1_threshold,
)
from synthfundus.metrics.vessels import compute_fragment_fraction, compute_ridge_correlation

REFERENCE_METRICS = {
    "jaccard": metrics.jaccard_score,
    "mcc": metrics.matthews_corrcoef,
    "kappa": metrics.cohen_kappa_score,
    "f1": metrics.f1_score,
    "precision": metrics.precision_score,
    "recall": metrics.recall_score,
    "accuracy": metrics.accuracy_score,
}


@given(seed=st.integers(0, 999), positive_fraction=st.floats(0.1, 0.9))
def test_segmentation_metrics_match_scikit_learn(seed, positive_fraction):
    rng = np.random.default_rng(seed)
    targets = rng.random(300) < positive_fraction
    predictions = targets ^ (rng.random(300) < 0.3)
    expected = {name: metric(targets, predictions) for name, metric in REFERENCE_METRICS.items()}
    counts = compute_confusion_counts(predictions, targets)
    assert compute_segmentation_metrics(counts) == pytest.approx(expected)


@pytest.mark.parametrize("logit_offset", [-8, 0])
def test_average_precision_of_summed_histograms_matches_scikit_learn(logit_offset):
    rng = np.random.default_rng(0)
    targets = rng.random((2, 10_000)) < 0.02
    probabilities = 1 / (1 + np.exp(-rng.normal(3 * targets + logit_offset, 1.5)))
    histograms = sum(map(compute_probability_histograms, probabilities, targets))
    expected = metrics.average_precision_score(targets.ravel(), probabilities.ravel())
    assert compute_average_precision(histograms) == pytest.approx(expected, abs=0.01)


def test_f1_threshold_separates_classes():
    probabilities = np.linspace(0, 0.999, 1000)
    threshold = select_f1_threshold(probabilities, probabilities >= 0.27)
    assert threshold == pytest.approx(0.27, abs=0.011)


def test_fragment_fraction_is_weighted_by_area():
    masks = torch.zeros(3, 1, 64, 64)
    masks[:2, 0, 10, :30], masks[1, 0, 40, :10] = 1, 1
    assert compute_fragment_fraction(masks).tolist() == [0, 0.25, 1]


def test_ridge_correlation_is_high_only_for_matching_mask():
    pixels = torch.tensor(np.stack([render_fundus(seed) for seed in range(4)]))
    masks = torch.tensor(np.stack([render_vessel_mask(seed) for seed in range(4)]))[:, None].float()
    assert compute_ridge_correlation(pixels, masks).min() > 0.5
    assert compute_ridge_correlation(pixels, masks.roll(1, 0)).max() < 0.2
