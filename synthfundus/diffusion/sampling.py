"""The solver loop that turns noise into samples."""

import zlib
from collections import deque
from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor

from ..runtime.base_config import BaseConfig
from .guidance import Predictor
from .objectives import Objective, Solver


class SamplingConfig(BaseConfig):
    """The multi-step sampler, which is also the distillation teacher."""

    solver: Solver
    """The diffusers scheduler. Flow matching takes `dpm++` or `unipc`."""
    steps: int = Field(ge=1, le=1000)
    """The number of sampling steps."""
    shift: float = Field(ge=0.05, le=20)
    """Flow matching's time shift. Above 1, more steps fall at high noise."""
    guidance: float = Field(ge=0)
    """The classifier-free guidance scale. 1 is no guidance."""
    guidance_interval: tuple[float, float]
    """The times at which guidance applies. Other steps take one network evaluation, not two."""
    self_guidance: float = Field(default=0.0, ge=0)
    """The weight of guidance away from the denoiser's shallow head. 0 disables it."""
    clip_sample: bool = False
    """Whether `ddim` and `ddpm` clip each clean estimate to [-1, 1], for pixel-space models."""


def sample_latents(
    predict: Predictor,
    objective: Objective,
    config: SamplingConfig,
    noise: Tensor,
    clean: Tensor | None = None,
) -> Tensor:
    """Return the final state of `iter_trajectory`, which takes the same arguments."""
    return deque(iter_trajectory(predict, objective, config, noise, clean), 1)[0][1]


def iter_trajectory(
    predict: Predictor,
    objective: Objective,
    config: SamplingConfig,
    noise: Tensor,
    clean: Tensor | None = None,
) -> Iterator[tuple[float, Tensor]]:
    """Solve from noise to a sample.

    Args:
        predict: The denoiser, with its conditions and guidance.
        objective: The objective that `predict` was trained on.
        config: The solver and its step count.
        noise: Standard Gaussian noise, (batch, ...).
        clean: For editing, a sample whose noised version is the initial state.

    Yields:
        The time and the state before each step, and after the last.
    """
    scheduler, times = objective.build_scheduler(
        config.solver, config.steps, config.shift, noise.device
    )
    if config.clip_sample:
        scheduler.register_to_config(clip_sample=True)
    options = {}
    if config.solver == "ddpm":  # Each sample's step noise is seeded by its initial noise.
        seeds = [zlib.crc32(row.numpy().tobytes()) for row in noise.cpu()]
        options["generator"] = [torch.Generator().manual_seed(seed) for seed in seeds]
    x = noise
    if clean is not None:
        x, _ = objective.add_noise(clean, noise, noise.new_full(noise.shape[:1], times[0]))
    for timestep, time in zip(scheduler.timesteps, times, strict=True):
        yield time, x
        x = scheduler.step(predict(x, time), timestep, x, **options).prev_sample
    yield 0.0, x
