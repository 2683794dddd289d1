"""`benchmark hardware`: each component's throughput, memory and model FLOP utilization (MFU)."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ...config.overrides import Overrides
from ...datasets.synthetic import write_synthetic_dataset
from ...model.generator import ImageGenerator
from ...runtime.device import DeviceContext, select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.logging import log_info
from ...runtime.paths import PathLike
from ...runtime.profiling import read_synchronized_clock
from ...storage.tensor_io import save_tensors
from ...storage.workspace import Workspace
from ...tasks.context import TrainingContext
from ...tasks.recipe_selection import get_required_resolutions, resolve_recipe, select_recipe
from ...tasks.registry import list_specs
from ...tasks.short_run import run_on_sample
from ...tasks.spec import ComponentSpec
from ...tasks.trainer import OUT_OF_MEMORY_REMEDY
from ...training.loop import SYNC_INTERVAL_STEPS
from ...training.lr_schedule import get_learning_rate
from ...training.state import TrainingState
from ...training.train_step import TrainStep
from ..report import open_report

GENERATION = "generation"
_TRAIN_COUNT, _VALIDATION_COUNT = 60, 10
# Of the time limit: the fraction after which no component starts, the fraction after which none
# is compiled, and the fraction for which each is timed.
_START_FRACTION, _COMPILE_FRACTION, _TIMING_FRACTION = 0.8, 0.6, 0.01
# FLOPs are proportional to the batch size, so they are counted on a small batch.
_FLOP_BATCH_SIZE = 6
_MATRIX_SIZES = {"cpu": 512, "cuda": 8192}


class ComponentSpeed(TypedDict):
    """One optimizer step of a component, or one unfiltered batch of `generation`.

    `gflop_per_example` covers the forward and backward passes of every network in the loss, but
    not augmentation or the optimizer. `memory_bytes` is the process's peak so far.
    """

    batch_size: int
    compiled: bool
    seconds_per_step: float
    examples_per_second: float
    gflop_per_example: float
    mfu: float
    memory_bytes: int
    gpu_memory_bytes: int


class HardwareTable(TypedDict):
    """The content of table.json. `skipped` lists the components that had no time to start."""

    recipe: str
    hardware: str
    gpu: str | None
    torch_version: str
    peak_tflops: float
    peak_is_measured: bool
    components: dict[str, ComponentSpeed]
    skipped: list[str]


class HardwareResult(HardwareTable):
    """The table and the report's `path`."""

    path: str


@translate_out_of_memory(OUT_OF_MEMORY_REMEDY)
def run_hardware_benchmark(
    *,
    recipe: PathLike | None = None,
    shrink: bool = False,
    settings: Overrides | None = None,
    minutes: float = 10,
    peak_tflops: float | None = None,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> HardwareResult:
    """Time every component of a recipe on synthetic images, with no download.

    Args:
        recipe: A bundled name or a YAML file. Default: `gpu` with CUDA, else `cpu`.
        shrink: Apply the recipe's `shrunk` section.
        settings: Recipe overrides. `pretrained` is false unless set here, which also omits the
            perceptual losses.
        minutes: The time limit. No component starts in its last fifth.
        peak_tflops: The denominator of MFU. Default: the measured speed of a large matmul.
        out: The report directory. Its table is rewritten after every component.
        workspace: The workspace directory.

    Raises:
        UserError: If an option is out of range, or the device is unusable.
    """
    for option, value in (("--minutes", minutes), ("--peak-tflops", peak_tflops)):
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{option} must be positive and finite, got {value:g}.")
    start_time, storage = time.monotonic(), Workspace(workspace)
    config = select_recipe(recipe, shrink, None, {"pretrained": False, **(settings or {})})
    device_context = select_device(config.precision)
    profiler = _Profiler(device_context, start_time, 60 * minutes, peak_tflops or 0)
    if peak_tflops is None:
        profiler = replace(profiler, peak_tflops=profiler.measure_matmul_tflops())
    table: HardwareTable = {
        "recipe": config.name,
        "hardware": str(device_context),
        "gpu": torch.cuda.get_device_name() if device_context.is_cuda else None,
        "torch_version": str(torch.__version__),
        "peak_tflops": profiler.peak_tflops,
        "peak_is_measured": peak_tflops is None,
        "components": {},
        "skipped": [],
    }

    def profile_components(context: TrainingContext) -> None:
        specs = {spec.name: spec for spec in list_specs(context.recipe)}
        table["skipped"] = [*specs, GENERATION]
        while table["skipped"] and profiler.get_elapsed_fraction() < _START_FRACTION:
            name = table["skipped"].pop(0)
            log_info(f"Timing the {name}")
            table["components"][name] = (
                profiler.profile_training(context, specs[name])
                if name in specs
                else profiler.profile_generation(context)
            )
            report.save(table)

    inputs = [config, str(device_context), table["gpu"]]
    with (
        open_report(storage, "hardware", inputs, out) as report,
        tempfile.TemporaryDirectory(dir=report.directory) as directory,
    ):
        resolution = get_required_resolutions(config).with_masks
        dataset = write_synthetic_dataset(
            Path(directory), resolution, _TRAIN_COUNT, _VALIDATION_COUNT
        )
        config = resolve_recipe(config, dataset)
        run_on_sample(config, dataset, None, Path(directory), profile_components)
        report.save(table)
    return {"path": str(report.directory), **table}


@dataclass(frozen=True)
class _Profiler:
    device_context: DeviceContext
    start_time: float
    limit_seconds: float
    peak_tflops: float

    def get_elapsed_fraction(self) -> float:
        return (time.monotonic() - self.start_time) / self.limit_seconds

    def measure_matmul_tflops(self) -> float:
        device = self.device_context.device
        size = _MATRIX_SIZES[device.type]
        matrix = torch.randn(size, size, device=device, dtype=self.device_context.dtype)
        return 2 * size**3 / self._time_calls(lambda: matrix @ matrix) / 1e12

    def profile_training(self, context: TrainingContext, spec: ComponentSpec) -> ComponentSpeed:
        setup, device_context = spec.build_setup(context, deadline=0), self.device_context
        schedule = context.recipe.get_component(spec.name).schedule
        if self.get_elapsed_fraction() > _COMPILE_FRACTION:
            schedule = schedule.model_copy(update={"compile": False})
        network = setup.network.train().requires_grad_(True)
        batch = setup.task.sample_batch(_FLOP_BATCH_SIZE)

        def run_forward_backward() -> None:
            with device_context.autocast():
                loss = setup.task.compute_loss(network, batch)
            loss.backward()

        flops_per_example = _count_flops(run_forward_backward) / _FLOP_BATCH_SIZE
        network.zero_grad()
        state = TrainingState(network, schedule, device_context.dtype)

        def take_step() -> None:
            train_step.run(state.step, get_learning_rate(schedule, state.step, None))
            state.advance()

        with (
            device_context.enable_cudnn_benchmark(),
            TrainStep(state, setup.task, schedule, device_context, spec.name) as train_step,
        ):
            seconds, is_compiled = self._time_calls(take_step), train_step.is_compiled
        # Later components load these weights.
        weights = (setup.saved_network or network).state_dict()
        save_tensors(context.checkpoint.get_tensor_path(spec.name), weights)
        return self._summarize(schedule.batch_size, seconds, flops_per_example, is_compiled)

    def profile_generation(self, context: TrainingContext) -> ComponentSpeed:
        generator = ImageGenerator.from_checkpoint(context.checkpoint)
        requests = context.build_requests(range(context.recipe.batch_size))
        flops_per_example = _count_flops(lambda: generator(requests[:1]))
        if self.device_context.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        seconds = self._time_calls(lambda: generator(requests))
        return self._summarize(len(requests), seconds, flops_per_example, is_compiled=False)

    def _time_calls(self, function: Callable[[], object]) -> float:
        """Return the mean seconds per call after a warm-up, synchronizing only at both ends."""
        function()
        call_count, seconds = 0, _TIMING_FRACTION * self.limit_seconds
        start_time = read_synchronized_clock()
        while call_count == 0 or time.perf_counter() - start_time < seconds:
            function()
            call_count += 1
            if call_count % SYNC_INTERVAL_STEPS == 0:  # Bounds the queue, as training does.
                read_synchronized_clock()
        return (read_synchronized_clock() - start_time) / call_count

    def _summarize(
        self, batch_size: int, seconds: float, flops_per_example: float, is_compiled: bool
    ) -> ComponentSpeed:
        examples_per_second = batch_size / seconds
        return {
            "batch_size": batch_size,
            "compiled": is_compiled,
            "seconds_per_step": seconds,
            "examples_per_second": examples_per_second,
            "gflop_per_example": flops_per_example / 1e9,
            "mfu": examples_per_second * flops_per_example / (self.peak_tflops * 1e12),
            **self.device_context.get_peak_memory(),
        }


def _count_flops(function: Callable[[], object]) -> int:
    # The counter does not know every fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()
