from functools import partial

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score
from sklearn.utils.class_weight import compute_sample_weight

from synthfundus.metrics import agreement
from synthfundus.metrics.agreement import compute_shortcut_qwk

compute_grade_agreement = partial(agreement.compute_grade_agreement, grade_count=5)


def sample_grades_and_scores(seed, count=200):
    rng = np.random.default_rng(seed)
    grades = rng.choice(5, count, p=[0.4, 0.1, 0.25, 0.15, 0.1])
    return grades, grades + rng.normal(0, 1, count)


def test_qwk_matches_scikit_learn_with_balanced_weights():
    grades, scores = sample_grades_and_scores(0)
    weights = compute_sample_weight("balanced", grades)
    predictions = scores.round().clip(0, 4).astype(int)
    expected = cohen_kappa_score(grades, predictions, weights="quadratic", sample_weight=weights)
    result = compute_grade_agreement(grades, scores)
    assert result["qwk"] == pytest.approx(expected, abs=1e-4)
    assert result["confusion"][3][1] == ((grades == 3) & (predictions == 1)).sum()


def test_interval_covers_population_qwk_and_ignores_duplicates():
    population_qwk = compute_grade_agreement(*sample_grades_and_scores(0, 20_000))["qwk"]
    samples = [sample_grades_and_scores(seed) for seed in range(1, 41)]
    intervals = [compute_grade_agreement(*sample)["interval"] for sample in samples]
    assert 34 <= sum(lower < population_qwk < upper for lower, upper in intervals) <= 40
    duplicated = (np.tile(column, 9) for column in (*samples[0], np.arange(200)))
    assert compute_grade_agreement(*duplicated)["interval"] == intervals[0]


def test_insufficient_data_returns_none_and_reason():
    assert "needs 20 images" in compute_grade_agreement(*sample_grades_and_scores(0, 19))["reason"]
    result = compute_grade_agreement(np.full(50, 3), np.full(50, 2.5))
    assert (result["qwk"], result["mean_scores"]) == (None, [None, None, None, 2.5, None])


def test_shortcut_qwk_is_high_only_when_features_leak_grade():
    grades, leaked = sample_grades_and_scores(0, 400)
    noise = np.random.default_rng(1).normal(size=(400, 3))
    assert compute_shortcut_qwk(np.c_[noise, leaked], grades, np.arange(400))["qwk"] > 0.5
    assert abs(compute_shortcut_qwk(noise, grades, np.arange(400))["qwk"]) < 0.15
    groups = np.arange(400) % 40
    assert compute_shortcut_qwk(noise[groups], grades[groups], groups)["qwk"] < 0.35
