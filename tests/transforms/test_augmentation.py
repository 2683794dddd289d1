import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from procedural_fundus import render_fundus

from synthfundus.transforms.augmentation import (
    AugmentationConfig,
    add_central_reflex,
    add_sensor_noise,
    jitter_colors,
)
from synthfundus.transforms.batch import ImageBatch
from synthfundus.transforms.fov import Aperture, get_aperture_mask, infer_aperture
from synthfundus.transforms.normalization import NORMALIZATIONS


def build_identical_images(count):
    pixels = np.asarray(render_fundus(0, 2, 64)) * get_aperture_mask(Aperture(), 64)[..., None]
    return ImageBatch(torch.from_numpy(pixels).expand(count, -1, -1, -1), torch.ones(count, 4))


def test_range_normalization_round_trips_exactly():
    images, normalization = build_identical_images(1), NORMALIZATIONS["raw"]
    pixels = normalization.denormalize(*normalization.normalize(images), images.get_fov_masks())
    assert torch.equal(pixels, images.pixels)


def test_crop_scale_above_one_shrinks_fov_and_pads_with_black():
    torch.manual_seed(0)
    config = AugmentationConfig(crop_scale=(1.25, 1.25), contrast_jitter=0)
    views = NORMALIZATIONS["raw"].augment(build_identical_images(8), config)
    fov_fractions = (views[:, 0] > -0.6).float().mean((1, 2))
    assert fov_fractions.tolist() == pytest.approx([np.pi / 4 / 1.25**2] * 8, abs=0.03)
    assert len({view.numpy().tobytes() for view in views}) == 8


def test_color_jitter_stays_inside_fov_and_within_strength():
    torch.manual_seed(0)
    images = build_identical_images(200)
    jittered = jitter_colors(images, 0.1)
    assert not (jittered.pixels * (1 - images.get_fov_masks().permute(0, 2, 3, 1))).any()
    ratios = jittered.pixels.float().mean((1, 2, 3)) / images.pixels.float().mean()
    assert 0.87 < ratios.min() < 0.93 < 1.07 < ratios.max() < 1.13


@given(st.lists(st.integers(60, 100), min_size=4, max_size=4), st.sampled_from([32, 64, 250]))
def test_aperture_is_recoverable_from_pixels(extents, resolution):
    mask = get_aperture_mask(Aperture(*(extent / 100 for extent in extents)), resolution)
    assert np.array_equal(get_aperture_mask(infer_aperture(mask[..., None]), resolution), mask)


def test_a_reflex_brightens_only_the_centre_of_wide_vessels():
    torch.manual_seed(0)
    masks = torch.zeros(200, 1, 32, 32)
    masks[..., 4:6], masks[..., 16:25] = 1, 1
    images = -masks.expand(-1, 3, -1, -1)
    change = (add_central_reflex(images, masks, 0.5) - images)[:, 1, 16]
    assert (change[:, 20] > 0).float().mean() == pytest.approx(0.5, abs=0.1)
    assert not change[:, :17].any() and not change[:, 24:].any()


def test_sensor_noise_varies_in_strength_and_channel_correlation():
    torch.manual_seed(0)
    noise = add_sensor_noise(torch.zeros(100, 3, 64, 64), 0.4).flatten(2)
    correlations = torch.cosine_similarity(noise[:, 0], noise[:, 1])
    assert noise.std((1, 2)).max() == pytest.approx(0.4, abs=0.03)
    assert correlations.min() < 0.1 and correlations.max() > 0.9
