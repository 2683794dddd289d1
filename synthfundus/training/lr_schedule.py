"""The warmup-stable-decay learning rate schedule."""

from ..config.schedule import ScheduleConfig

# The final fraction of a run over which the learning rate decays linearly to zero. Before that the
# rate is independent of the total step count, so a time budget can fix that count during training.
DECAY_FRACTION = 0.5


def get_learning_rate(schedule: ScheduleConfig, step: int, total_steps: int | None) -> float:
    """Return the learning rate of the zero-based `step`; `total_steps` is None until fixed."""
    decay = 1.0
    if total_steps and schedule.learning_rate_decay:
        decay = min(1, (total_steps - step) / (DECAY_FRACTION * total_steps))
    return schedule.learning_rate * min(1, (step + 1) / schedule.warmup_steps) * decay
