"""`benchmark`: run one experiment by name."""

from collections.abc import Callable
from typing import Any, Literal, overload

from ..benchmarks.conditioning.run import ConditioningResult, run_conditioning_benchmark
from ..benchmarks.grading.run import GradingResult, run_grading_benchmark
from ..benchmarks.segmentation.lesions import LesionTarget
from ..benchmarks.segmentation.run import SegmentationResult, bind_target
from ..benchmarks.segmentation.vessels import VesselTarget
from ..benchmarks.speed.hardware import HardwareResult, run_hardware_benchmark
from ..benchmarks.speed.sampling import SpeedResult, run_speed_benchmark
from ..benchmarks.speed.training import TrainingSpeedResult, run_training_benchmark
from ..ingest.dataset_import import DataSource
from ..runtime.arguments import check_arguments
from ..runtime.device_choice import use_device
from ..runtime.errors import UserError

BenchmarkResult = (
    ConditioningResult
    | GradingResult
    | HardwareResult
    | SpeedResult
    | TrainingSpeedResult
    | SegmentationResult
)

BENCHMARKS: dict[str, Callable[..., BenchmarkResult]] = {
    "conditioning": run_conditioning_benchmark,
    "grading": run_grading_benchmark,
    "hardware": run_hardware_benchmark,
    "lesions": bind_target(LesionTarget()),
    "speed": run_speed_benchmark,
    "training": run_training_benchmark,
    "vessels": bind_target(VesselTarget()),
}


@overload
def benchmark(
    name: Literal["conditioning"], /, *sources: DataSource, **options: Any
) -> ConditioningResult: ...
@overload
def benchmark(
    name: Literal["grading"], /, *sources: DataSource, **options: Any
) -> GradingResult: ...
@overload
def benchmark(name: Literal["speed"], /, *sources: DataSource, **options: Any) -> SpeedResult: ...
@overload
def benchmark(name: Literal["hardware"], /, **options: Any) -> HardwareResult: ...
@overload
def benchmark(name: Literal["training"], /, **options: Any) -> TrainingSpeedResult: ...
@overload
def benchmark(
    name: Literal["lesions", "vessels"], /, *sources: DataSource, **options: Any
) -> SegmentationResult: ...
def benchmark(name: str, /, *sources: DataSource, **options: Any) -> BenchmarkResult:
    """Run a benchmark, resuming an interrupted run with the same inputs.

    Args:
        name: `conditioning`, `grading`, `hardware`, `lesions`, `speed`, `training` or `vessels`.
        *sources: Prepared data, or directories of photographs.
        **options: The options of `synthfundus benchmark NAME`.

    Returns:
        The content of the report's `table.json`, and the report's `path`.

    Raises:
        UserError: If `name` is unknown, or an option is invalid.
    """
    if name not in BENCHMARKS:
        raise UserError(f"Unknown benchmark {name!r}; choose from {', '.join(BENCHMARKS)}.")
    with use_device(options.pop("device", None)):
        return check_arguments(BENCHMARKS[name], "benchmark")(*sources, **options)
