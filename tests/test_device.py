"""GPU-specific behavior. Without a GPU, the parts that a CPU can run."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from synthfundus import generate, train
from synthfundus.filters.pipeline import FilterPipeline
from synthfundus.generation.writer import open_png_encoders
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import ImageGenerator, SampleRequest
from synthfundus.model.super_resolution import SuperResolver
from synthfundus.runtime.device import DeviceContext, select_device
from synthfundus.storage.manifests import SetManifest
from synthfundus.storage.outputs import read_manifest
from synthfundus.storage.png import encode_png
from synthfundus.storage.shards import get_shard_paths, read_column
from synthfundus.training.train_step import find_accumulation_steps

pytestmark = pytest.mark.cuda
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
CPU_FP32 = DeviceContext(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("slow", [False, True])
def test_default_device_matches_fp32_on_the_cpu(pair_model, slow):
    if select_device() == CPU_FP32:
        pytest.skip("the default device is the reference")
    recipe, manifest = read_model(pair_model)
    checkpoint, reference = (
        Checkpoint(pair_model, recipe.with_sampling(slow), x) for x in (select_device(), CPU_FP32)
    )
    requests = [SampleRequest(2.5, seed, seed) for seed in range(4)]
    images, expected = (
        ImageGenerator.from_checkpoint(x)(requests) for x in (checkpoint, reference)
    )
    assert images.pixels.device == checkpoint.device_context.device
    assert (images.pixels.cpu().float() - expected.pixels).abs().mean() < 1
    on_cpu = replace(images, pixels=images.pixels.cpu(), vessel_masks=images.vessel_masks.cpu())
    scores, expected_scores = (
        FilterPipeline.load(x, manifest, pairs=True).compute_scores(batch, torch.full((4,), 2.5))
        for x, batch in ((checkpoint, images), (reference, on_cpu))
    )
    torch.testing.assert_close(scores, expected_scores, atol=0.1, rtol=0.1)
    upscaled = SuperResolver.from_checkpoint(checkpoint)(images, 128)
    assert upscaled.vessel_masks.shape == (4, 1, 128, 128)


def test_worker_processes_encode_images_without_importing_torch():
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    with open_png_encoders(DeviceContext(torch.device("cuda"), torch.bfloat16)) as workers:
        png = workers.submit(encode_png, pixels).result()
        has_torch = workers.submit(lambda: "torch" in __import__("sys").modules).result()
    assert np.array_equal(Image.open(io.BytesIO(png)), pixels)
    assert not has_torch


def test_generation_halves_its_batch_until_it_fits(model, monkeypatch, tmp_path):
    def generate_seeds(directory):
        generate(model=model, n=21, no_filter=True, out=directory)
        return read_column(
            get_shard_paths(directory, read_manifest(directory, SetManifest)), "seed"
        )

    expected, call = generate_seeds(tmp_path / "unlimited"), ImageGenerator.__call__

    def call_with_memory_limit(generator, requests):
        if len(requests) > 5:
            raise torch.OutOfMemoryError
        return call(generator, requests)

    monkeypatch.setattr(ImageGenerator, "__call__", call_with_memory_limit)
    assert generate_seeds(tmp_path / "limited") == expected


def test_accumulation_steps_double_until_a_microbatch_fits():
    def find_steps(max_microbatch_size):
        def probe(microbatch_size):
            if microbatch_size > max_microbatch_size:
                raise torch.OutOfMemoryError

        return find_accumulation_steps(probe, 100, 1)

    assert [find_steps(size) for size in (100, 30, 2)] == [1, 4, 64]
    with pytest.raises(torch.OutOfMemoryError):
        find_steps(1)


@requires_gpu
def test_batch_larger_than_gpu_memory_uses_gradient_accumulation(data, capsys):
    # The memory probe reserves a tenth of the device, which leaves it 500 MB.
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(0.1 + (5e8 + torch.cuda.memory_reserved()) / total)
    try:
        settings = {"grader.schedule": {"steps": 2, "batch_size": 2048}}
        train(data, recipe="smoke", settings=settings, only="grader")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "gradient accumulation" in capsys.readouterr().err


@requires_gpu
def test_compiled_and_eager_training_reach_a_similar_error(data, tmp_path):
    def train_student(compiled):
        settings = {f"{name}.schedule.compile": compiled for name in ("denoiser", "student")}
        result = train(data, recipe="smoke", settings=settings, out=tmp_path / str(compiled))
        return result["parts"]["student"]["validation_metrics"]["sample_error"]

    assert train_student(True) == pytest.approx(train_student(False), rel=0.5)
