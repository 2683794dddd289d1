from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from prepared_data import read_rejection_reasons, read_samples_by_file, read_splits_by_file
from procedural_lesions import render_lesion_pair, write_lesion_directory

from synthfundus import prepare
from synthfundus.ingest.mask_pairing import pair_masks
from synthfundus.ingest.records import Lesion
from synthfundus.storage.png import decode_png


def test_lesion_masks_become_class_ids_aligned_with_their_photographs(tmp_path):
    result = prepare(write_lesion_directory(tmp_path / "lesions", 2, 1))
    assert result["lesion_masks"] == result["ungraded"] == {"train": 2, "validation": 0, "test": 1}
    assert ("pairs" in result, result["rejections"]) == (False, {"unused_mask": 3})
    for name, sample in read_samples_by_file(result).items():
        class_ids, pixels = decode_png(sample.columns["lesion_mask"]), sample.decode_image()
        assert class_ids.shape == pixels.shape[:2] == (512, 512)
        image, native_ids = render_lesion_pair(int(name[-5]))
        assert np.array_equal(np.unique(class_ids), np.unique(native_ids))
        for class_id in np.unique(class_ids)[1:]:
            expected_color = np.asarray(image)[native_ids == class_id][0]
            assert np.median(pixels[class_ids == class_id], 0) == pytest.approx(
                expected_color, abs=12
            )


def test_duplicate_keeps_its_grade_and_lesion_mask_in_the_most_held_out_split(tmp_path):
    write_lesion_directory(tmp_path / "lesions", 2, 1)
    for seed, directory in enumerate(["train/0", "test/2", "train/4"]):
        (tmp_path / "graded" / directory).mkdir(parents=True)
        image = render_lesion_pair(seed)[0].resize((264, 234))
        image.save(tmp_path / "graded" / directory / f"x{seed}.jpg", quality=95)
    result = prepare(tmp_path / "graded", tmp_path / "lesions", size=64)
    samples, splits = read_samples_by_file(result), read_splits_by_file(result)
    assert {Path(name).stem: (samples[name].label, splits[name]) for name in samples} == {
        "eye_0": (0, "train"),
        "eye_1": (2, "test"),
        "eye_2": (4, "test"),
    }
    assert all(sample.columns["lesion_mask"] for sample in samples.values())


def test_invalid_lesion_mask_is_reported(tmp_path):
    root = write_lesion_directory(tmp_path / "lesions", 2, 0)
    Image.new("L", (50, 50)).save(next(root.rglob("eye_0_HE.tif")))
    result = prepare(root, size=64)
    assert (result["kept"], read_rejection_reasons(result)["eye_0.png"]) == (1, "mis_sized_mask")


def test_lesion_classes_are_read_from_directory_names():
    photograph, masks = Path("train/image/a.jpg"), {}
    for lesion, code in zip(Lesion, ("MA", "HE", "EX", "SE"), strict=True):
        masks[lesion] = Path(f"train/label/{code}/a.tif")
    pairing = pair_masks(Path(), [photograph, *masks.values()])
    assert (dict(pairing.lesions[photograph]), pairing.vessels) == (masks, {})
