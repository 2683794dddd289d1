"""Outputs of every format version open unchanged, and untrusted outputs execute no code.

`stored/N` holds outputs of format version N. Never regenerate those of a released version.
"""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import synthfundus
from synthfundus import UserError
from synthfundus.networks.structure_encoder import StructureEncoder
from synthfundus.storage.checksums import compute_checksums
from synthfundus.storage.manifests import ModelManifest, SetManifest
from synthfundus.storage.migrations import FORMAT_VERSION
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.storage.tensor_io import load_tensors

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
NO_LIMITS = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(STORED_DIRECTORY / str(request.param), tmp_path / "stored")


def read_pixels(directory, column="image"):
    rows = datasets.load_dataset(str(directory), split="train")
    return np.stack([np.asarray(row[column], int) for row in rows])


def compute_tree_checksums(directory):
    return compute_checksums(directory, filter(Path.is_file, directory.rglob("*")))


def edit_manifest(directory, **changes):
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps(manifest | changes))
    return directory


def test_a_stored_model_reproduces_its_stored_set(stored):
    result = synthfundus.generate(model=stored / "model", n=5, no_filter=True)
    assert np.abs(read_pixels(result["path"]) - read_pixels(stored / "set")).mean() < 1


def test_a_format_1_pair_model_reproduces_its_stored_set():
    model, expected = STORED_DIRECTORY / "1/pair_model", STORED_DIRECTORY / "1/pair_set"
    result = synthfundus.generate(model=model, pairs=True, n=1, size=128, no_filter=True)
    for column in ("image", "mask"):
        error = read_pixels(result["path"], column) - read_pixels(expected, column)
        assert np.abs(error).mean() < 1


def test_other_commands_read_stored_outputs_without_modifying_them(stored):
    data, model, image_set = (stored / name for name in ("data", "model", "set"))
    checksums = compute_tree_checksums(stored)
    filtered = synthfundus.filter(image_set, model=model, real=data, limits=NO_LIMITS)
    assert filtered["counts"] == [1] * 5
    assert synthfundus.publish(image_set, dry_run=True)["count"] == 5
    assert synthfundus.publish(model=model, dry_run=True, copy_sample=1)["objections"] == []
    settings = {"autoencoder.schedule.steps": 1}
    result = synthfundus.train(data, recipe="smoke", settings=settings, only="autoencoder")
    assert "denoiser" in result["waiting"]
    assert compute_tree_checksums(stored) == checksums


def test_a_stored_recipe_file_equals_the_recipe_in_its_manifest(stored):
    manifest = read_manifest(stored / "model", ModelManifest)
    assert load_recipe(stored / "model/recipe.yaml") == manifest.recipe


def test_format_1_keeps_the_defaults_that_it_omitted():
    """Every key must be explicit after migration, or a new default would alter a stored model."""

    def iter_unset_keys(section, prefix=""):
        for name, value in section:
            if hasattr(value, "model_fields_set"):
                yield from iter_unset_keys(value, f"{prefix}{name}.")
            elif value is not None and name not in section.model_fields_set:
                yield prefix + name

    for name in ("model", "pair_model"):
        assert not [*iter_unset_keys(load_recipe(STORED_DIRECTORY / "1" / name / "recipe.yaml"))]


def test_a_format_1_structure_encoder_keeps_its_running_statistics(tmp_path):
    encoder = StructureEncoder(load_recipe("paper-ordinal-structure", shrink=True).structure.shape)
    tensors = {
        key.replace("standardize", "standardise"): torch.ones(tensor.shape, dtype=tensor.dtype)
        for key, tensor in encoder.state_dict().items()
    }
    save_file(tensors, tmp_path / "structure.safetensors")
    encoder.load_state_dict(load_tensors(tmp_path / "structure.safetensors"))
    assert encoder.standardize.running_mean.eq(1).all()


def test_a_user_recipe_with_format_1_keys_still_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: gpu\nname: mine\n"
        "denoiser: {shape: {widths: [192, 384, 512], condition_width: 64}, most_degrees: 5}\n"
        "student: {schedule: {optimiser: adamw, learning_rates: {critic: 0.1}}}\n"
    )
    overrides = {
        "name": "mine",
        "denoiser.shape": {"widths": [192, 384, 512], "embedding_dim": 64},
        "denoiser.max_rotation_degrees": 5,
        "student.schedule.optimizer": "adamw",
        "student.schedule.learning_rate_overrides": {"discriminator": 0.1},
    }
    assert load_recipe(tmp_path / "mine.yaml") == load_recipe("gpu").with_overrides(overrides)


def test_a_released_starters_set_is_publishable_after_the_starter_changes(monkeypatch):
    monkeypatch.setattr(
        "synthfundus.storage.starter.STARTER_DIRECTORY", STORED_DIRECTORY / "1/model"
    )
    starter_set = STORED_DIRECTORY / "1/starter_set"
    assert read_manifest(starter_set, SetManifest).model.recipe.name == "starter"
    assert synthfundus.publish(starter_set, dry_run=True)["objections"] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "upgrade synthfundus"),
        ({"files": {"../data/manifest.json": ""}}, "points outside"),
    ],
)
def test_a_newer_format_or_a_path_traversal_is_rejected(stored, changes, message):
    data, model, image_set = (
        edit_manifest(stored / n, **changes) for n in ("data", "model", "set")
    )
    for call in (
        lambda: synthfundus.train(data, recipe="smoke"),
        lambda: synthfundus.generate(model=model),
        lambda: synthfundus.publish(image_set, dry_run=True),
    ):
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("name: smoke", "name: !!python/object/apply:os.mkdir [ran]"),
        ("name: resnet10t", "name: local-dir:ran"),
        ("solver: unipc", "solver: os.system"),
    ],
)
def test_an_untrusted_recipe_executes_no_code(stored, old, new, monkeypatch):
    monkeypatch.chdir(stored)
    recipe = stored / "model/recipe.yaml"
    assert old in recipe.read_text()
    recipe.write_text(recipe.read_text().replace(old, new))
    with pytest.raises(UserError, match=r"not valid YAML|timm has no model|solver cannot be"):
        synthfundus.generate(model=edit_manifest(stored / "model", files={}), n=1)
    assert not (stored / "ran").exists()
