import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from procedural_fundus import save_photograph

from synthfundus import UserError, counterfactual, publish, sweep
from synthfundus import filter as filter_set
from synthfundus.evaluation.counterfactual import (
    Counterfactuals,
    find_missed_grades,
    render_difference_map,
    write_counterfactuals,
)
from synthfundus.runtime.grades import ICDR
from synthfundus.transforms.descriptors import compute_descriptors

PERMISSIVE_LIMITS = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)


def read_pixels(result, name):
    return np.asarray(Image.open(Path(result["path"], f"{name}.png")))


def test_edit_preserves_vessels_and_raises_the_grade(model, tmp_path):
    files = [save_photograph(tmp_path / f"{seed}.jpg", 70_000 + seed) for seed in range(6)]
    # Procedural grades differ far more than real ones, which would reduce the default to almost 1.
    results = [counterfactual(file, model=model, stage=0, guidance=6) for file in files]
    sources, edits = (
        compute_descriptors(torch.from_numpy(np.stack([read_pixels(r, name) for r in results])))[
            :, 0
        ]
        for name in ("source", "grade_4")
    )
    assert (edits @ sources.T).argmax(1).tolist() == list(range(6))
    assert np.mean([r["scores"][4] - r["source_score"] for r in results]) > 1
    first = results[0]
    assert len(first["files"]) == 12
    assert first["missed_grades"] == find_missed_grades(first["scores"])
    assert (
        np.abs(read_pixels(first, "grade_0").astype(int) - read_pixels(first, "source")).mean()
        < 0.3
    )
    expected = render_difference_map(read_pixels(first, "grade_4"), read_pixels(first, "source"))
    assert np.array_equal(read_pixels(first, "difference_4"), expected)


def test_edits_that_miss_their_grade_are_marked_only_on_the_sheet(tmp_path):
    images, scores = torch.zeros(6, 64, 64, 3, dtype=torch.uint8), [1.0, 1.4, 2.6, 2.5, 3.2]
    assert find_missed_grades(scores) == [0, 2, 4]
    counterfactuals = Counterfactuals(images[0], images[1:], 1, 1.0, scores, False)
    write_counterfactuals(tmp_path, counterfactuals, ICDR)
    tiles = np.split(read_pixels({"path": tmp_path}, "sheet"), 6, axis=1)[1:]
    has_border = [(tile == (255, 0, 0)).all(2).any() for tile in tiles]
    assert has_border == [True, False, True, False, True]
    assert not read_pixels({"path": tmp_path}, "grade_0").any()


def test_default_guidance_is_reduced_for_large_edits(model, tmp_path):
    file = save_photograph(tmp_path / "eye.jpg", 70_000)
    results = [counterfactual(file, model=model, stage=0, guidance=g) for g in (None, 12)]
    default_change, forced_change = (
        read_pixels(result, "difference_4").mean() for result in results
    )
    assert 0 < default_change < forced_change / 2


def test_counterfactual_is_rejected_by_publish_and_filter(model, data, tmp_path):
    result = counterfactual(save_photograph(tmp_path / "eye.jpg", 70_000), model=model)
    with pytest.raises(UserError, match="real photographs"):
        publish(result["path"])
    with pytest.raises(UserError, match="counterfactual of a real eye"):
        filter_set(result["path"], model=model)

    save_photograph(tmp_path / "mixed/4/other.jpg", 70_001, 4)
    moved = shutil.copy(Path(result["path"], "grade_4.png"), tmp_path / "mixed/4/moved.png")
    with pytest.raises(UserError, match=r"4/moved\.png .* is a counterfactual"):
        filter_set(tmp_path / "mixed", model=model, limits=PERMISSIVE_LIMITS)
    Image.fromarray(read_pixels(result, "grade_4")).save(moved)
    filtered = filter_set(tmp_path / "mixed", model=model, real=data, limits=PERMISSIVE_LIMITS)
    assert (filtered["count"], filtered["rejections"]["copies"][4]) == (1, 1)


def test_non_fundus_image_raises_with_reason(model, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "black.png")
    with pytest.raises(UserError, match="no field of view"):
        counterfactual(tmp_path / "black.png", model=model)


def test_sweep_scores_increase_with_severity(model):
    result = sweep(model=model, n=16, divisions=2)
    assert result["severities"] == [0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5, 4]
    assert np.sum(result["proportions"], 1) == pytest.approx(1, abs=1e-3)
    assert np.corrcoef(result["severities"], result["mean_scores"])[0, 1] > 0.9
    assert read_pixels(result, "sweep").std() > 0
