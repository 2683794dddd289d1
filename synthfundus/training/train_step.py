"""One optimizer step, with data parallelism and automatic gradient accumulation."""

import math
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from ..config.schedule import ScheduleConfig
from ..networks.discriminators import AdversarialPair
from ..runtime import distributed
from ..runtime.device import DeviceContext
from ..runtime.logging import log_info
from ..runtime.seeding import fork_seeded_rng
from .state import TrainingState
from .task import ContrastiveTask, Task

_MAX_GRADIENT_NORM = 1.0
# Batch normalization and contrastive losses need at least two examples.
_MIN_MICROBATCH_SIZE = 2
# The memory probe reserves what a real step adds to a forward and backward pass: for each
# parameter two moments, a gradient bucket and an update, and a fraction of the device for the
# next batch and for fragmentation.
_PARAMETER_COPY_COUNT, _RESERVED_MEMORY_FRACTION = 4, 0.1


class TrainStep:
    """Runs optimizer steps on batches that depend only on `seed` and the batch index.

    Use it as a context manager, which undoes compilation on exit.
    """

    def __init__(
        self,
        state: TrainingState,
        task: Task,
        schedule: ScheduleConfig,
        device_context: DeviceContext,
        seed: str,
    ) -> None:
        self._network, self._task, self._seed = state.network, task, seed
        self._device_context = device_context
        world_size = distributed.get_world_size()
        divisor = 1 if isinstance(task, ContrastiveTask) else world_size
        rank_batch_size = math.ceil(schedule.batch_size / divisor)
        accumulation_steps = schedule.accumulation_steps
        self._has_unused_parameters = False
        if device_context.is_cuda or world_size > 1:
            required = find_accumulation_steps(self._probe, rank_batch_size, accumulation_steps)
            accumulation_steps = max(distributed.all_gather(required))
        if accumulation_steps > schedule.accumulation_steps:
            log_info(f"Using {accumulation_steps} gradient accumulation steps to fit GPU memory")
        self._microbatch_size = _get_microbatch_size(rank_batch_size, accumulation_steps)
        first_index = distributed.get_rank() * accumulation_steps
        self._microbatch_indices = range(first_index, first_index + accumulation_steps)
        # An adversarial pair's forward runs the task's whole loss, whose host-side work (random
        # crops, uploads) cannot be traced. Only the generator is worth compiling.
        network = state.network
        self._compile_target = (
            network.generator if isinstance(network, AdversarialPair) else network
        )
        if schedule.compile and device_context.is_cuda:
            self._compile_network()
        if device_context.is_cuda:  # The probe's reservation must not count as peak memory.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        # `DeviceContext` controls device and precision, so training and generation always agree.
        self._accelerator = Accelerator(
            device_placement=False,
            mixed_precision="no",
            kwargs_handlers=[
                DistributedDataParallelKwargs(find_unused_parameters=self._has_unused_parameters)
            ],
        )
        self._parallel_network, *self._optimizers = self._accelerator.prepare(
            state.network, *state.optimizers
        )
        self._prefetched: dict[int, list[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_eager_forward()

    @property
    def is_compiled(self) -> bool:
        """Whether the network runs through `torch.compile`."""
        return "forward" in vars(self._compile_target)

    def run(self, batch_index: int, learning_rate: float) -> Tensor:
        """Take one step on batch `batch_index`, without waiting for the device.

        Returns:
            This rank's loss and the gradient norm, as a tensor (2,) on the device.
        """
        microbatches, losses = self._get_microbatches(batch_index), []
        for index, microbatch in zip(self._microbatch_indices, microbatches, strict=True):
            is_last = index == self._microbatch_indices[-1]
            with nullcontext() if is_last else self._accelerator.no_sync(self._parallel_network):
                with (
                    fork_seeded_rng(self._seed, batch_index, index, "loss"),
                    self._device_context.autocast(),
                ):
                    loss = self._task.compute_loss(self._parallel_network, microbatch)
                    loss = loss / len(microbatches)
                self._accelerator.backward(loss)
            losses.append(loss.detach())
        norm = self._accelerator.clip_grad_norm_(self._network.parameters(), _MAX_GRADIENT_NORM)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_scale", 1)
            optimizer.step()
            optimizer.zero_grad()
        # Prefetching here overlaps with the GPU's queued kernels.
        next_microbatches = self._get_microbatches(batch_index + 1)
        self._prefetched = {batch_index: microbatches, batch_index + 1: next_microbatches}
        return torch.stack([torch.stack(losses).sum().float(), norm])

    def _compile_network(self) -> None:
        """Compile now, while a failure can still fall back to eager execution."""
        self._compile_target.forward = torch.compile(self._compile_target.forward, dynamic=False)
        try:
            self._probe(self._microbatch_size)
        except Exception as error:  # Compiler backends raise arbitrary types.
            self._restore_eager_forward()
            reason = traceback.format_exception_only(error)[0].splitlines()[0]
            log_info(f"torch.compile failed, so training continues in eager mode ({reason})")

    def _restore_eager_forward(self) -> None:
        vars(self._compile_target).pop("forward", None)

    def _get_microbatches(self, batch_index: int) -> list[Any]:
        def sample_microbatch(index: int) -> Any:
            with fork_seeded_rng(self._seed, batch_index, index, "batch"):
                return self._task.sample_batch(self._microbatch_size)

        return self._prefetched.get(batch_index) or [
            sample_microbatch(index) for index in self._microbatch_indices
        ]

    def _probe(self, microbatch_size: int) -> None:
        """Run forward and backward with a real step's free memory, and restore all state."""
        network, device = self._network, self._device_context.device
        saved_buffers = [buffer.clone() for buffer in network.buffers()]
        byte_count = _PARAMETER_COPY_COUNT * sum(weight.nbytes for weight in network.parameters())
        if self._device_context.is_cuda:
            total_memory = torch.cuda.get_device_properties(device).total_memory
            byte_count += int(_RESERVED_MEMORY_FRACTION * total_memory)
        try:
            _reservation = torch.empty(byte_count, dtype=torch.uint8, device=device)
            with fork_seeded_rng("trial"):
                batch = self._task.sample_batch(microbatch_size)
                with self._device_context.autocast():
                    loss = self._task.compute_loss(network, batch)
            loss.backward()
            # DistributedDataParallel would wait forever for the gradient of an unused layer.
            self._has_unused_parameters = any(p.grad is None for p in network.parameters())
        finally:
            network.zero_grad()
            for buffer, saved_buffer in zip(network.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved_buffer)


def find_accumulation_steps(
    probe: Callable[[int], None], batch_size: int, accumulation_steps: int
) -> int:
    """Double `accumulation_steps` until `probe(microbatch_size)` fits in memory.

    Raises:
        torch.OutOfMemoryError: If the smallest microbatch does not fit.
    """
    while True:
        microbatch_size = _get_microbatch_size(batch_size, accumulation_steps)
        try:
            probe(microbatch_size)
            return accumulation_steps
        except torch.OutOfMemoryError:
            if microbatch_size == _MIN_MICROBATCH_SIZE:
                raise
        accumulation_steps *= 2


def _get_microbatch_size(batch_size: int, accumulation_steps: int) -> int:
    return max(math.ceil(batch_size / accumulation_steps), _MIN_MICROBATCH_SIZE)
