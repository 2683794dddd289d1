import numpy as np
import pytest
import torch
from procedural_fundus import get_disc_position, render_fundus
from scipy import ndimage

from synthfundus.transforms.acquisition import locate_optic_discs, measure_acquisition
from synthfundus.transforms.augmentation import build_rotation_matrices, warp_images, warp_points
from synthfundus.transforms.batch import ImageBatch
from synthfundus.transforms.contrast import (
    apply_gaussian_blur,
    denormalize_contrast,
    normalize_contrast,
)
from synthfundus.transforms.corruptions import add_blur
from synthfundus.transforms.sharpness import adjust_sharpness, measure_sharpness


@pytest.fixture(scope="module")
def images():
    pixels = torch.from_numpy(np.stack([render_fundus(seed, seed % 3, 256) for seed in range(6)]))
    apertures = torch.tensor([[1, 1, 1, 1], [1, 1, 0.8, 0.7]] * 3, dtype=torch.float64)
    fov_masks = ImageBatch(pixels, apertures).get_fov_masks()
    return ImageBatch(pixels * fov_masks.byte().permute(0, 2, 3, 1), apertures)


def test_contrast_normalization_round_trips_exactly_under_autocast(images):
    with torch.autocast("cpu", torch.bfloat16):
        pixels = denormalize_contrast(*normalize_contrast(images), images.get_fov_masks())
    assert torch.equal(pixels, images.pixels)


def test_gaussian_blur_matches_scipy():
    noise = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    expected = ndimage.gaussian_filter(noise, 4)
    assert np.allclose(apply_gaussian_blur(noise, 1 / 16), expected, atol=1e-3)


def test_optic_discs_are_located(images):
    expected = torch.tensor([get_disc_position(seed) for seed in range(6)]).float()
    discs = locate_optic_discs(normalize_contrast(images)[0], images.get_fov_masks())
    assert (discs - expected).norm(dim=1).max() < 0.14


def test_warped_points_follow_warped_images():
    points = torch.tensor([get_disc_position(seed) for seed in range(6)]).float()
    transforms = build_rotation_matrices(torch.linspace(-20, 20, 6), torch.arange(6) % 2)
    axis = (torch.arange(256) + 0.5) / 128 - 1
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    blobs = (-((grid - points[..., None, None]) ** 2).sum(1, keepdim=True) / 0.002).exp()
    warped = warp_images(blobs, transforms)
    centroids = (warped * grid).sum((2, 3)) / warped.sum((2, 3))
    assert torch.allclose(centroids, warp_points(points, transforms), atol=0.005)


def test_blur_lowers_clarity(images):
    assert (
        measure_acquisition(add_blur(images)).clarity < measure_acquisition(images).clarity
    ).all()


@pytest.mark.parametrize("change", [-0.3, 0.3])
def test_sharpness_adjustment_moves_about_halfway_to_target(images, change):
    normalized = normalize_contrast(images)[0]
    initial = measure_sharpness(normalized)
    fractions = (
        measure_sharpness(adjust_sharpness(normalized, initial + change)) - initial
    ) / change
    assert fractions.min() > 0.3 and fractions.max() < 0.8
    assert torch.allclose(adjust_sharpness(normalized, initial), normalized, atol=1e-5)
