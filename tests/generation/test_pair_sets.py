from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from procedural_fundus import render_pair, save_pair
from set_helpers import read_set_samples

import synthfundus
from synthfundus import UserError, counterfactual, evaluate, generate, publish, train
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.runtime.device import select_device
from synthfundus.storage.manifests import DataManifest, ModelManifest
from synthfundus.storage.outputs import read_manifest


def test_pairs_are_balanced_binary_and_the_same_eyes_at_every_size(pair_model):
    small, large, plain = (
        generate(model=pair_model, n=10, no_filter=True, **options)
        for options in ({"pairs": True}, {"pairs": True, "size": 128}, {})
    )
    assert small["counts"] == large["counts"] == [2] * 5
    assert {*large["rejections"]} == {"copies", "mask_copies"}
    assert "model-labelled" in Path(large["path"], "README.md").read_text()
    for coarse, fine, unpaired in zip(*map(read_set_samples, (small, large, plain)), strict=True):
        assert (unpaired.label, unpaired.mask) == (coarse.label, None)
        assert (coarse.decode_mask().shape, fine.decode_image().shape) == ((64, 64), (128, 128, 3))
        assert {*np.unique(fine.decode_mask())} <= {0, 255}
        assert not fine.decode_mask()[~fine.decode_image().any(2)].any()
        downsampled = np.asarray(Image.fromarray(fine.decode_image()).reduce(2), float)
        assert np.abs(downsampled - coarse.decode_image())[16:48, 16:48].mean() < 6
    assert generate(model=pair_model, pairs=True, n=2, stage=3, no_filter=True)["counts"][3] == 2


def test_the_model_was_trained_on_no_test_image_and_counts_its_labels(pair_model, pair_data):
    model, data = read_manifest(pair_model, ModelManifest), read_manifest(pair_data, DataManifest)
    trainval_count = sum(data.counts["train"] + data.counts["validation"])
    masks = model.pairs.masks
    assert (masks.annotated, masks.model_labelled) == (20, trainval_count)
    assert model.components["segmenter"].validation_metrics["dice"] > 0.7


def test_the_upscaler_beats_lanczos_on_held_out_photographs(pair_model):
    metrics = read_manifest(pair_model, ModelManifest).components["upscaler"].validation_metrics
    assert metrics["psnr_db"] > metrics["lanczos_psnr_db"]
    assert metrics["ssim"] > metrics["lanczos_ssim"]


@pytest.mark.parametrize(
    ("corruption", "filter_name"),
    [
        ("shifted_masks", "agreement"),
        ("swapped_masks", "agreement"),
        ("fragmented_masks", "connectivity"),
        ("thickened_masks", "density"),
        ("no_disc", "disc"),
        ("two_discs", "disc"),
        ("training_masks", "mask_copies"),
    ],
)
def test_each_injected_corruption_is_caught_by_its_filter(pair_model, corruption, filter_name):
    audit = read_manifest(pair_model, ModelManifest).pairs.audit
    assert audit[corruption].rejected[filter_name] >= 0.75
    assert audit["clean"].rejected[filter_name] <= 0.35


@pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])
@pytest.mark.parametrize("streaming", [False, True])
def test_published_masks_come_back_bit_for_bit(
    pair_model, hub, small_shards, tmp_path, shard_format, streaming
):
    generated = generate(model=pair_model, pairs=True, n=10, size=128, no_filter=True)
    repo = publish(repo=f"pairs-{shard_format}-{streaming}", format=shard_format)["repo"]
    loaded = datasets.load_dataset(
        repo, split="train", streaming=streaming, cache_dir=tmp_path / "c"
    )
    for row, written in zip(loaded, read_set_samples(generated), strict=True):
        mask = row["mask" if shard_format == "parquet" else "mask.png"]
        assert mask.mode == "L"
        assert np.array_equal(mask, written.decode_mask())


def test_evaluate_and_filter_find_wrong_and_copied_masks(pair_model, pair_data, tmp_path):
    root = tmp_path / "other"
    for n in range(24):
        save_pair(root / f"{n}a.png", root / f"{n}a_mask.png", 9000 + n)
    clean = evaluate(root, real=pair_data, extractor="untrained")
    assert (clean["pairs"]["misaligned"], clean["pairs"]["copied"]) == (0, 0)
    assert Path(clean["path"], "report.html").read_text().count("with its mask in cyan") == 8

    # Seeds nine apart are framed alike, and 7000 to 7009 are the model's training pairs.
    for n, seed in ((0, 9009), (1, 9010), (2, 9011), (3, 7005)):
        Image.fromarray(render_pair(seed)[1]).save(root / f"{n}a_mask.png")
    report = evaluate(root, real=pair_data, extractor="untrained")
    assert (report["pairs"]["misaligned"], report["pairs"]["copied"]) == (4, 1)
    assert {"misaligned", "mask_copies"} <= {warning["code"] for warning in report["warnings"]}
    kept = synthfundus.filter(root, model=pair_model)
    assert kept["rejections"]["agreement"][0] >= 4
    assert kept["rejections"]["mask_copies"][0] >= 1
    assert all(sample.mask for sample in read_set_samples(kept))
    for n in range(4, 10):
        save_pair(tmp_path / f"real/{n}.png", tmp_path / f"real/{n}_mask.png", 9000 + n)
    searched = synthfundus.filter(root, model=pair_model, real=tmp_path / "real")
    assert searched["rejections"]["mask_copies"][0] >= 7
    with pytest.raises(UserError, match="cannot be loosened"):
        synthfundus.filter(root, model=pair_model, limits={"mask_copies": 1})


def test_evaluate_finds_copies_of_training_photographs_that_have_no_grade(pair_data, tmp_path):
    for grade in range(5):
        (tmp_path / f"set/{grade}").mkdir(parents=True)
        render_pair(7000 + grade)[0].save(tmp_path / f"set/{grade}/a.png")
    report = evaluate(tmp_path / "set", real=pair_data, extractor="untrained")
    assert report["copies"]["same_eye"] == 5


@pytest.mark.slow
def test_a_cascade_conditions_its_image_on_its_mask(pair_data, photos):
    components = [
        "segmenter",
        "disc_finder",
        "upscaler",
        "mask_autoencoder",
        "autoencoder",
        "grader",
    ]
    settings = {f"{name}.schedule.steps": 6 for name in [*components, "mask_denoiser", "denoiser"]}
    path = Path(
        train(pair_data, recipe="smoke", settings=settings | {"pairs.route": "cascade"})["path"]
    )
    generator = ImageGenerator.from_checkpoint(
        Checkpoint(path, read_model(path)[0], select_device())
    )
    before = generator([SampleRequest(2, 0, 0)])
    generator.mask_denoiser.head.bias += 3
    after = generator([SampleRequest(2, 0, 0)])
    assert not torch.equal(before.vessel_masks, after.vessel_masks)
    assert not torch.equal(before.pixels, after.pixels)
    assert len(counterfactual(photos / "0/0_left.jpg")["scores"]) == 5


def test_a_joint_model_still_edits_real_eyes(pair_model, photos):
    assert len(counterfactual(photos / "0/0_left.jpg", model=pair_model)["scores"]) == 5


def test_what_a_model_cannot_generate_is_refused(model, pair_model):
    with pytest.raises(UserError, match="--pairs needs a model of vessel masks"):
        generate(model=model, pairs=True)
    with pytest.raises(UserError, match=r"--size must be between .* got 9999"):
        generate(model=pair_model, pairs=True, size=9999)
