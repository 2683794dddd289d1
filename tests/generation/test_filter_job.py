import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from procedural_fundus import save_photograph, write_graded_directory
from set_helpers import read_card, read_set_samples

from synthfundus import UserError, evaluate, generate, prepare, publish
from synthfundus import filter as filter_set
from synthfundus.generation.selection import SelectedImage, rebalance_images
from synthfundus.storage.manifests import ModelManifest, SetManifest
from synthfundus.storage.outputs import read_manifest, write_manifest
from synthfundus.storage.shards import read_samples

LOOSE_LIMITS = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)


def test_a_generated_set_gets_the_scores_of_generate_and_keeps_its_bytes(
    model, tmp_path, small_shards
):
    generated = generate(model=model, n=60, no_filter=True)
    scored = filter_set(model=model, limits=LOOSE_LIMITS)
    before, after = read_set_samples(generated), read_set_samples(scored)
    assert [(s.png, s.columns["seed"]) for s in after] == [
        (s.png, s.columns["seed"]) for s in before
    ]
    similarities = [[s.columns["copy_similarity"] for s in samples] for samples in (before, after)]
    assert np.allclose(*similarities, atol=0.01)

    limit = np.quantile([s.columns["synthetic_logit"] for s in after], 0.8)
    strict = filter_set(
        generated["path"], model=model, limits=LOOSE_LIMITS | {"discriminator": limit}
    )
    passed = np.subtract(strict["candidates"], strict["rejections"]["discriminator"])
    assert strict["counts"] == [passed.min()] * 5 != passed.tolist()
    assert max(s.columns["synthetic_logit"] for s in read_set_samples(strict)) <= limit
    assert "chosen for this set" in read_card(strict)
    assert publish(dry_run=True)["count"] == strict["count"]


def test_another_generators_directory_is_cleaned_balanced_and_checked(
    model, photos, data, tmp_path
):
    directory = write_graded_directory(
        tmp_path / "st-elsewhere", [30, 20, 20, 20, 20], first_seed=80_000
    )
    save_photograph(directory / "0/mislabelled.jpg", 89_000, 4)
    shutil.copy(directory / "1/81000_left.jpg", directory / "1/again.jpg")
    training_sample = next(read_samples([data / "data/train-00000.parquet"]))
    shutil.copy(
        photos / training_sample.columns["file"], directory / f"{training_sample.label}/copy.jpg"
    )
    (directory / "2/broken.jpg").write_text("not an image")

    result = filter_set(directory, model=model)
    assert len(set(result["counts"])) == 1
    assert result["rejections"]["grade"][0] >= 1
    assert result["rejections"]["copies"][training_sample.label] >= 1
    assert (result["rejections"]["repeat"], result["skipped"]) == (
        [0, 1, 0, 0, 0],
        {"unreadable": 1},
    )
    assert filter_set(directory, model=model, no_balance=True)["count"] > result["count"]
    loaded = datasets.load_dataset(result["path"], split="train")
    assert (len(loaded), loaded[0]["image"].size) == (result["count"], (140, 140))
    assert "were not checked for copies" in read_card(result)
    with pytest.raises(UserError, match="--real"):
        publish(result["path"])

    checked = filter_set(result["path"], model=model, real=data, limits=LOOSE_LIMITS)
    assert "were not checked" not in read_card(checked)
    for shard_format in ("parquet", "webdataset"):
        export = Path(publish(checked["path"], format=shard_format, dry_run=True)["path"])
        written = b"".join(file.read_bytes() for file in export.rglob("*") if file.is_file())
        assert b"elsewhere" not in written + export.name.encode()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"copies": 1}, "cannot be loosened"),
        ({"blur": 1}, "no filter 'blur'"),
        ({"grade": "low"}, "--limit grade must be a finite number, got 'low'"),
        (LOOSE_LIMITS | {"distance": 0}, "None of the 5 images passed; the `distance` filter"),
    ],
)
def test_invalid_limits_are_explained(model, limits, message):
    generate(model=model, n=5, no_filter=True)
    with pytest.raises(UserError, match=message):
        filter_set(model=model, limits=limits)


@given(*[st.lists(st.integers(1, 60), min_size=5, max_size=5)] * 2)
def test_rebalancing_keeps_the_proportions_and_all_of_the_scarcest_grade(passed, weights):
    grades = np.repeat(range(5), passed)
    kept = rebalance_images([SelectedImage(row, g, {}) for row, g in enumerate(grades)], weights)
    counts, scale = (
        np.bincount([image.grade for image in kept], minlength=5),
        np.divide(passed, weights).min(),
    )
    assert np.abs(counts - scale * np.array(weights)).max() <= 0.5 + 1e-9
    assert (counts == passed).any()


def test_the_fid_gate_is_recorded_and_stops_publishing(model, tmp_path):
    real = prepare(write_graded_directory(tmp_path / "real", [2, 2, 2, 260, 2], 30_000), size=64)[
        "path"
    ]
    options = {"real": real, "extractor": "untrained"}
    request = {"model": model, "stage": 3, "n": 200, "no_filter": True}
    with pytest.raises(UserError, match="needs 200 generated images, and there are 50"):
        generate(**request | {"n": 50}, max_fid=1, **options)

    failed = generate(**request, max_fid=1e-9, **options)
    gate = failed["fid_gate"]
    assert gate["fid"] > gate["floor"] > gate["max_fid"]
    assert gate["fid"] == evaluate(**options)["realism"]["all"]["fid"]["value"]
    assert read_manifest(Path(failed["path"]), SetManifest).fid_gate.model_dump() == gate
    assert "failed its FID gate" in read_card(failed)
    assert generate(**request)["fid_gate"] == gate
    refiltered = filter_set(failed["path"], model=model, limits=LOOSE_LIMITS)
    for result in (failed, refiltered):
        with pytest.raises(UserError, match="failed its FID gate"):
            publish(result["path"])

    assert generate(**request, max_fid=float("inf"))["fid_gate"] is None
    passed = generate(**request, max_fid=2 * gate["fid"], **options)
    assert (passed["path"], passed["images_per_second"]) == (failed["path"], None)
    assert "passed its FID gate" in read_card({"path": publish(dry_run=True)["path"]})
    assert not filter_set(model=model, limits=LOOSE_LIMITS, max_fid=1e-9, **options)["fid_gate"][
        "passed"
    ]


def test_a_recipes_gate_applies_unless_it_is_disabled(model, data, tmp_path):
    model = shutil.copytree(model, tmp_path / "model")
    manifest = read_manifest(model, ModelManifest)
    recipe = manifest.recipe.with_overrides({"filters.max_fid": 50})
    write_manifest(model, manifest.model_copy(update={"recipe": recipe}))
    options = {"model": model, "n": 5, "no_filter": True}
    with pytest.raises(UserError, match=r"The FID gate needs .* --max-fid inf"):
        generate(**options, real=data)
    assert generate(**options, max_fid=float("inf"))["fid_gate"] is None
