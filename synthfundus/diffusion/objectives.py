"""Forward processes and prediction targets. Time runs from 0 (clean) to 1 (noise)."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from ..runtime.device import to_device

ObjectiveName = Literal["flow", "linear", "cosine"]
Solver = Literal["dpm++", "unipc", "ddim", "ddpm"]

_TIMESTEP_COUNT = 1000
# Sampling starts from pure noise, which is right only where almost no signal remains.
_MIN_FIRST_TIMESTEP = 980
_BETA_RANGE = {"beta_start": 1e-4, "beta_end": 0.02}


class Objective(Protocol):
    """A forward process with its prediction target."""

    def sample_times(self, count: int) -> Tensor:
        """Sample training times (count,)."""

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noisy samples at `time` (batch,) and their target, both like `clean`."""

    def build_scheduler(
        self, solver: Solver, step_count: int, shift: float, device: torch.device
    ) -> tuple[Any, list[float]]:
        """Return a new diffusers scheduler, and the time of each of its steps.

        Args:
            solver: Selects the scheduler class.
            step_count: The number of sampling steps.
            shift: Flow matching's time shift. DDPM objectives ignore it.
            device: The device of the latents.
        """


@dataclass(frozen=True)
class FlowMatching:
    """Flow matching (Lipman et al., 2023): predict the velocity along a straight path.

    Training times are logit-normal (Esser et al., 2024), with `time_mean` and `time_std`.
    """

    time_mean: float
    time_std: float

    def sample_times(self, count: int) -> Tensor:
        return (torch.randn(count) * self.time_std + self.time_mean).sigmoid()

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.lerp(clean, noise, _broadcast_like(time, clean)), noise - clean

    def build_scheduler(
        self, solver: Solver, step_count: int, shift: float, device: torch.device
    ) -> tuple[Any, list[float]]:
        options = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        scheduler = _build_scheduler(solver, step_count, device, flow_shift=shift, **options)
        return scheduler, scheduler.sigmas[:-1].tolist()


class LinearDDPM:
    """DDPM (Ho et al., 2020): predict the noise, with 1,000 linearly increasing betas."""

    beta_schedule = "linear"
    betas = torch.linspace(_BETA_RANGE["beta_start"], _BETA_RANGE["beta_end"], _TIMESTEP_COUNT)

    def sample_times(self, count: int) -> Tensor:
        return torch.randint(_TIMESTEP_COUNT, (count,)) / _TIMESTEP_COUNT

    def add_noise(self, clean: Tensor, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        timesteps = (time * _TIMESTEP_COUNT).round().long()
        alpha_bars = to_device((1 - self.betas).cumprod(0), clean.device)
        alpha_bar = _broadcast_like(alpha_bars[timesteps], clean)
        return alpha_bar.sqrt() * clean + (1 - alpha_bar).sqrt() * noise, noise

    def build_scheduler(
        self, solver: Solver, step_count: int, shift: float, device: torch.device
    ) -> tuple[Any, list[float]]:
        options = {"beta_schedule": self.beta_schedule, **_BETA_RANGE}
        if solver in ("dpm++", "unipc"):
            # 1,000 timesteps bound 999 intervals. One more step would be empty, and give NaN.
            step_count = min(step_count, _TIMESTEP_COUNT - 1)
            scheduler = _build_scheduler(solver, step_count, device, **options)
            return scheduler, (scheduler.timesteps / _TIMESTEP_COUNT).tolist()
        # By default these two clip to the pixel range, which latents exceed.
        scheduler = _build_scheduler(solver, step_count, device, clip_sample=False, **options)
        # Their own integer stride would start 501 steps at timestep 500. So the noise schedule is
        # respaced (Nichol and Dhariwal, 2021) to one timestep for each sampling step.
        first_timestep = max(_TIMESTEP_COUNT * (1 - 1 / step_count), _MIN_FIRST_TIMESTEP)
        timesteps = torch.linspace(first_timestep, 0, step_count).round().long()
        scheduler.alphas_cumprod = scheduler.alphas_cumprod[timesteps.flip(0)]
        scheduler.register_to_config(num_train_timesteps=step_count)
        scheduler.set_timesteps(step_count)
        return scheduler, (timesteps / _TIMESTEP_COUNT).tolist()


class CosineDDPM(LinearDDPM):
    """DDPM with the cosine noise schedule (Nichol and Dhariwal, 2021)."""

    beta_schedule = "squaredcos_cap_v2"
    _angles = torch.linspace(0.008, 1.008, _TIMESTEP_COUNT + 1, dtype=torch.float64) / 1.008
    _alpha_bar = torch.cos(_angles * torch.pi / 2) ** 2
    betas = (1 - _alpha_bar[1:] / _alpha_bar[:-1]).clamp(max=0.999).float()


def _build_scheduler(solver: Solver, step_count: int, device: torch.device, **options: Any) -> Any:
    import diffusers  # Imported here because it takes seconds, and only sampling needs it.

    scheduler_classes: dict[Solver, Any] = {
        "dpm++": diffusers.DPMSolverMultistepScheduler,
        "unipc": diffusers.UniPCMultistepScheduler,
        "ddim": diffusers.DDIMScheduler,
        "ddpm": diffusers.DDPMScheduler,
    }
    scheduler = scheduler_classes[solver](**options)
    scheduler.set_timesteps(step_count)
    if solver in ("dpm++", "unipc"):
        # Otherwise it looks up the first timestep, which is ambiguous once rounding repeats it.
        scheduler.set_begin_index(0)
    if solver == "unipc":  # It stacks its sigmas with tensors on the device.
        scheduler.sigmas = scheduler.sigmas.to(device)
    return scheduler


def _broadcast_like(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.ndim - 1))
