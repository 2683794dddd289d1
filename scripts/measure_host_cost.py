"""Measure the host's CPU time for each accepted image when a GPU runs the networks.

It needs no GPU. The real sampler and writer run, with PNG encoding in worker processes as beside a
GPU, but stored images and random scores replace the networks. So the figures exclude kernel
launches, and say nothing about a GPU's own speed.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from synthfundus.filters.pipeline import FilterPipeline
from synthfundus.generation.layout import SetLayout
from synthfundus.generation.planning import build_request, plan_balanced_severities
from synthfundus.generation.rejection_sampling import RejectionSampler
from synthfundus.generation.writer import write_shards
from synthfundus.model.checkpoint import Checkpoint, read_model
from synthfundus.model.generator import SampleRequest
from synthfundus.model.lesion_areas import sample_lesion_areas
from synthfundus.runtime.device import select_device
from synthfundus.storage.png import encode_png
from synthfundus.storage.starter import STARTER_DIRECTORY
from synthfundus.transforms.batch import ImageBatch

_CORE_COUNT, _STORED_IMAGE_COUNT = 16, 8


def measure_host_cost(count: int, acceptance_rate: float, batch_size: int) -> dict[str, float]:
    """Return CPU milliseconds for each accepted image of the starter, and the rate they allow."""
    recipe, manifest = read_model(STARTER_DIRECTORY)
    checkpoint = Checkpoint(STARTER_DIRECTORY, recipe, select_device())
    sampler = RejectionSampler.load(
        checkpoint, manifest, seed=0, pairs=False, filtered=True, resolution=recipe.size
    )
    generator, seeding_seconds = sampler.generator, 0.0
    stored = generator([build_request(0, row, row % 5, 0) for row in range(_STORED_IMAGE_COUNT)])
    batch = stored.select(torch.arange(batch_size) % _STORED_IMAGE_COUNT)

    def replay_images(requests: Sequence[SampleRequest]) -> ImageBatch:
        nonlocal seeding_seconds
        start = time.thread_time()
        generator.statistics.acquisition.sample([r.acquisition_seed for r in requests])
        moments, severities = generator.statistics.lesion_area_moments, [0] * len(requests)
        assert moments is not None
        sample_lesion_areas(moments, severities, [r.noise_seed for r in requests])
        seeding_seconds += time.thread_time() - start
        return batch.select(slice(len(requests)))

    filters: Any = [
        SimpleNamespace(
            name=f.name, column=f.column, compute_scores=lambda c: torch.rand(len(c.images))
        )
        for f in sampler.filter_pipeline.filters
    ]
    thresholds = {f.name: acceptance_rate ** (1 / len(filters)) for f in filters}
    stand_ins: Any = {
        "generator": replay_images,
        "filter_pipeline": FilterPipeline(filters, thresholds),
    }
    sampler = replace(sampler, batch_size=batch_size, **stand_ins)
    gpu_context: Any = SimpleNamespace(is_cuda=True)

    for row_count in (_STORED_IMAGE_COUNT, count):  # The first run starts the encoder processes.
        layout = SetLayout({"train": row_count}, False, True, recipe.classes)
        severities = plan_balanced_severities(row_count, recipe)
        with tempfile.TemporaryDirectory() as directory:
            seeding_seconds, thread_start, process_start = (
                0,
                time.thread_time(),
                time.process_time(),
            )
            write_shards(Path(directory), sampler, severities, layout, gpu_context)
            thread_seconds = time.thread_time() - thread_start
            process_seconds = time.process_time() - process_start

    start = time.thread_time()
    for pixels in stored.pixels.numpy():
        encode_png(pixels)
    encoding = (time.thread_time() - start) / _STORED_IMAGE_COUNT
    # All threads of the main process count as serial, as if none ever released the GIL.
    serial = process_seconds / count
    return {
        "seeding_ms": round(1000 * seeding_seconds / count, 3),
        "bookkeeping_and_copies_ms": round(1000 * (thread_seconds - seeding_seconds) / count, 3),
        "transfer_and_shard_writing_ms": round(
            1000 * (process_seconds - thread_seconds) / count, 3
        ),
        "serial_ms": round(1000 * serial, 3),
        "parallel_png_encoding_ms": round(1000 * encoding, 3),
        "max_images_per_second_on_16_cores": round(min(1 / serial, (_CORE_COUNT - 1) / encoding)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2000, help="Accepted images.")
    parser.add_argument("--acceptance-rate", type=float, default=0.5)
    parser.add_argument("--batch-size", type=int, default=128)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    costs = measure_host_cost(arguments.n, arguments.acceptance_rate, arguments.batch_size)
    print(json.dumps(costs, indent=2))
