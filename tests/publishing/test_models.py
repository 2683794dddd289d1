from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from procedural_fundus import write_graded_directory
from safetensors.torch import load

import synthfundus
from synthfundus import UserError, generate, publish
from synthfundus.datasets.images import collate_images
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.features.reference import ReferenceDataset
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.runtime.device import select_device
from synthfundus.storage.manifests import ModelManifest
from synthfundus.storage.outputs import read_manifest

REPO = "researcher/generator"
PERMISSIVE_LIMITS = dict.fromkeys(("grade", "discriminator", "distance"), 1e9)


@pytest.fixture(scope="module")
def published_model(model):
    return Path(publish(model=model, dry_run=True, copy_sample=16)["path"])


def test_published_model_loads_by_repo_id(hub, model, published_model):
    result = publish(model=model, repo=REPO, license="cc-by-4.0", copy_sample=16)
    assert result["url"] == f"{hub.url}/{REPO}"
    assert hub.repos[REPO].private and not hub.repos[REPO].is_dataset
    card = ModelCard(hub.repos[REPO].get_files()["README.md"].decode())
    assert card.data.license == "cc-by-4.0"
    assert f"--model {REPO}" in card.text and " of 16 unfiltered images" in card.text
    fetched, local = (
        generate(model=source, n=4, no_filter=True) for source in (REPO, published_model)
    )
    assert fetched["path"] == local["path"]  # The same weights, so the same set.


def test_upload_has_no_descriptors_or_paths(hub, pair_model, pair_sources):
    publish(model=pair_model, repo=REPO, copy_sample=4)
    files = hub.repos[REPO].get_files()
    stored = {name: load(files[name]) for name in files if name.endswith(".safetensors")}
    assert "mask_index.safetensors" in stored
    assert not any("descriptors" in tensors for tensors in stored.values())
    assert not any(name.startswith("training") for name in files)
    assert not any(str(pair_sources[0].parent).encode() in content for content in files.values())
    generated = generate(model=REPO, pairs=True, n=2, no_filter=True)
    assert generated["rejections"] == {}


def test_fp16_export_generates_the_same_images(model, published_model):
    full, half = (
        ImageGenerator.from_checkpoint(Checkpoint(source, read_model(source)[0], select_device()))
        for source in (model, published_model)
    )
    half = replace(half, statistics=full.statistics)
    first, second = (
        generator([SampleRequest(2, 1, 1)]).pixels.float() for generator in (full, half)
    )
    assert (first - second).abs().mean() < 1


def test_copy_rate_counts_copies(model, data, monkeypatch):
    reference = ReferenceDataset.open(PreparedDataset.open(data), 64)
    training_images = collate_images(
        list(reference.iter_images(torch.arange(3))), torch.device("cpu")
    )
    training_images = replace(
        training_images, pixels=training_images.pixels.flip(1)
    )  # Upside down, as in the training augmentation.
    monkeypatch.setattr(ImageGenerator, "__call__", lambda *_: training_images)
    rate = publish(model=model, dry_run=True, copy_sample=3)["copy_rate"]
    assert (rate["flagged"], rate["same_eye"]) == ({"copies": 3}, 3)
    result = publish(model=model, dry_run=True, copy_sample=3, public=True, license="mit")
    assert "cannot be public" in result["objections"][0]
    assert "needs 1,000 images" in result["objections"][1]


def test_sets_of_published_model_are_unchecked_until_filtered_with_training_data(
    published_model, data, tmp_path
):
    generated = generate(model=published_model, n=10, no_filter=True)
    assert not generated["checked_for_copies"]
    assert "unchecked for copies" in Path(generated["path"], "README.md").read_text()
    with pytest.raises(UserError, match="name it with --model"):
        synthfundus.filter(generated["path"])
    synthfundus.filter(generated["path"], model=published_model, limits=PERMISSIVE_LIMITS)
    with pytest.raises(UserError, match="unchecked for copies"):
        publish()
    assert "unchecked for copies" in publish(dry_run=True)["objections"][0]
    unrelated_photos = write_graded_directory(tmp_path / "others", [2] * 5, 900_000)
    synthfundus.filter(
        generated["path"], model=published_model, real=unrelated_photos, limits=PERMISSIVE_LIMITS
    )
    assert "all of those photographs" in publish(dry_run=True)["objections"][0]
    checked = synthfundus.filter(
        generated["path"], model=published_model, real=data, limits=PERMISSIVE_LIMITS
    )
    assert checked["checked_for_copies"] and "copies" in checked["rejections"]
    card = Path(checked["path"], "README.md").read_text()
    assert "unchecked" not in card and "not known to be all" not in card
    assert publish(dry_run=True)["count"] == checked["count"]
    assert synthfundus.filter(model=published_model, limits=PERMISSIVE_LIMITS)["checked_for_copies"]


def test_republishing_preserves_weights_and_copy_rate(published_model):
    republished = read_manifest(
        Path(publish(model=published_model, dry_run=True)["path"]), ModelManifest
    )
    original = read_manifest(published_model, ModelManifest)
    assert (republished.files, republished.copy_rate) == (
        original.files,
        original.copy_rate,
    )


def test_mistyped_local_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clinic").mkdir()
    with pytest.raises(UserError, match="no model at clinic/modle"):
        generate(model="clinic/modle")
    assert not hub.requests
    with pytest.raises(UserError, match="locally or on the Hub"):
        generate(model="researcher/absent")


def test_model_and_set_arguments_are_not_interchangeable(model):
    with pytest.raises(UserError, match="with --model"):
        publish(model, dry_run=True)
    with pytest.raises(UserError, match="one at a time"):
        publish("set", model=model)
