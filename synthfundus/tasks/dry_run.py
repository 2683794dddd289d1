"""`train --dry-run`: extrapolates a run's cost from a few steps on a few photographs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ..config.components import CriticConfig
from ..config.recipe import Recipe
from ..config.schedule import ScheduleConfig
from ..datasets.prepared import PreparedDataset
from ..datasets.vessel_pairs import VesselPairDataset
from ..model.lineage import COPY_INDEX, MASK_INDEX
from ..model.statistics import STATISTICS_NAME
from ..runtime import distributed
from ..runtime.device import PeakMemory, select_device, translate_out_of_memory
from ..runtime.logging import log_info
from ..runtime.profiling import Timings, record_timings, time_section
from ..training.loop import get_steps_key
from ..transforms.descriptors import DESCRIPTOR_LENGTH
from .calibration import calibrate_filters, count_calibration_passes
from .components.critic import DRY_RUN_SAMPLE_COUNT, GENERATION_SECTION
from .components.upscaler import MAX_HIGH_RESOLUTION_IMAGES
from .context import CALIBRATION_SECTION, DATASET_PASS_SECTION, TrainingContext
from .fine_tuning import BaseCheckpoint, check_dataset, list_trained_specs
from .results import TrainingEstimate
from .short_run import ROUND_COUNT, STEP_COUNT, TOTAL_SECTION, list_rounds, run_on_sample
from .spec import ComponentSpec
from .trainer import OUT_OF_MEMORY_REMEDY, train_component

# The stems of the tensor files whose size is proportional to the number of photographs.
_PER_IMAGE_FILES = (
    *(COPY_INDEX, MASK_INDEX, STATISTICS_NAME),
    *("vessels", "acquisition", "train_structures"),
)
# The weights, and a checkpoint with the weights, their EMA and up to two optimizer moments.
_WEIGHT_COPY_COUNT = 5
# A suggested budget allows this multiple of the minimum steps, so timing noise cannot reject it.
_BUDGET_MARGIN = 2


class SplitSizes(NamedTuple):
    """The numbers of training and held-out photographs."""

    train: int
    held_out: int


class RunPlan(NamedTuple):
    """A run's duration, and by recipe key its step and round counts and the seconds of each."""

    seconds: float
    counts: dict[str, int]
    unit_seconds: dict[str, float]


class _Measurements(NamedTuple):
    sample_sizes: SplitSizes
    file_sizes: dict[str, int]
    peaks: list[PeakMemory]


@translate_out_of_memory(OUT_OF_MEMORY_REMEDY)
def estimate_training(
    recipe: Recipe,
    dataset: PreparedDataset,
    cache_directory: Path,
    base: BaseCheckpoint | None = None,
) -> TrainingEstimate:
    """Train every component briefly in a temporary directory, and extrapolate to the full run.

    Args:
        recipe: The resolved recipe.
        dataset: The training data, of which only a sample is decoded.
        cache_directory: The parent of the temporary directory.
        base: The model to fine-tune, if any.

    Raises:
        UserError: If the data is insufficient, or a component fails to train.
    """
    device_context = select_device(recipe.precision)
    check_dataset(recipe, dataset, base)
    is_held_out = dataset.get_held_out_mask(recipe.validation_fraction)
    full_sizes = SplitSizes(int((~is_held_out).sum()), int(is_held_out.sum()))
    specs = list_trained_specs(recipe, base)
    names = [spec.name for spec in specs]
    log_info(f"Testing each component of {recipe.name} for {STEP_COUNT} steps ({device_context})")
    with record_timings() as timings:
        sample_sizes, file_sizes, peaks = run_on_sample(
            recipe, dataset, base, cache_directory, partial(_measure_run, specs)
        )

    def plan_budget(minutes: float) -> RunPlan:
        budgeted_recipe = recipe.with_overrides({"minutes": minutes})
        return plan_run(budgeted_recipe, names, timings, full_sizes, sample_sizes)

    plan = distributed.run_on_main_process(partial(plan_budget, recipe.minutes))
    required_minutes = None
    if base:
        required_minutes = distributed.run_on_main_process(
            partial(find_required_minutes, recipe, specs, full_sizes.train, plan_budget)
        )
    # Each image's fp16 descriptor, twice while the index is concatenated, and its packed mask.
    bytes_per_image = 4 * DESCRIPTOR_LENGTH + (recipe.pairs.size**2 // 8 if recipe.pairs else 0)
    index_bytes = bytes_per_image * (sum(full_sizes) - sum(sample_sizes))
    scale = full_sizes.train / sample_sizes.train
    return {
        "dry_run": True,
        "hardware": str(device_context),
        "ranks": distributed.get_world_size(),
        "minutes": round(plan.seconds / 60, 1),
        "parts": {
            name: {
                "steps": plan.counts[get_steps_key(name)],
                "seconds_per_step": round(plan.unit_seconds[get_steps_key(name)], 4),
            }
            for name in names
        },
        "required_minutes": required_minutes,
        "disk_bytes": _estimate_pixel_bytes(recipe, dataset)
        + _estimate_tensor_bytes(recipe, file_sizes, plan, scale),
        "memory_bytes": max(peak["memory_bytes"] for peak in peaks) + index_bytes,
        "gpu_memory_bytes": max(peak["gpu_memory_bytes"] for peak in peaks),
    }


def _measure_run(specs: Sequence[ComponentSpec], context: TrainingContext) -> _Measurements:
    peaks = []
    for spec in specs:  # Each component resets the GPU's peak.
        train_component(context, spec, deadline=0)
        peaks.append(context.device_context.get_peak_memory())
    with time_section(CALIBRATION_SECTION):
        distributed.run_on_main_process(lambda: calibrate_filters(context))
    peaks.append(context.device_context.get_peak_memory())
    file_sizes = distributed.run_on_main_process(
        lambda: {x.name: x.stat().st_size for x in context.checkpoint.path.rglob("*.safetensors")}
    )
    return _Measurements(SplitSizes(*map(len, context.splits)), file_sizes, peaks)


def find_required_minutes(
    recipe: Recipe,
    specs: Sequence[ComponentSpec],
    train_count: int,
    plan_budget: Callable[[float], RunPlan],
) -> int | None:
    """Return a sufficient time budget for fine-tuning, or None if the recipe's is sufficient.

    Args:
        recipe: The fine-tuning recipe. Components with a fixed step count are not checked.
        specs: The components that it trains.
        train_count: The number of training photographs.
        plan_budget: Plans the run for a budget in minutes.
    """

    def is_sufficient(minutes: float, margin: int) -> bool:
        counts = plan_budget(minutes).counts
        return all(
            counts[get_steps_key(spec.name)]
            >= min(
                margin * spec.fine_tuning_schedule.min_steps, _get_step_limit(schedule, train_count)
            )
            for spec in specs
            for schedule in [recipe.get_component(spec.name).schedule]
            if spec.fine_tuning_schedule and not schedule.get_fixed_step_count(train_count)
        )

    if is_sufficient(recipe.minutes, 1):
        return None
    minutes = math.ceil(recipe.minutes)
    while not is_sufficient(minutes, _BUDGET_MARGIN):
        minutes = math.ceil(1.1 * minutes)
    return minutes


def _get_step_limit(schedule: ScheduleConfig, train_count: int) -> int:
    if schedule.most_epochs is None:
        return 1 << 40
    return math.ceil(schedule.most_epochs * math.ceil(train_count / schedule.batch_size))


def plan_run(
    recipe: Recipe,
    names: Sequence[str],
    timings: Timings,
    full_sizes: SplitSizes,
    sample_sizes: SplitSizes,
) -> RunPlan:
    """Extrapolate the `timings` of components `names` in a short run on `sample_sizes` images."""
    rounds = list_rounds(recipe)
    fixed_counts = {
        get_steps_key(name): recipe.get_component(name).schedule.get_fixed_step_count(
            full_sizes.train
        )
        for name in names
    } | {key: spec.get_fixed_count(recipe) for key, spec in rounds.items()}
    # The first sample includes kernel selection. Later components find their rounds cached.
    samples = {key: timings[key][: ROUND_COUNT if key in rounds else None] for key in fixed_counts}
    unit_seconds = {key: median(durations[1:]) for key, durations in samples.items()}
    seconds = _extrapolate_overhead(recipe, timings, full_sizes, sample_sizes)
    seconds -= sum(unit_seconds[key] * len(durations) for key, durations in samples.items())
    for key, spec in rounds.items():
        if spec.covers_dataset:
            unit_seconds[key] *= full_sizes.train / sample_sizes.train
        if spec.cache_name:  # The ranks divide cached rounds among themselves.
            unit_seconds[key] /= distributed.get_world_size()
    counts = {key: count for key, count in fixed_counts.items() if count}
    seconds += sum(count * unit_seconds[key] for key, count in counts.items())

    open_keys = {key: key.split(".")[0] for key in fixed_counts if key not in counts}
    shares = {name: recipe.get_component(name).schedule.share for name in open_keys.values()}
    available = max(60 * recipe.total_minutes - seconds, 0)
    allowances = {name: available * share / sum(shares.values()) for name, share in shares.items()}
    for key, name in reversed(open_keys.items()):  # A component's rounds precede its steps.
        step_limit = _get_step_limit(recipe.get_component(name).schedule, full_sizes.train)
        allowed_counts, fraction = range(min(2, step_limit), step_limit + 1), 1.0
        if key in rounds:
            allowed_counts, fraction = rounds[key].allowed_counts, rounds[key].time_fraction
        count = math.floor(fraction * allowances[name] / unit_seconds[key])
        counts[key] = min(max(count, allowed_counts[0]), allowed_counts[-1])
        allowances[name] -= counts[key] * unit_seconds[key]
        seconds += counts[key] * unit_seconds[key]
    return RunPlan(seconds, counts, unit_seconds)


def _extrapolate_overhead(
    recipe: Recipe, timings: Timings, full_sizes: SplitSizes, sample_sizes: SplitSizes
) -> float:
    """Return the shortened run's duration, with its passes over data scaled to the full run."""
    configs = map(recipe.get_component, recipe.component_names)
    sample_counts = {config.sample_count for config in configs if isinstance(config, CriticConfig)}
    scales = {
        DATASET_PASS_SECTION: sum(full_sizes) / sum(sample_sizes),
        CALIBRATION_SECTION: count_calibration_passes(*full_sizes)
        / count_calibration_passes(*sample_sizes),
        GENERATION_SECTION: max(sum(sample_counts) / DRY_RUN_SAMPLE_COUNT, 1),
    }
    extra_seconds = sum(sum(timings[label]) * (scale - 1) for label, scale in scales.items())
    return sum(timings[TOTAL_SECTION]) + extra_seconds


def _estimate_pixel_bytes(recipe: Recipe, dataset: PreparedDataset) -> int:
    pixel_count = (dataset.get_split_size() + dataset.get_split_size("validation")) * recipe.size**2
    if recipe.pairs:
        pairs = VesselPairDataset(dataset, recipe.pairs.size)
        image_count = int(pairs.is_annotated.sum())
        if recipe.upscaler:
            image_count += min(int(pairs.is_high_resolution.sum()), MAX_HIGH_RESOLUTION_IMAGES)
        pixel_count += image_count * recipe.pairs.size**2
    return 3 * pixel_count


def _estimate_tensor_bytes(
    recipe: Recipe, file_sizes: dict[str, int], plan: RunPlan, scale: float
) -> int:
    total = 0.0
    for filename, size in file_sizes.items():
        stem = filename.split(".")[0]
        if stem in recipe.component_names and "checkpoint" not in filename:
            total += size * _WEIGHT_COPY_COUNT
        elif stem in _PER_IMAGE_FILES:
            total += size * scale
    for key, spec in list_rounds(recipe).items():
        round_size = file_sizes.get(f"{spec.cache_name}0.cache.safetensors", 0)
        total += round_size * plan.counts[key] * (scale if spec.covers_dataset else 1)
    return round(total)
