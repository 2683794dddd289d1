"""Training with known latents, lesion editing, and the recipe choices that depend on the data."""

from dataclasses import replace

import pytest
import torch

import synthfundus
from synthfundus.datasets.fundus_dataset import sample_balanced_indices
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.components import load_codec
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.model.lesion_editing import edit_lesions
from synthfundus.runtime.device import select_device
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.tasks.inpainting import sample_known_masks
from synthfundus.tasks.latents import ViewEncoder
from synthfundus.tasks.recipe_selection import resolve_recipe, select_recipe
from synthfundus.transforms.acquisition import measure_acquisition

CPU = torch.device("cpu")


def open_checkpoint(model):
    return Checkpoint(model, read_model(model)[0], select_device())


def test_masks_are_given_whole_and_images_in_part():
    torch.manual_seed(0)
    recipe = load_recipe("cpu").with_overrides({"denoiser.inpainting_probability": 0.5})
    latents = torch.zeros(2000, recipe.get_latent_channel_count("denoiser"), 16, 16)
    known = sample_known_masks(recipe, latents)
    image, vessels, lesions = (known[:, x].mean((1, 2, 3)) for x in recipe.latent_spans.values())
    assert {*vessels.tolist(), *lesions.tolist()} == {0, 1}
    assert vessels.mean() == pytest.approx(0.3, abs=0.04)
    assert (image > 0).float().mean() == pytest.approx(0.2, abs=0.04)
    assert 0.5 < image[image > 0].mean() < 0.9


def test_example_weights_leave_the_grades_balanced():
    torch.manual_seed(0)
    grades, weights = torch.tensor([0, 0, 0, 1]), torch.tensor([0.0, 0.1, 0.3, 0.01])
    frequencies = sample_balanced_indices(grades, 20_000, weights=weights).bincount() / 20_000
    assert frequencies.tolist() == pytest.approx([0, 0.125, 0.375, 0.5], abs=0.015)


def test_supersampled_views_show_the_same_images(pair_model, pair_data, tmp_path):
    checkpoint = open_checkpoint(pair_model)
    dataset, views = PreparedDataset.open(pair_data), []
    for resolution in (64, 128):
        train = dataset.load_splits(resolution, tmp_path).train.select_first(6)
        acquisition = measure_acquisition(train.get_batch(torch.arange(6), CPU))
        train = train.with_vessel_masks(torch.zeros(len(train.pixels), 128, 16).byte())
        encoder = ViewEncoder(train, acquisition, load_codec(checkpoint), checkpoint)
        views.append(encoder.encode_dataset(1))
    plain, supersampled = (view["latents"].flatten(1).float() for view in views)
    assert torch.cdist(supersampled, plain).argmin(1).tolist() == [*range(6)]
    assert torch.equal(*(view["fov_masks"] for view in views))


def test_lesion_edits_are_nested_and_leave_other_pixels_unchanged(lesion_model):
    generator = ImageGenerator.from_checkpoint(open_checkpoint(lesion_model))
    masks = torch.zeros(1, 2, 64, 64)
    masks[0, 0, 20, 20], masks[0, 0, 30:36, 30:36], masks[0, 1, 44:47, 20:23] = 1, 1, 1
    image = replace(generator([SampleRequest(2, 0, 0)]), lesion_masks=masks)
    edits = edit_lesions(generator, image, 2, seed=0)
    assert not edits.lesion_masks[0].any()
    assert (edits.lesion_masks.diff(dim=0) >= 0).all()
    assert torch.equal(edits.pixels[2], image.pixels[0])
    is_changed = (edits.pixels[0] != image.pixels[0]).any(2)
    assert is_changed[30:36, 30:36].any()
    assert not is_changed[:14].any() and not is_changed[:, 42:].any()


def test_data_without_lesion_masks_gets_the_starters_segmenter(data, lesion_model, monkeypatch):
    starter_manifest = read_model(lesion_model)[1]
    monkeypatch.setattr(
        "synthfundus.tasks.recipe_selection.read_starter_manifest", lambda: starter_manifest
    )
    monkeypatch.setattr("synthfundus.tasks.trainer.STARTER_DIRECTORY", lesion_model)
    dataset, recipe = PreparedDataset.open(data), load_recipe("smoke")
    assert not resolve_recipe(recipe, dataset).has_lesions
    pretrained = recipe.with_overrides({"pretrained": True})
    assert resolve_recipe(pretrained, dataset).lesion_segmenter.from_starter
    monkeypatch.setattr("synthfundus.tasks.trainer.build_backbone", lambda *_: None)
    settings = {"pretrained": True, "lesion_autoencoder.schedule.steps": 2}
    result = synthfundus.train(data, recipe="smoke", settings=settings, only="lesion_autoencoder")
    assert not {"lesion_segmenter", "lesion_autoencoder"} & {*result["waiting"]}


def test_the_gpu_denoiser_shrinks_with_the_data(data, monkeypatch):
    dataset = PreparedDataset.open(data)

    def get_widths(image_count, overrides):
        monkeypatch.setattr(PreparedDataset, "get_split_size", lambda *_: image_count)
        recipe = select_recipe("gpu", False, None, {"lesion_segmenter": None} | overrides)
        return resolve_recipe(recipe, dataset).denoiser.shape.widths

    assert get_widths(2000, {}) == (96, 160, 224)
    assert get_widths(200_000, {}) == (256, 512, 768)
    assert get_widths(2000, {"denoiser.shape.widths": [256, 512]}) == (256, 512)
