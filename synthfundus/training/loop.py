"""The training loop that every network uses: timing, checkpoints, validation and logging."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from ..config.schedule import ScheduleConfig
from ..runtime import distributed
from ..runtime.device import DeviceContext
from ..runtime.errors import UserError
from ..runtime.logging import log_info, track_progress
from ..runtime.profiling import time_section
from ..runtime.seeding import fork_seeded_rng
from .lr_schedule import DECAY_FRACTION, get_learning_rate
from .state import TrainingState
from .task import Task
from .time_budget import TimeBudget
from .train_step import TrainStep

CHECKPOINT_INTERVAL_SECONDS = 60
VALIDATION_INTERVAL_SECONDS = 180
# Checkpointing and validation are slow for large networks; each may use this fraction of a run.
_MAX_OVERHEAD_FRACTION = 0.03
_LOG_INTERVAL_STEPS = 10
# The host waits for the GPU, and the ranks for each other's hosts, only once in this many steps.
SYNC_INTERVAL_STEPS = 10
# Compilation takes about a minute, which a shorter time budget would not recover.
MIN_COMPILED_SECONDS = 600
# The step count is fixed at this fraction of the run, just before the learning rate must decay.
_FIX_COUNT_FRACTION = 0.9 * (1 - DECAY_FRACTION)
# The first steps are slow, so throughput is measured over at least this fraction of the time.
_MIN_TIMED_FRACTION = 0.05


@dataclass(frozen=True)
class TrainingRun:
    """What the networks of one run share. Checkpoints, caches and logs go in `directory`."""

    directory: Path
    seed: int
    device_context: DeviceContext
    time_budget: TimeBudget

    @classmethod
    def without_budget(cls, directory: Path, seed: int, device_context: DeviceContext) -> Self:
        """Return a run with a total time budget of zero, for callers that fix the durations."""
        time_budget = TimeBudget(directory / "budget.json", 0, time.monotonic())
        return cls(directory, seed, device_context, time_budget)


def get_steps_key(name: str) -> str:
    """Return the recipe key of a network's step count, which also labels its timings."""
    return f"{name}.schedule.steps"


def train_network(
    name: str,
    network: nn.Module,
    task: Task,
    schedule: ScheduleConfig,
    run: TrainingRun,
    seconds: float,
    epoch_size: int = 1,
) -> dict[str, float | None]:
    """Train `network`, resuming from a checkpoint if one exists, and load its EMA weights into it.

    Args:
        name: Labels the checkpoint, logs and seeds.
        network: The network, on the run's device. It is left frozen and in eval mode.
        task: The data and the loss.
        schedule: The optimizer settings.
        run: The directory, seed, device and time budget.
        seconds: The training time, unless `schedule` or an earlier start fixed the step count.
        epoch_size: The examples per epoch, for `schedule.most_epochs` and `schedule.repeats`.

    Returns:
        The final validation metrics.

    Raises:
        UserError: If training diverges or the checkpoint is corrupt.
    """
    deadline, steps_key = time.monotonic() + seconds, get_steps_key(name)
    state = TrainingState(network.train().requires_grad_(True), schedule, run.device_context.dtype)
    checkpoint_path = run.directory / f"{name}.checkpoint.safetensors"
    if distributed.run_on_main_process(checkpoint_path.exists):
        state.load(checkpoint_path)
        log_info(f"Resuming the {name} at step {state.step:,}")
    total_steps = schedule.steps or run.time_budget.counts.get(steps_key)
    if distributed.run_on_main_process(lambda: not total_steps and seconds < MIN_COMPILED_SECONDS):
        schedule = schedule.model_copy(update={"compile": False})
    batches_per_epoch = math.ceil(epoch_size / schedule.batch_size)
    validation_timer = _IntervalTimer(VALIDATION_INTERVAL_SECONDS)
    checkpoint_timer = _IntervalTimer(CHECKPOINT_INTERVAL_SECONDS)

    with ExitStack() as stack, track_progress(f"Training the {name}") as update_progress:
        stack.enter_context(run.device_context.enable_cudnn_benchmark())
        train_step = stack.enter_context(
            TrainStep(state, task, schedule, run.device_context, f"{run.seed}/{name}")
        )
        # A lone CPU process has nothing to wait for, and its steps may take seconds each.
        must_wait = run.device_context.is_cuda or distributed.get_world_size() > 1
        sync_interval = SYNC_INTERVAL_STEPS if must_wait else 1
        max_steps = (schedule.most_epochs or math.inf) * batches_per_epoch
        estimator = _StepCountEstimator(deadline, max_steps, state.step, sync_interval)
        if distributed.is_main_process():
            log_directory = run.directory / "tensorboard" / name
            writer = stack.enter_context(SummaryWriter(log_directory, purge_step=state.step + 1))

        def record_progress() -> _StepCount:
            count = _StepCount(total_steps, True) if total_steps else estimator.update(state.step)
            update_progress(state.step, count.steps)
            if state.step % _LOG_INTERVAL_STEPS == 1:
                writer.add_scalar(f"{name}/loss", loss, state.step)
                writer.add_scalar(f"{name}/gradient_norm", gradient_norm, state.step)
                writer.add_scalar(f"{name}/learning_rate", learning_rate, state.step)
            if validation_timer.is_due():
                _validate_network(name, task, state, run, writer)
                validation_timer.restart()
            if checkpoint_timer.is_due():
                state.save(checkpoint_path)
                run.time_budget.save()
                checkpoint_timer.restart()
            return count

        unread_results: list[Tensor] = []
        while total_steps is None or state.step < total_steps:
            with time_section(steps_key):
                learning_rate = get_learning_rate(schedule, state.step, total_steps)
                unread_results.append(train_step.run(state.repetition.batch_index, learning_rate))
                state.advance()
            if schedule.repeats == 1:
                state.repetition.batch_index += 1
            else:  # The next batch depends on this loss, so repetitive training waits every step.
                loss = fmean(distributed.all_gather(float(unread_results[-1][0])))
                state.repetition.record_loss(loss, schedule.repeats, batches_per_epoch)
            if (state.step - 1) % sync_interval and state.step != total_steps:
                continue
            loss, gradient_norm = _read_step_results(name, unread_results, state.step)
            unread_results.clear()
            count = distributed.run_on_main_process(record_progress)
            if total_steps is None and count.is_final:
                total_steps = run.time_budget.fix_count(steps_key, count.steps)
        metrics = distributed.run_on_main_process(
            lambda: _validate_network(name, task, state, run, writer)
        )

    network.load_state_dict(state.ema_network.state_dict())
    network.eval().requires_grad_(False)
    return metrics


def _read_step_results(name: str, results: list[Tensor], step: int) -> tuple[float, float]:
    """Wait for the steps up to `step`, and return their mean loss and mean gradient norm."""
    losses, gradient_norms = torch.stack(results, 1).tolist()
    for step_index, norm in enumerate(gradient_norms, step - len(results)):
        if not math.isfinite(norm):  # Gradients are all-reduced, so every rank raises.
            raise UserError(
                f"The {name} diverged at step {step_index}; lower its learning rate with "
                f"--set {name}.schedule.learning_rate=RATE."
            )
    return fmean(losses), fmean(gradient_norms)


class _StepCount(NamedTuple):
    steps: int
    is_final: bool


class _StepCountEstimator:
    """Estimates the total number of steps that complete before a deadline."""

    def __init__(self, deadline: float, max_steps: float, step: int, interval: int) -> None:
        self._deadline, self._max_steps, self._interval = deadline, max_steps, interval
        self._start_time, self._start_step, self._is_warm = time.monotonic(), step, False

    def update(self, step: int) -> _StepCount:
        """Return the current estimate. Call it every `interval` steps."""
        now = time.monotonic()
        steps_per_second = (step - self._start_step) / max(now - self._start_time, 1e-9)
        if not self._is_warm:  # The first steps include kernel selection, so exclude them.
            self._start_time, self._start_step, self._is_warm = now, step, True
        expected = step + max(round(steps_per_second * (self._deadline - now)), 0)
        min_timed_seconds = _MIN_TIMED_FRACTION * (self._deadline - self._start_time)
        is_reliable = now - self._start_time > min_timed_seconds
        if expected >= self._max_steps:
            expected, is_reliable = math.ceil(self._max_steps), True
        if not (is_reliable and step + self._interval - 1 > _FIX_COUNT_FRACTION * expected):
            return _StepCount(expected, False)
        # Steps already taken at the full learning rate must not fall within the decay phase.
        return _StepCount(max(expected, math.ceil(step / (1 - DECAY_FRACTION))), True)


class _IntervalTimer:
    """Schedules an action every `interval` seconds, or less often if the action is slow."""

    def __init__(self, interval: float) -> None:
        self._interval, self._action_start = interval, time.monotonic()
        self._due_time = self._action_start + interval

    def is_due(self) -> bool:
        self._action_start = time.monotonic()
        return self._action_start > self._due_time

    def restart(self) -> None:
        now = time.monotonic()
        duration = now - self._action_start
        self._due_time = now + max(self._interval, duration / _MAX_OVERHEAD_FRACTION)


def _validate_network(
    name: str, task: Task, state: TrainingState, run: TrainingRun, writer: SummaryWriter
) -> dict[str, float | None]:
    with torch.no_grad(), fork_seeded_rng(run.seed, name, "review"):
        results = task.validate(state.ema_network)
    metrics = {}
    for tag, result in results.items():
        if isinstance(result, np.ndarray):
            writer.add_image(f"{name}/{tag}", result, state.step, dataformats="HWC")
            continue
        metrics[tag] = result
        if result is not None:
            writer.add_scalar(f"{name}/{tag}", result, state.step)
    return metrics
