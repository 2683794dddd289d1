from pathlib import Path

import pytest
import torch
from procedural_fundus import write_graded_directory
from safetensors.torch import load_file

from synthfundus import UserError, generate, prepare, publish, sweep, train
from synthfundus.storage.manifests import ModelManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.fine_tuning import BaseCheckpoint

SHORT_RUN = {
    **{f"{name}.schedule.steps": 4 for name in ("grader", "denoiser", "student", "discriminator")},
    "denoiser.cached_views": 2,
    "student.sampling_rounds": 2,
    "discriminator.sampling_rounds": 2,
}


@pytest.fixture(scope="module")
def clinic_data(build_once):
    def prepare_clinic(out):
        photos = write_graded_directory(out.with_name("clinic-photos"), [14] * 5, 20_000)
        prepare(photos, size=64, out=out)

    return build_once("clinic-data", prepare_clinic)


@pytest.fixture(scope="module")
def fine_tuned(model, clinic_data):
    return Path(train(clinic_data, from_=model, settings=SHORT_RUN)["path"])


def load_from_both(first, second, name):
    return (load_file(directory / f"{name}.safetensors") for directory in (first, second))


def compute_relative_change(directory, base_directory, name):
    tensors, base = load_from_both(directory, base_directory, name)
    keys = [key for key in tensors if key.endswith("weight")]
    change = sum((tensors[key] - base[key]).square().sum() for key in keys)
    return float(change / sum(base[key].float().square().sum() for key in keys)) ** 0.5


def test_fine_tuning_starts_from_base_weights_and_keeps_the_autoencoder(model, fine_tuned):
    assert compute_relative_change(fine_tuned, model, "autoencoder") == 0
    for name in ("grader", "denoiser", "student"):
        assert 0 < compute_relative_change(fine_tuned, model, name) < 0.02
    statistics, base = load_from_both(fine_tuned, model, "prior")
    assert torch.equal(statistics["latent_std"], base["latent_std"])
    key = "acquisition.appearance_moments"
    assert not torch.equal(statistics[key], base[key])


def test_copy_index_includes_the_base_models_images(model, fine_tuned):
    index, base = (x["descriptors"] for x in load_from_both(fine_tuned, model, "copy_index"))
    assert len(index) > len(base) and torch.equal(index[-len(base) :], base)
    result = generate(model=fine_tuned, n=2, no_filter=True)
    assert result["checked_for_copies"]
    card = Path(result["path"], "README.md").read_text()
    assert "fine-tuned from a model of the `smoke` recipe" in card
    (parent,) = read_manifest(fine_tuned, ModelManifest).parents
    assert parent.files == read_manifest(model, ModelManifest).files


def test_published_pair_model_fine_tunes_on_photographs_without_masks(pair_model, clinic_data):
    published = publish(model=pair_model, license="cc-by-sa-4.0", copy_sample=2, dry_run=True)
    directory = train(clinic_data, from_=published["path"], settings=SHORT_RUN)["path"]
    result = generate(model=directory, pairs=True, size=128, n=2, no_filter=True)
    assert "copies of a parent model's" in Path(result["path"], "README.md").read_text()
    with pytest.raises(UserError, match="copies"):
        publish()
    export = Path(publish(model=directory, copy_sample=2, dry_run=True)["path"])
    assert read_manifest(export, ModelManifest).license == "cc-by-sa-4.0"
    with pytest.raises(UserError, match="share-alike"):
        publish(model=directory, license="mit", dry_run=True)


@pytest.mark.parametrize("has_labels", [False, True], ids=["unlabelled", "grades 0 to 2"])
def test_fine_tuning_without_every_grade_keeps_the_grader_and_the_grades(
    has_labels, model, tmp_path
):
    photos = write_graded_directory(tmp_path / "photos", [14, 10, 10, 0, 0], 30_000)
    if has_labels:  # Names, because the numbers 0 to 2 alone could be another scale.
        for grade, name in enumerate(["no_dr", "mild", "moderate"]):
            (photos / str(grade)).rename(photos / name)
    else:
        for path in [*photos.rglob("*.jpg")]:
            path.rename(photos / path.name)
        with pytest.raises(UserError, match="has a grade"):
            train(photos, recipe="smoke")
        assert "grader" not in train(photos, from_=model, dry_run=True)["parts"]
    settings = {key: value for key, value in SHORT_RUN.items() if not key.startswith("grader")}
    settings["denoiser.schedule.steps"] = 30
    directory = Path(train(photos, from_=model, settings=settings)["path"])

    manifest, base = (read_manifest(x, ModelManifest) for x in (directory, model))
    assert compute_relative_change(directory, model, "grader") == 0
    assert compute_relative_change(directory, model, "denoiser") > 0
    assert manifest.thresholds["grade"] == base.thresholds["grade"]
    # The manifest counts only annotated grades.
    assert [*map(bool, manifest.data.training_counts)] == [has_labels] * 3 + [False] * 2
    assert bool(manifest.data.ungraded_counts[0]) != has_labels
    assert "model-labelled, by that grader" in (directory / "README.md").read_text()
    before, after = (sweep(model=x, n=8, divisions=1)["mean_scores"] for x in (model, directory))
    assert after[4] - after[0] > 0.5 * (before[4] - before[0]) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"denoiser.shape.blocks": 3}}, "cannot change denoiser.shape"),
        ({"settings": {"size": 128}}, "cannot change size"),
        ({"recipe": "cpu"}, "remove --recipe"),
    ],
)
def test_incompatible_settings_are_rejected(model, clinic_data, options, message):
    with pytest.raises(UserError, match=message):
        train(clinic_data, from_=model, **options)


@pytest.mark.parametrize(
    ("recipe_name", "section"),
    [
        ("cpu", "autoencoder"),
        ("cpu", "mask_autoencoder"),
        ("cpu", "lesion_segmenter"),
        ("paper-retree", "mask_upscaler"),
    ],
)
def test_removing_a_component_that_sets_channel_counts_is_rejected(recipe_name, section):
    recipe = load_recipe(recipe_name)
    base = BaseCheckpoint(Path(), recipe, manifest=None)
    base.check_compatible(recipe.with_overrides({"student": None}))
    with pytest.raises(UserError, match=f"cannot change {section};"):
        base.check_compatible(recipe.with_overrides({section: None}))
