"""The bundled model, used from an empty workspace."""

from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from scipy import ndimage

import synthfundus
from synthfundus.filters.quality import GAUSSIAN_NAME, is_low_rank
from synthfundus.storage.manifests import SetManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.storage.starter import STARTER_DIRECTORY, read_starter_manifest
from synthfundus.storage.tensor_io import load_tensors
from synthfundus.storage.workspace import Workspace


def test_the_starter_is_small_and_has_no_image_descriptors():
    paths = [*STARTER_DIRECTORY.glob("*.safetensors")]
    assert sum(path.stat().st_size for path in paths) <= 30e6
    for path in paths:
        tensors = load_tensors(path)
        assert not {"descriptors", "acquisition.mean_colors"} & tensors.keys()
        assert {x.dtype for x in tensors.values() if x.is_floating_point()} == {torch.float16}


def test_the_starter_has_a_low_rank_feature_distribution():
    assert is_low_rank(load_tensors(STARTER_DIRECTORY / f"{GAUSSIAN_NAME}.safetensors"))


def test_the_starter_recipe_trained_it_on_open_data():
    manifest = read_starter_manifest()
    assert manifest.recipe.dump_effective() == load_recipe("starter").dump_effective()
    assert {source.name for source in manifest.data.sources} == {"DeepDRiD", "IDRiD", "HRF"}
    assert (manifest.license, manifest.copy_rate.count) == ("cc-by-sa-4.0", 10_000)


def test_an_empty_workspace_generates_every_grade_offline(hub, capsys):
    result = synthfundus.generate(n=5, batch_size=5)
    assert "starter" in capsys.readouterr().err
    assert (result["counts"], result["checked_for_copies"], hub.requests) == ([1] * 5, False, [])
    assert "unchecked for copies" in Path(result["path"], "README.md").read_text()
    assert synthfundus.publish(dry_run=True)["objections"] == []


def test_the_starter_generates_pairs_at_512_pixels():
    result = synthfundus.generate(model="starter", pairs=True, size=512, stage=2, n=1, batch_size=1)
    (row,) = datasets.load_dataset(result["path"], split="train")
    assert row["image"].size == row["mask"].size == (512, 512)
    assert ndimage.label(np.asarray(row["mask"]), np.ones((3, 3)))[1] < 40
    assert 0.02 < row["mask"].histogram()[255] / 512**2 < 0.2


@pytest.mark.parametrize("use_starter", [True, False])
def test_filter_prefers_the_sets_generator_to_the_latest_model(model, workspace, use_starter):
    Workspace(workspace).set_latest("model", model)
    synthfundus.generate(model="starter" if use_starter else None, n=1, no_filter=True)
    limits = dict.fromkeys(("grade", "discriminator", "distance", *["disc"] * use_starter), 1e9)
    manifest = read_manifest(Path(synthfundus.filter(limits=limits)["path"]), SetManifest)
    assert manifest.filter_model.recipe.name == ("starter" if use_starter else "smoke")
