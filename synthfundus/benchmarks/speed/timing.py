"""Timing of a sampler from noise to written shards, through the code that `generate` runs."""

import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ...filters.pipeline import FilterPipeline
from ...filters.statistics import FilterStatistics
from ...generation.layout import SetLayout
from ...generation.planning import build_request, plan_balanced_severities
from ...generation.rejection_sampling import RejectionSampler
from ...generation.writer import write_shards
from ...model.checkpoint import Checkpoint
from ...runtime.profiling import record_timings, time_section
from ...storage.png import encode_png

STAGES = ("denoiser", "decoder", "filters", "super_resolution", "encoding")


class SamplerTimer:
    """Times the sampler of `checkpoint`'s recipe, with `filter_pipeline` and at `resolution`."""

    def __init__(
        self, checkpoint: Checkpoint, filter_pipeline: FilterPipeline, pairs: bool, resolution: int
    ) -> None:
        self.checkpoint, self._pairs = checkpoint, pairs
        self.sampler = RejectionSampler.from_checkpoint(
            checkpoint, filter_pipeline, seed=0, pairs=pairs, resolution=resolution
        )

    def count_network_evaluations(self) -> int:
        """Return the denoiser forward passes (NFE) per image, counted with hooks."""
        generator, calls = self.sampler.generator, []
        student = generator.student.denoiser if generator.student else None
        hooks = [
            network.register_forward_hook(lambda *_: calls.append(1))
            for network in (generator.denoiser, generator.mask_denoiser, student)
            if network is not None
        ]
        generator([build_request(0, 0, 0.0, 0)])
        for hook in hooks:
            hook.remove()
        return len(calls)

    def time_writing(self, count: int, parent_directory: Path) -> tuple[float, int]:
        """Write a temporary set of `count` images, and return the seconds and candidate count."""
        recipe, device_context = self.checkpoint.recipe, self.checkpoint.device_context
        layout = SetLayout({"train": count}, self._pairs, recipe.is_graded, recipe.classes)
        severities = plan_balanced_severities(count, recipe)
        with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
            start = time.perf_counter()
            shards = write_shards(Path(directory), self.sampler, severities, layout, device_context)
            return time.perf_counter() - start, sum(shards.counts.candidates)

    def time_stages(self, count: int) -> dict[str, float]:
        """Return each stage's milliseconds per image, run serially and with no rejections."""
        pipeline = self.sampler.filter_pipeline
        pipeline = replace(pipeline, thresholds=dict.fromkeys(pipeline.thresholds, math.inf))
        sampler = replace(self.sampler, filter_pipeline=pipeline)
        severities = plan_balanced_severities(count, self.checkpoint.recipe)
        with record_timings() as timings:
            for image in sampler.sample(range(count), severities, FilterStatistics()):
                with time_section("encoding"):
                    for array in image.get_arrays().values():
                        encode_png(array)
        return {stage: round(1000 * sum(timings[stage]) / count, 3) for stage in STAGES}
