"""The few-step student that is distilled from the guided denoiser."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .conditioning import Condition, Denoiser


class Student(nn.Module):
    """A denoiser that samples in `step_count` Euler steps, without classifier-free guidance.

    Attributes:
        times: The start time of each step, followed by 0. Training takes them from the teacher.
    """

    def __init__(self, denoiser: Denoiser, step_count: int, self_guidance: float = 0) -> None:
        super().__init__()
        self.denoiser, self.self_guidance = denoiser, self_guidance
        self.times = nn.Buffer(torch.linspace(1, 0, step_count + 1))

    @torch.no_grad()
    def apply_distillation_delta(self, base_student: "Student", base_teacher: Denoiser) -> None:
        """Add `base_student` − `base_teacher` to the weights, which shortens fine-tuning."""
        networks = self.denoiser, base_student.denoiser, base_teacher
        parameter_lists = (network.parameters() for network in networks)
        for parameter, distilled, original in zip(*parameter_lists, strict=True):
            parameter += distilled - original

    def forward(self, noise: Tensor, condition: Condition) -> Tensor:
        """Return the state after each step, (batch, step_count, channels, size, size)."""
        states = [noise]
        for start, end in pairwise(self.times):
            state = states[-1].detach()
            velocity = self.denoiser.predict_self_guided(
                state, start.expand(len(state)), condition, self.self_guidance
            )
            states.append(state + (end - start) * velocity)
        return torch.stack(states[1:], 1)
