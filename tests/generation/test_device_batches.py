"""What keeps a GPU busy must not change a set: device noise, full batches and CUDA graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from synthfundus.diffusion.noise import sample_seeded_noise
from synthfundus.filters.statistics import FilterStatistics
from synthfundus.generation.rejection_sampling import RejectionSampler
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.runtime.cuda_graphs import GraphedFunction
from synthfundus.runtime.device import select_device


def mix_bits(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [0, 5, 2**53 - 1, 2**64 - 1])
def test_noise_equals_splitmix64_in_python_integers(seed):
    words = [mix_bits((mix_bits(seed) + n * 0x9E3779B97F4A7C15) % 2**64) for n in range(1, 51)]
    uniforms = [((word >> shift) % 2**23 + 0.5) / 2**23 for word in words for shift in (0, 32)]
    noise = sample_seeded_noise([seed], (9, 11), select_device().device).flatten().cpu()
    assert noise.tolist() == pytest.approx(stats.norm.ppf(uniforms[:99]), abs=1e-4)


def test_noise_of_consecutive_seeds_is_independent_and_gaussian():
    noise = sample_seeded_noise(range(20), (20_000,)).numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    shifted = np.concatenate([noise[:, 2:], noise[:, 1:-1], noise[:, :-2]])
    assert np.abs(np.corrcoef(shifted) - np.eye(60)).max() < 0.035


def test_full_batches_accept_and_count_the_same_candidates(model):
    recipe, manifest = read_model(model)
    checkpoint = Checkpoint(model, recipe, select_device("fp32"))
    sampler = RejectionSampler.load(
        checkpoint, manifest, seed=0, pairs=False, filtered=True, resolution=recipe.size
    )
    thresholds, severities = sampler.filter_pipeline.thresholds, np.full(11, 2.0)
    thresholds.update(dict.fromkeys(thresholds, 1e9))
    images = sampler.sample(range(11), severities, FilterStatistics())
    thresholds["grade"] = np.median([image.columns["grade_error"] for image in images]) + 1e-3

    def sample_rows(fill_batches):
        statistics, sizes = FilterStatistics(), []

        def generate_images(requests):
            sizes.append(len(requests))
            return sampler.generator(requests)

        variant = replace(
            sampler, generator=generate_images, batch_size=8, fill_batches=fill_batches
        )
        images = variant.sample(range(11), severities, statistics)
        return {x.row: x.columns["seed"] for x in images}, vars(statistics), sizes

    *plain, plain_sizes = sample_rows(False)
    *filled, filled_sizes = sample_rows(True)
    assert filled == plain and len(plain[0]) == 11
    assert {*filled_sizes} == {8} and len(filled_sizes) < len(plain_sizes)


@pytest.mark.cuda
def test_a_graphed_function_follows_its_inputs_and_shapes():
    device_context = select_device()
    layer, calls = torch.nn.Linear(4, 4).to(device_context.device), []

    def compute(x, absent, offset):
        calls.append(absent)
        return layer(x) + offset

    graphed = GraphedFunction(compute)
    with torch.no_grad():
        inputs = [torch.randn(2, n, 4, device=device_context.device) for n in [3] * 9 + [2, 3]]
        outputs = []
        for x, offset in inputs:
            with device_context.autocast():
                outputs.append((graphed(x, None, offset), layer(x) + offset))
    assert all(torch.allclose(*pair) for pair in outputs)
    assert len(calls) == (6 if device_context.is_cuda else 11)
