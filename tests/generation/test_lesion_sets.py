import csv
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from set_helpers import copy_with_thresholds, read_card, read_set_samples

from synthfundus import (
    FundusPipeline,
    SyntheticFundusDataset,
    UserError,
    evaluate,
    export,
    generate,
    publish,
)
from synthfundus import filter as filter_set
from synthfundus.generation import mask_labelling
from synthfundus.storage.contact_sheets import overlay_lesion_mask
from synthfundus.storage.png import decode_png

EXPECTED_IDS = np.zeros((64, 64), np.uint8)
EXPECTED_IDS[20:24, 20:30], EXPECTED_IDS[24:34, 20:30] = 1, 2


@pytest.fixture
def lesion_set(pair_model, monkeypatch):
    """Pairs with known lesions, which overlap in rows 24 to 29 and are faint below row 33."""

    def predict_lesions(images):
        masks = torch.zeros(len(images), 2, 64, 64)
        masks[:, 0, 20:30, 20:30], masks[:, 1, 24:34, 20:30], masks[:, :, 34:38] = 0.7, 0.9, 0.4
        return masks

    monkeypatch.setattr(mask_labelling, "LesionPredictor", lambda _: predict_lesions)
    monkeypatch.setattr("synthfundus.generation.planning.validate_lesion_support", lambda *_: None)
    return generate(
        model=pair_model, masks="vessels,lesions", stage=2, n=5, size=64, no_filter=True
    )


def test_a_lesion_model_adds_masks_to_the_same_images(lesion_model, tmp_path):
    options = {"model": copy_with_thresholds(lesion_model, tmp_path / "m"), "n": 5, "size": 96}
    masked, plain = (generate(**options, masks=masks) for masks in (["lesions"], None))
    refiltered = filter_set(masked["path"], model=options["model"])
    samples = zip(*map(read_set_samples, (masked, plain, refiltered)), strict=True)
    for sample, plain_sample, refiltered_sample in samples:
        assert (sample.png, sample.mask, plain_sample.lesion_mask) == (plain_sample.png, None, None)
        assert refiltered_sample.lesion_mask == sample.lesion_mask
        class_ids = decode_png(sample.lesion_mask)
        assert class_ids.shape == (96, 96) and class_ids.max() <= 2
        assert not class_ids[0, 0]
    assert "1 red" in read_card(refiltered) and "lesion_mask" not in read_card(plain)


def test_masks_are_exact_in_every_format(lesion_set, tmp_path):
    vessel_masks = [sample.decode_mask() for sample in read_set_samples(lesion_set)]
    for result, suffix in (
        (publish(lesion_set["path"], dry_run=True), ""),
        (publish(lesion_set["path"], format="webdataset", dry_run=True), ".png"),
        (export(lesion_set["path"], format="webdataset"), ".png"),
    ):
        rows = datasets.load_dataset(result["path"], split="train", streaming=True)
        for row, vessel_mask in zip(rows, vessel_masks, strict=True):
            assert np.array_equal(row[f"lesion_mask{suffix}"], EXPECTED_IDS)
            assert np.array_equal(row[f"mask{suffix}"], vessel_mask)
    directory = Path(export(lesion_set["path"])["path"])
    with (directory / "labels.csv").open() as table:
        for row, vessel_mask in zip(csv.DictReader(table), vessel_masks, strict=True):
            assert np.array_equal(Image.open(directory / row["lesion_mask"]), EXPECTED_IDS)
            assert np.array_equal(Image.open(directory / row["mask"]), vessel_mask)


def test_masks_are_the_same_in_memory(lesion_set, pair_model):
    pipeline = FundusPipeline.from_pretrained(pair_model)
    options = {"masks": "vessels,lesions", "size": 64, "no_filter": True}
    output = pipeline(grade=2, seed=0, **options)
    assert np.array_equal(output.lesion_masks[0], EXPECTED_IDS)
    assert np.array_equal(output.masks[0], read_set_samples(lesion_set)[0].decode_mask())
    assert np.array_equal(
        pipeline(grade=2, output_type="pt", **options).lesion_masks[0], EXPECTED_IDS
    )
    healthy, diseased = sorted(
        SyntheticFundusDataset(pipeline, 5, **options), key=lambda sample: sample["label"]
    )[:2]
    assert np.array_equal(diseased["lesion_mask"], EXPECTED_IDS) and "mask" in diseased
    assert not np.any(np.asarray(healthy["lesion_mask"]))


def test_evaluate_shows_lesion_overlays(lesion_set, tmp_path):
    real = Path(__file__).parents[1] / "stored/2/data"
    report = evaluate(lesion_set["path"], real=real, extractor="untrained")
    assert Path(report["path"], "report.html").read_text().count("with its lesion mask") == 5
    overlay = overlay_lesion_mask(np.zeros((128, 128, 3), np.uint8), EXPECTED_IDS)
    assert (overlay[42, 50].argmax(), overlay[60, 50].argmax(), overlay[0].max()) == (1, 2, 0)


def test_masks_vessels_is_pairs(pair_model):
    options = {"model": pair_model, "n": 1, "no_filter": True}
    assert generate(**options, masks="vessels")["path"] == generate(**options, pairs=True)["path"]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ("lesions", "--masks lesions needs a model of lesion masks"),
        ("vessels", "as does --masks vessels"),
        ("drusen", "--masks must be .* got 'drusen'"),
    ],
)
def test_unavailable_masks_are_refused(model, masks, message):
    with pytest.raises(UserError, match=message):
        generate(model=model, masks=masks)
