"""Generation on a simulated GPU. `pytest -s` prints the operation counts of one batch."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from procedural_fundus import render_fundus, render_vessel_mask
from simulated_gpu import DEVICE, simulate_gpu

from synthfundus.filters.pipeline import FilterPipeline
from synthfundus.filters.statistics import FilterStatistics
from synthfundus.generation.rejection_sampling import Attempt, RejectionSampler
from synthfundus.metrics.vessels import compute_fragment_fraction
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.runtime.device import select_device
from synthfundus.transforms.batch import ImageBatch

ATTEMPTS = [Attempt(row, float(row)) for row in range(4)]


@pytest.mark.parametrize(("clean_masks", "resolution"), [(False, 96), (True, 128)])
def test_a_batch_synchronizes_at_most_twice(pair_model, clean_masks, resolution):
    recipe, manifest = read_model(pair_model)
    recipe = recipe.with_overrides({"pairs.clean_masks": clean_masks})
    with simulate_gpu() as counts:
        checkpoint = Checkpoint(pair_model, recipe, select_device())
        pipeline = FilterPipeline.load(checkpoint, manifest, pairs=True, generated=True)
        assert {"grade", "connectivity", "copies", "mask_copies"} <= pipeline.thresholds.keys()
        pipeline.thresholds.update(dict.fromkeys(pipeline.thresholds, 1e9))
        sampler = RejectionSampler.from_checkpoint(
            checkpoint, pipeline, seed=0, pairs=True, resolution=resolution
        )
        # The first batch uploads constants, and gives a threshold that rejects half of the next.
        first, _ = sampler.run_attempts(ATTEMPTS, FilterStatistics())
        pipeline.thresholds["grade"] = np.median([row["grade_error"] for row in first.columns])
        counts.reset()
        accepted, retries = sampler.run_attempts(ATTEMPTS, FilterStatistics())
        images = accepted.to_host()
    print(counts)
    assert len(images) == len(retries) == 2
    assert images[0].vessel_mask.shape == (resolution, resolution)
    assert counts.synchronizations <= 2, counts.sync_sites


def test_the_student_meets_the_requirements_of_a_cuda_graph(pair_model):
    with simulate_gpu() as counts:
        checkpoint = Checkpoint(pair_model, read_model(pair_model)[0], select_device())
        generator, requests = ImageGenerator.from_checkpoint(checkpoint), [SampleRequest(2, 0, 0)]
        condition = generator.sample_condition(requests, *generator.sample_acquisition(requests))
        noise = generator.sample_noise([0])
        for _ in range(2):  # The first call uploads constants, and precedes any capture.
            counts.reset()
            generator.student(noise, condition)
    assert counts.operator_calls and not counts.synchronizations + counts.host_to_device_copies


@pytest.mark.parametrize("resolution", [48, 200])
def test_resizing_on_a_gpu_matches_pillow(resolution):
    pixels = torch.from_numpy(np.stack([render_fundus(seed, 4) for seed in range(2)]))
    images = ImageBatch(pixels, torch.tensor([[1.0, 1, 1, 1], [1, 1, 0.8, 0.8]]))
    with simulate_gpu():
        resized = images.to(DEVICE).resize(resolution).pixels.cpu()
    difference = (resized.float() - images.resize(resolution).pixels).abs()
    assert difference.max() <= 1 and difference.mean() < 0.01


def test_connected_components_on_a_gpu_match_scipy():
    serpentine = np.zeros((128, 128), bool)
    serpentine[::2], serpentine[1::4, -1], serpentine[3::4, 0] = True, True, True
    serpentine[30:] = False
    rng = np.random.default_rng(0)
    trees = [render_vessel_mask(seed) for seed in range(3)]
    broken = [tree & (rng.random((128, 128)) > 0.3) for tree in trees]
    noise = [rng.random((128, 128)) < density for density in (0, 0.3, 0.41, 1)]
    masks = torch.from_numpy(np.stack([serpentine, serpentine.T, *trees, *broken, *noise]))[
        :, None
    ].float()
    with simulate_gpu():
        fractions = compute_fragment_fraction(masks.to(DEVICE)).cpu()
    expected = compute_fragment_fraction(masks)
    assert ((expected > 0.01) & (expected < 0.99)).sum() >= 3
    assert torch.allclose(fractions, expected, atol=1e-6)


def test_the_host_cost_script_runs():
    script = runpy.run_path(Path(__file__).parents[2] / "scripts/measure_host_cost.py")
    costs = script["measure_host_cost"](16, acceptance_rate=0.5, batch_size=8)
    assert 0 < costs["seeding_ms"] < costs["serial_ms"]
