import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from procedural_lesions import write_lesion_directory
from synthfundus_cli.app import app
from typer.testing import CliRunner

from synthfundus import UserError, benchmark
from synthfundus.benchmarks.segmentation import experiment
from synthfundus.benchmarks.segmentation.lesions import LesionTarget
from synthfundus.benchmarks.segmentation.table import Arm, compare_arms
from synthfundus.benchmarks.segmentation.vessels import VesselTarget
from synthfundus.datasets.images import DecodedImage
from synthfundus.storage.png import encode_png
from synthfundus.transforms.fov import Aperture


def test_every_arm_is_scored_on_every_test_set(pair_model, pair_data, monkeypatch):
    command = f"benchmark vessels {pair_data} --model {pair_model} --n 8 --steps 25 --size 128"
    output = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    result = json.loads(output.stdout)
    arms = result["arms"]
    assert [arm["kind"] for arm in arms.values()] == [*["real", "both"] * 2, "control", "synthetic"]
    assert [*result["test_sets"].values()] == [4, 4]
    real = next(iter(arms.values()))["scores"]
    assert [*real] == [*result["test_sets"], "mean", "across"]
    assert len(real["across"]) == 7
    lower, upper = real["across"]["f1"]["interval"]
    assert max(lower, 0.6) < real["across"]["f1"]["value"] < upper
    runs = list(Path(result["path"], "arms").glob("*.safetensors"))
    assert len({path.read_bytes() for path in runs}) > 2 * len(arms) and len(runs) == 3 * len(arms)
    assert arms["synthetic 128 px"]["scores"]["mean"]["f1"]["value"] < real["mean"]["f1"]["value"]
    assert Path(result["path"], "dice.png").stat().st_size > 10_000

    monkeypatch.setattr(experiment, "train_network", None)
    assert "jaccard" in CliRunner().invoke(app, command.split()).stdout


def test_model_trained_on_test_image_is_rejected(pair_model, pair_sources, tmp_path):
    for source_split, target_split in (("train", "test"), ("test", "train")):
        shutil.copytree(pair_sources[0] / source_split, tmp_path / "swapped" / target_split)
    with pytest.raises(UserError, match="was trained on the test image"):
        benchmark("vessels", tmp_path / "swapped", model=pair_model, recipe="smoke")


@pytest.mark.parametrize(
    ("gains_by_seed", "expected"),
    [
        ([10, 11, 9], "helps"),
        ([-10, -11, -9], "harms"),
        ([np.resize([30, -30], 20)] * 3, "no evidence"),
        ([30, 0, 3], "no evidence"),
    ],
)
def test_gain_must_be_consistent_across_patients_and_seeds(gains_by_seed, expected):
    """Gains are paired, so a small one is detected although patients differ far more."""
    baseline = np.random.default_rng(0).integers(300, 900, 20)

    def build_run(true_positives):
        counts = np.c_[np.tile([9000, 100], (20, 1)), 1000 - true_positives, true_positives]
        return {"thresholds": torch.tensor([0.5]), "test.A": torch.tensor(counts)}

    results = {
        Arm("A"): [build_run(baseline)] * 3,
        Arm("A", 128): [build_run(baseline + gain) for gain in gains_by_seed],
    }
    (gain,) = compare_arms(results, {"A": range(20)}, VesselTarget())["gains"]
    assert gain["outcome"] == expected


def test_lesion_arms_report_aupr_and_dice(lesion_model, lesion_data):
    command = f"benchmark lesions {lesion_data} --model {lesion_model} --n 5 --steps 40"
    stdout = CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout
    table = json.loads(Path(stdout.splitlines()[-1], "table.json").read_text())
    ((test_name, test_count),) = table["test_sets"].items()
    scores = {arm["kind"]: arm["scores"][test_name] for arm in table["arms"].values()}
    assert test_count == 4 and [*scores] == ["real", "both", "control", "synthetic"]
    assert {"aupr", "dice", "aupr_red", "dice_bright"} <= scores["real"].keys()
    aupr = {kind: estimates["aupr"]["value"] for kind, estimates in scores.items()}
    assert aupr["real"] > max(aupr["synthetic"], 0.4)
    (gain,) = table["gains"]
    assert gain["value"] == pytest.approx(aupr["both"] - aupr["real"], abs=1e-3)


@pytest.mark.parametrize("is_generated", [False, True])
def test_class_ids_of_prepared_and_generated_masks_map_to_red_and_bright(is_generated, tmp_path):
    class_ids = np.zeros((32, 32), np.uint8)
    class_ids[10, 10:14] = [1, 1, 2, 2] if is_generated else [1, 2, 3, 4]
    png, pixels = encode_png(class_ids), np.ones((32, 32, 3), np.uint8)
    columns, lesion_png = ({}, png) if is_generated else ({"lesion_mask": png}, None)
    image = DecodedImage(0, pixels, Aperture(1, 1, 1, 1), 0, columns, lesion_png=lesion_png)
    dataset = LesionTarget().load_dataset([image], 1, 32, tmp_path)
    masks = dataset.get_batch(torch.tensor([0]), torch.device("cpu")).lesion_masks
    assert masks[0, :, 10, 10:14].tolist() == [[1, 1, 0, 0], [0, 0, 1, 1]] and masks.sum() == 4
    counts = LesionTarget().count_pixels(
        masks * torch.tensor([1, 0])[:, None, None], [0.5] * 2, image
    )
    metrics = LesionTarget().compute_metrics(counts)
    assert (metrics["dice_red"], metrics["aupr_red"], metrics["dice_bright"]) == (1, 1, 0)


def test_lesion_benchmark_rejects_leaks_and_models_without_lesions(lesion_model, model, tmp_path):
    # The model was trained on the seeds 9000 to 9009.
    source = write_lesion_directory(tmp_path / "overlapping", 4, 4, 8996)
    with pytest.raises(UserError, match="was trained on the test image"):
        benchmark("lesions", source, model=lesion_model, recipe="smoke")
    with pytest.raises(UserError, match="trained without masks of lesions"):
        benchmark("lesions", source, model=model, recipe="smoke")


def test_single_seed_is_rejected():
    with pytest.raises(UserError, match="--seeds must be at least 3, got 1"):
        benchmark("vessels", seeds=1)
