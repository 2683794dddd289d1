"""`generate --from-masks` and `FundusPipeline.render_masks`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from set_helpers import read_card, read_set_samples

from synthfundus import FundusPipeline, UserError, generate, publish
from synthfundus import filter as filter_set
from synthfundus.generation.mask_rendering import open_given_masks
from synthfundus.ingest.given_masks import GivenMasks
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.model.inpainting import render_masks
from synthfundus.model.lesion_areas import select_likeliest_grades
from synthfundus.runtime.device import select_device
from synthfundus.storage.png import decode_png
from synthfundus.storage.recipe_files import load_recipe


def draw_tree(offset=0, size=(128, 128), mode="L", background=0, color=255):
    image = Image.new(mode, size, background)
    for end in ((100, 40 + offset), (96, 90 + offset), (50, 104), (54, 24)):
        ImageDraw.Draw(image).line([(30, 64 + offset), end], color, 3)
    return image


def draw_lesions():
    class_ids = np.zeros((128, 128), np.uint8)
    class_ids[40:48, 40:52], class_ids[70:80, 60:66] = 1, 2
    return Image.fromarray(class_ids)


@pytest.fixture
def mask_directory(tmp_path):
    (tmp_path / "masks").mkdir()
    for index in range(3):
        draw_tree(6 * index).save(tmp_path / "masks" / f"{index}.png")
    return tmp_path / "masks"


def test_each_row_has_its_given_mask_exactly(pair_model, mask_directory):
    result = generate(model=pair_model, from_masks=mask_directory, size=128, n=4)
    samples = read_set_samples(result)
    for sample, offset in zip(samples, (0, 6, 12, 0), strict=True):
        assert np.array_equal(sample.decode_mask(), draw_tree(offset))
    assert [sample.label for sample in samples] == [0, 1, 2, 1]
    assert "Keep this set as private" in read_card(result)
    paths = sorted(mask_directory.iterdir())
    output = FundusPipeline.from_pretrained(pair_model).render_masks(paths, size=128, seed=0)
    assert np.array_equal(output.masks[1], draw_tree(6))
    difference = np.asarray(output.images[1], int) - samples[1].decode_image()
    assert np.abs(difference).mean() < 1


def test_the_denoiser_receives_the_mask_and_returns_it(pair_model):
    recipe = read_model(pair_model)[0]
    generator = ImageGenerator.from_checkpoint(Checkpoint(pair_model, recipe, select_device()))
    masks = GivenMasks([draw_tree(0), draw_tree(20)], "vessels").load_batch([0, 1], 64)
    images = render_masks(generator, [SampleRequest(0, 1, 1)] * 2, masks)
    assert not torch.equal(*images.pixels)
    latents = generator.encode_images(replace(masks, pixels=images.pixels))
    expected = (generator.decode_latents(latents)[:, 3:] + 1).div(2).clamp(0, 1)
    assert torch.allclose(images.vessel_masks, expected * masks.get_fov_masks(), atol=0.02)


def test_publish_refuses_the_set_even_after_filtering(pair_model, mask_directory, hub):
    path = generate(model=pair_model, from_masks=mask_directory, stage=1)["path"]
    names = "density", "connectivity", "disc", "grade", "discriminator", "distance", "agreement"
    filtered = filter_set(path, model=pair_model, limits=dict.fromkeys(names, 1e9))
    for directory in (path, filtered["path"]):
        with pytest.raises(UserError, match="rendered from given masks"):
            publish(directory, repo="owner/private-set")
    assert not [request for request in hub.requests if "commit" in str(request)]


def test_changed_masks_make_another_set(pair_model, mask_directory):
    first = generate(model=pair_model, from_masks=mask_directory, n=1)
    draw_tree(9).save(mask_directory / "0.png")
    assert generate(model=pair_model, from_masks=mask_directory, n=1)["path"] != first["path"]


def test_lesion_masks_are_returned_exactly(lesion_model, tmp_path):
    (tmp_path / "lesions").mkdir()
    draw_lesions().save(tmp_path / "lesions/a.png")
    result = generate(
        model=lesion_model, from_masks=tmp_path / "lesions", masks="lesions", size=128
    )
    [sample] = read_set_samples(result)
    assert np.array_equal(decode_png(sample.lesion_mask), draw_lesions())
    assert sample.label > 0 and sample.mask is None


def test_the_likeliest_grade_follows_the_lesion_areas():
    moments = torch.tensor([[[-1, -1], [0, 0]], [[0, -1], [0.4, 0.1]], [[2, 1], [0.5, 0.8]]])
    areas = torch.tensor([[-1, -1], [0.3, -1], [1.5, 0]])
    assert select_likeliest_grades(areas, moments).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "variant",
    [
        {"color": 1},
        {"mode": "1"},
        {"background": 255, "color": 0},
        {"mode": "RGB", "background": (4, 2, 4), "color": (128, 0, 0)},
    ],
)
def test_vessel_masks_are_read_in_any_encoding(variant):
    clean, other = (GivenMasks([x], "vessels") for x in (draw_tree(), draw_tree(**variant)))
    assert torch.equal(*(given.load_batch([0], 128).vessel_masks for given in (clean, other)))


def test_a_wide_mask_is_centred_without_distortion():
    batch = GivenMasks([draw_tree(size=(128, 112))], "vessels").load_batch([0], 128)
    assert batch.apertures.tolist() == [[1, 1, 0.875, 0.875]]
    assert np.array_equal(batch.vessel_masks[0, 0, 8:108] * 255, np.asarray(draw_tree())[:100])


@pytest.mark.parametrize(
    ("image", "kind", "message"),
    [
        (draw_lesions(), "vessels", "shows no vessel tree"),
        (Image.new("L", (64, 64)), "vessels", "shows no vessel tree"),
        (draw_tree(), "lesions", "is no lesion mask"),
        (draw_tree(size=(400, 128)), "vessels", "is 400x128 px"),
    ],
)
def test_an_invalid_mask_is_named(image, kind, message):
    with pytest.raises(UserError, match=f"Mask 0 {message}"):
        GivenMasks.open([image], kind)


def test_a_model_that_cannot_inpaint_is_refused():
    recipe = load_recipe("smoke").with_overrides({"denoiser.inpainting_probability": 0})
    with pytest.raises(UserError, match="needs a model that was trained with given masks"):
        open_given_masks([draw_tree()], "vessels", recipe)


def test_options_that_set_the_rows_are_refused(mask_directory):
    with pytest.raises(UserError, match="--from-masks cannot be combined"):
        generate(from_masks=mask_directory, counts="3=2")
