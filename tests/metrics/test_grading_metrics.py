import numpy as np
import pytest
from hypothesis import given, strategies
from sklearn import metrics

from synthfundus.metrics.grading import compute_grading_metrics
from synthfundus.runtime.grades import ICDR


@given(strategies.integers(0, 10**6))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    grades = np.r_[range(5), rng.integers(5, size=40)]
    logits = (grades[:, None] - np.arange(4) + rng.normal(size=(45, 4))).round()  # With ties.
    weights, predictions = rng.integers(1, 4, (1, 45), np.uint8), (logits > 0).sum(1)
    options = {"sample_weight": weights[0].astype(float)}
    expected = {
        "qwk": metrics.cohen_kappa_score(grades, predictions, weights="quadratic", **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(grades, predictions, **options),
        "auroc_any": metrics.roc_auc_score(grades > 0, logits[:, 0], **options),
        "auroc_referable": metrics.roc_auc_score(grades > 1, logits[:, 1], **options),
    }
    recalls = metrics.recall_score(grades, predictions, average=None, **options)
    expected |= {f"recall_{grade}": recall for grade, recall in enumerate(recalls)}
    actual = compute_grading_metrics(grades, logits, weights, ICDR)
    assert {name: values[0] for name, values in actual.items()} == pytest.approx(expected)
