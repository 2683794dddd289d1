"""Lesion segmentation, joint generation, and the conditioning and losses that support them."""

import numpy as np
import pytest
import torch

import synthfundus
from synthfundus.datasets.lesion_masks import find_annotated_rows, load_lesion_masks
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.losses.adversarial import balance_gradients
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.model.lesion_areas import (
    EMPTY_AREA,
    emphasize_lesion_areas,
    fit_lesion_area_moments,
    measure_lesion_areas,
    sample_lesion_areas,
)
from synthfundus.runtime.device import select_device
from synthfundus.storage.shards import read_column
from synthfundus.tasks.components.lesion_segmenter import paste_lesions
from synthfundus.transforms.acquisition import NO_GLARE, measure_glare
from synthfundus.transforms.augmentation import (
    sample_affine_distortions,
    sample_reorientations,
    warp_images,
    warp_points,
)
from synthfundus.transforms.batch import build_pixel_axis
from synthfundus.transforms.mask_cleanup import binarize_vessel_mask

CPU = torch.device("cpu")


def render_spots(points, size=64, radius=0.06):
    axis = build_pixel_axis(size, CPU)
    x, y = points.T[..., None, None, None]
    return torch.exp(-((axis - x) ** 2 + (axis[:, None] - y) ** 2) / radius**2)


def test_a_model_of_lesion_data_segments_and_generates_lesions(lesion_model):
    recipe, manifest = read_model(lesion_model)
    assert manifest.components["lesion_segmenter"].validation_metrics["dice"] > 0.5
    assert recipe.pairs is None
    generator = ImageGenerator.from_checkpoint(Checkpoint(lesion_model, recipe, select_device()))
    images = generator([SampleRequest(grade, grade, grade) for grade in (0, 3)])
    assert images.vessel_masks is None
    assert images.lesion_masks.shape == (2, 2, 64, 64)
    assert images.resize(128).lesion_masks.shape == (2, 2, 128, 128)
    assert (generator.statistics.lesion_area_moments[0, 0] == EMPTY_AREA).all()


def test_only_unannotated_diseased_photographs_are_model_labelled(lesion_data):
    dataset = PreparedDataset.open(lesion_data)
    annotations = load_lesion_masks(dataset, 64, None, CPU)
    masks = load_lesion_masks(dataset, 64, lambda x: torch.ones(len(x), 2, 64, 64).bool(), CPU)
    is_annotated = find_annotated_rows(dataset)
    is_healthy = torch.tensor(read_column(dataset.trainval_shards, "label")) == 0
    assert is_annotated.sum() == 10
    assert annotations[is_annotated].flatten(2).any(2).all()
    assert torch.equal(masks[is_annotated], annotations[is_annotated])
    assert not masks[is_healthy].any()
    assert (masks[~is_healthy & ~is_annotated] == 255).all()


def test_data_without_lesion_masks_trains_no_lesion_components(model):
    assert not read_model(model)[0].has_lesions


def test_pasting_changes_a_healthy_crop_only_at_the_lesions():
    source, target = torch.zeros(2, 1, 6, 48, 48)
    source[:, :3], target[:, 5] = 0.4, 1
    source[:, :3, 20:26, 20:26], source[:, 3, 20:26, 20:26] = -1, 1
    pasted = paste_lesions(source, target)
    assert torch.equal(pasted[:, 3:5], source[:, 3:5])
    assert pasted[:, :3, 22:24, 22:24].max() < -0.6
    assert not pasted[:, :3, :12].any()


def test_sampled_lesion_areas_follow_each_grade():
    assert (measure_lesion_areas(torch.zeros(1, 2, 32, 32)) == EMPTY_AREA).all()
    grades = torch.arange(3).repeat(400)
    noise = torch.randn(len(grades), 2, generator=torch.Generator().manual_seed(0))
    areas = EMPTY_AREA + grades[:, None] * (1 + 0.2 * noise)
    moments = fit_lesion_area_moments(areas, grades, 3)
    healthy, severe = (sample_lesion_areas(moments, [x] * 500, range(500)) for x in (0, 2))
    assert (healthy == EMPTY_AREA).all()
    assert [severe.mean(), severe.std()] == pytest.approx([1, 0.4], abs=0.06)
    assert torch.equal(sample_lesion_areas(moments, [2], [7]), severe[7:8])
    assert sample_lesion_areas(moments, [0.5], None).mean() == pytest.approx(-0.5, abs=0.03)


def test_sampled_lesion_areas_stay_near_the_training_range():
    moments = torch.tensor([[[EMPTY_AREA] * 2, [0, 0]], [[1, 1], [0.8, 0.8]]])
    areas = sample_lesion_areas(moments, [1] * 3000, range(3000))
    assert areas.max() == pytest.approx(3)
    emphasized = emphasize_lesion_areas(moments)
    assert sample_lesion_areas(emphasized, [0], [0])[0].tolist() == pytest.approx([-1.4, -1.4])
    assert emphasized[1].flatten().tolist() == pytest.approx([1.4, 1.32, 0.4, 0.4])


def test_glare_is_a_central_white_spot_other_than_the_disc():
    spot, disc = torch.tensor([[0.1, 0.0]]), torch.tensor([[-0.6, 0.0]])
    white = 2 * render_spots(spot, radius=0.1).expand(-1, 3, -1, -1)
    yellow = white * torch.tensor([1, 1, 0])[:, None, None]
    assert measure_glare(white, disc) > 0
    assert measure_glare(white, spot) < NO_GLARE
    assert measure_glare(yellow, disc) < NO_GLARE


def test_points_follow_affine_distortions():
    torch.manual_seed(0)
    points = torch.rand(16, 2) - 0.5
    transforms = sample_affine_distortions(sample_reorientations(16, 0.5), 1)
    warped = warp_images(render_spots(points), transforms, padding="zeros").clamp(min=0)[:, 0]
    axis = build_pixel_axis(64, CPU)
    centroids = torch.stack([warped.sum(1) @ axis, warped.sum(2) @ axis], 1)
    centroids /= warped.sum((1, 2))[:, None]
    assert torch.allclose(centroids, warp_points(points, transforms), atol=0.01)


@pytest.mark.parametrize("adversarial_scale", [1e-3, 1e3])
def test_the_adversarial_gradient_has_a_fixed_relative_norm(adversarial_scale):
    output = torch.zeros(2, requires_grad=True)
    main, adversarial = balance_gradients(output, 0.5)
    (4 * main[0] + adversarial_scale * adversarial[1]).backward()
    assert output.grad.tolist() == pytest.approx([4, 2])


def test_the_autoencoder_trains_with_a_discriminator(data, weight_updates):
    settings = {"pretrained": True, "autoencoder.adversarial_weight": 0.5}
    settings |= {"autoencoder.perceptual": {"name": "resnet10t", "stages": 2}}
    settings |= {"autoencoder.schedule": {"steps": 3, "batch_size": 4, "ema_span": 0}}
    synthfundus.train(data, recipe="smoke", settings=settings, only=["autoencoder"])
    adversarial_updates = weight_updates[-1]
    settings["autoencoder.adversarial_weight"] = 0
    synthfundus.train(data, recipe="smoke", settings=settings, only=["autoencoder"])
    assert all(adversarial_updates)
    assert len(adversarial_updates) > len(weight_updates[-1])


def test_vessel_binarization_joins_faint_gaps_and_removes_specks_and_rim_marks():
    probabilities, fov_mask = np.zeros((192, 192)), np.ones((192, 192), bool)
    probabilities[90:92, 30:160] = 0.9
    probabilities[90:92, 80:90] = 0.4
    expected = probabilities > 0
    probabilities[40:42, 40:42] = 0.9  # A speck.
    probabilities[140:142, 30:160] = 0.4  # Never confident.
    probabilities[4:6, 30:160] = 0.9  # Along the rim.
    assert (binarize_vessel_mask(probabilities, fov_mask) == expected).all()
