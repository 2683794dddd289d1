import numpy as np
import pytest
import torch

from synthfundus.features.comparison import (
    PatientSplits,
    compare_by_grade,
    compare_features,
    list_measured_metrics,
)

GRADES = torch.tensor([0] * 600 + [1] * 60 + [2] * 300 + [3] * 240 + [4] * 16)
GROUPS = torch.arange(len(GRADES)) // 2
SPLITS = PatientSplits.create(GRADES, GROUPS)


def sample_features(grades, seed, shift=0.0):
    noise = torch.randn(len(grades), 8, generator=torch.Generator().manual_seed(seed))
    return noise + grades[:, None] + shift


def test_halves_have_disjoint_patients():
    for halves in SPLITS.rounds:
        first, second = ({*GROUPS[np.concatenate(half)].tolist()} for half in halves)
        assert not first & second
        assert len(first | second) == len(GROUPS) // 2


def test_perfect_generator_matches_baseline_for_any_grade_mix():
    grades, real = torch.tensor([0] * 300 + [3] * 900), sample_features(GRADES, 0)
    perfect, shifted = (
        compare_features(sample_features(grades, 1, s), grades, real, SPLITS) for s in (0, 1)
    )
    assert perfect["sample_size"] == 160
    for name in ("fid", "kid", "precision", "recall", "coverage"):
        assert (
            perfect[name]["interval"][0] <= perfect[name]["floor"] <= perfect[name]["interval"][1]
        )
        assert shifted[name]["floor"] == perfect[name]["floor"]
    assert shifted["fid"]["value"] - shifted["fid"]["floor"] == pytest.approx(8, rel=0.15)
    assert shifted["fid"]["interval"][0] > shifted["fid"]["floor"]


def test_twenty_images_per_grade_separate_good_from_collapsed_samples():
    grades, real = torch.tensor([0, 1, 2, 3] * 20), sample_features(GRADES, 0)
    features = sample_features(grades, 1)
    collapsed_features = grades[:, None] + 0.2 * (features - grades[:, None])
    good, collapsed = (
        compare_by_grade(sample, grades, real, SPLITS) for sample in (features, collapsed_features)
    )
    assert list_measured_metrics(good.values()) == ["kid", "precision", "recall", "coverage"]
    for grade in "0123":
        assert collapsed[grade]["recall"]["value"] < 0.1 < 0.5 < good[grade]["recall"]["value"]
        assert collapsed[grade]["precision"]["value"] > 0.9


def test_metric_is_null_with_reason_if_sample_is_too_small():
    grades = torch.tensor([0] * 400 + [1] * 400 + [2] * 18 + [4] * 400)
    table = compare_by_grade(sample_features(grades, 1), grades, sample_features(GRADES, 0), SPLITS)
    assert list(table) == ["0", "1", "2", "4", "all"]
    assert (table["all"]["grades_left_out"], table["all"]["generated"]) == ([4], 818)
    assert table["0"]["fid"]["reason"] is None
    assert table["1"]["fid"]["value"] is None is not table["1"]["kid"]["value"]
    assert table["2"]["coverage"]["reason"] == "needs 20 generated images, and there are 18"
    assert "needs 20 real images of grade 4, and has 16" in table["4"]["kid"]["reason"]
