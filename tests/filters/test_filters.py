import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from procedural_fundus import render_fundus
from scipy.spatial.distance import mahalanobis
from set_helpers import copy_with_thresholds, read_card, read_set_samples

from synthfundus import generate
from synthfundus.datasets.prepared import PreparedDataset
from synthfundus.filters import registry
from synthfundus.filters.base import CalibrationScores, Filter
from synthfundus.filters.calibration import calibrate_image_filters
from synthfundus.filters.copy_search import MAX_COPY_THRESHOLD, MIN_ALIGNED_SIMILARITY, CopySearch
from synthfundus.filters.pipeline import FilterPipeline, find_failures
from synthfundus.filters.quality import fit_gaussian
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.components import load_autoencoder
from synthfundus.runtime.device import select_device
from synthfundus.storage.recipe_files import load_recipe
from synthfundus.transforms.augmentation import sample_rotations, warp_images
from synthfundus.transforms.batch import ImageBatch
from synthfundus.transforms.corruptions import add_blur, add_noise
from synthfundus.transforms.descriptors import compute_descriptors


@pytest.fixture
def checkpoint(model):
    return Checkpoint(model, read_model(model)[0], select_device())


@pytest.fixture
def splits(data, tmp_path):
    return PreparedDataset.open(data).load_splits(64, tmp_path)


def load_filters(checkpoint, **options):
    return FilterPipeline.load(checkpoint, read_model(checkpoint.path)[1], **options)


def select_threshold(name, scores, **rates):
    recipe = load_recipe("smoke").with_overrides({f"filters.{k}": v for k, v in rates.items()})
    return registry.get_filter_class(name).select_threshold(scores, recipe)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("mislabelled", "grade"),
        ("blurred", "distance"),
        ("noisy", "distance"),
        ("training_images", "copies"),
    ],
)
def test_each_filter_rejects_its_corruption_and_passes_clean_images(model, case, name):
    audit = read_model(model)[1].audit
    assert audit[case].rejected[name] >= 0.85
    assert audit["clean"].rejected[name] <= 0.35


def test_rotated_mirrored_and_dimmed_copies_are_rejected_without_quality_filters(
    checkpoint, splits
):
    torch.manual_seed(0)
    pipeline = load_filters(checkpoint, quality=False)
    images = next(splits.train.iter_batches(40, checkpoint.device_context.device))
    rotated = warp_images(images.pixels.permute(0, 3, 1, 2) * 0.8, sample_rotations(40, 12))
    copies = ImageBatch(rotated.clamp(0, 255).byte().permute(0, 2, 3, 1), images.apertures)
    failures = find_failures(pipeline.compute_scores(copies, torch.zeros(40)), pipeline.thresholds)
    assert list(failures) == ["copies"]
    assert failures["copies"].all()


def test_copies_are_rejected_after_autoencoder_reconstruction(checkpoint, splits):
    pipeline = load_filters(checkpoint, quality=False)
    images = next(splits.train.iter_batches(40, checkpoint.device_context.device))
    normalized, mean_colors = checkpoint.normalization.normalize(images)
    reconstructed = load_autoencoder(checkpoint)(normalized, 0.0)[0]
    pixels = checkpoint.normalization.denormalize(
        reconstructed, mean_colors, images.get_fov_masks()
    )
    scores = pipeline.compute_scores(ImageBatch(pixels, images.apertures), torch.zeros(40))
    assert find_failures(scores, pipeline.thresholds)["copies"].all()


@pytest.mark.parametrize(
    ("corrupted", "min_similarity"), [(False, MAX_COPY_THRESHOLD), (True, MIN_ALIGNED_SIMILARITY)]
)
def test_warped_recolored_and_compressed_copies_match_and_other_eyes_do_not(
    corrupted, min_similarity
):
    eyes = torch.from_numpy(np.stack([render_fundus(seed, seed % 5) for seed in range(80)]))
    search = CopySearch(compute_descriptors(eyes[:40])[:, 0], 0, select_device())
    rng, copies = np.random.default_rng(0), []
    for row, pixels in enumerate(eyes[:40].numpy()):
        degrees, shift = (
            (rng.uniform(-10, 10), rng.uniform(-12, 12, 2)) if row % 4 else (9 * row, (0, 0))
        )
        margin = rng.uniform(-12, 10.5) * (row % 4 > 0)  # The zooms of affine views.
        image = Image.fromarray(pixels).rotate(degrees, Image.BICUBIC, translate=tuple(shift))
        box = (margin, margin, 128 - margin, 128 - margin)
        image = image.transform(image.size, Image.EXTENT, box, Image.BICUBIC)
        if corrupted:
            tinted = np.asarray(image) ** rng.uniform(0.9, 1, 3) * rng.uniform(0.8, 1, 3)
            Image.fromarray(tinted.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=70)
            image = Image.open(file)
        copies.append(ImageOps.mirror(image) if row % 2 else image)
    matches = search(torch.from_numpy(np.stack(copies)))
    assert matches.rows.tolist() == [*range(40)] and matches.similarities.min() > min_similarity
    assert matches.mirrored.tolist() == [False, True] * 20
    assert search(eyes[40:]).similarities.max() < MIN_ALIGNED_SIMILARITY


@pytest.mark.parametrize("corrupt", [add_blur, add_noise])
def test_the_discriminator_scores_corrupted_images_worse(checkpoint, splits, corrupt):
    # Its threshold cannot be tested here: a smoke model's own images score worse than either.
    torch.manual_seed(0)
    pipeline, held_out = load_filters(checkpoint), splits.held_out
    images = next(held_out.iter_batches(len(held_out), checkpoint.device_context.device))
    clean, corrupted = (
        pipeline.compute_scores(batch, held_out.grades)["discriminator"]
        for batch in (images, corrupt(images))
    )
    assert (corrupted[:, None] > clean).float().mean() > 0.95


def test_thresholds_weigh_grades_equally_and_respect_their_bounds():
    values = torch.arange(100.0)
    scores = CalibrationScores(values, torch.tensor([0] * 90 + [4] * 10), 200 + values)
    rates = {"grade": 0.1, "discriminator": 0.1, "distance": 0.12, "copies": 0}
    thresholds = {name: select_threshold(name, scores, **rates, least_real=0.1) for name in rates}
    assert thresholds == {"grade": 1.5, "discriminator": 289, "distance": 97, "copies": 0.7}


def test_the_copy_threshold_ignores_grades():
    scores = CalibrationScores(torch.linspace(0.2, 0.5, 200), torch.tensor([4] * 10 + [0] * 190))
    assert (scores.clean > select_threshold("copies", scores, copies=0.011)).sum() == 2


def test_the_grade_filter_passes_most_of_a_grade_that_the_grader_underestimates():
    grades, errors = torch.arange(5).repeat(10), torch.linspace(0, 0.5, 50)
    errors[grades == 4] += 0.8
    threshold = select_threshold("grade", CalibrationScores(errors, grades), grade=0.15)
    assert (errors[grades == 4] > threshold).sum() == 3


def test_a_nan_score_is_rejected():
    failures = find_failures({"grade": torch.tensor([0.5, 1.0, 1.5, torch.nan])}, {"grade": 1.0})
    assert failures["grade"].tolist() == [False, False, True, True]


def test_feature_distance_is_mahalanobis():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(20_000, 3)) @ [[1, 0.5, 0], [0, 2, 1], [0, 0, 3]] + 7
    gaussian, point = fit_gaussian(torch.from_numpy(features)), torch.tensor([9.0, 3, 8])
    expected = mahalanobis(point, features.mean(0), np.linalg.inv(np.cov(features.T)))
    distance = ((point - gaussian["mean"]) @ gaussian["whiten"]).norm()
    assert float(distance) == pytest.approx(expected, rel=0.01)


class BrightnessFilter(Filter):
    name, column, description = "brightness", "mean_level", "Mean pixel value"

    def compute_scores(self, candidates):
        return candidates.images.pixels.float().mean((1, 2, 3))


def test_a_new_filter_needs_one_class_and_one_registration(checkpoint, splits, tmp_path, request):
    registry.FILTERS.append(BrightnessFilter)
    request.addfinalizer(registry.FILTERS.pop)
    assert "brightness" not in load_filters(checkpoint).thresholds

    training, held_out = (split.select_first(10) for split in splits)
    thresholds, audit = calibrate_image_filters(checkpoint, training, held_out, torch.zeros(1))
    assert "brightness" in audit["clean"].rejected
    threshold = thresholds["brightness"]
    model = copy_with_thresholds(checkpoint.path, tmp_path / "model", brightness=threshold)
    result = generate(model=model, n=5)
    assert "| `mean_level` | Mean pixel value |" in read_card(result)
    for sample in read_set_samples(result):
        assert sample.columns["mean_level"] == pytest.approx(sample.decode_image().mean(), rel=1e-4)
        assert sample.columns["mean_level"] <= threshold
