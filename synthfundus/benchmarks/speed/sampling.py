"""`benchmark speed`: the paper's sampler, a stock diffusers solver and ours, on one network."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TypedDict

import torch

from ...config.recipe import Recipe
from ...features.extractor import FeatureExtractor
from ...features.reference import ReferenceDataset
from ...filters.pipeline import FilterPipeline
from ...generation.planning import resolve_output_resolution, validate_pair_support
from ...generation.rejection_sampling import LowAcceptanceRateError
from ...ingest.dataset_import import DataSource
from ...ingest.lookup import resolve_reference_dataset
from ...model.checkpoint import Checkpoint, read_model
from ...model.generator import ImageGenerator
from ...model.lookup import resolve_model
from ...runtime.device import select_device, translate_out_of_memory
from ...runtime.errors import UserError
from ...runtime.extractor_names import INCEPTION
from ...runtime.logging import log_info
from ...runtime.paths import PathLike
from ...storage.atomic_io import load_or_compute_json
from ...storage.checksums import compute_fingerprint
from ...storage.workspace import Workspace
from ...tasks.request import run_training
from ..report import open_report
from .baselines import (
    DEFAULT_STOCK_STEPS,
    QualityComparison,
    ScoreFunction,
    build_paper_recipe,
    build_stock_recipe,
    compare_quality,
    describe_sampler,
)
from .quality import QualityEvaluator, QualityMetrics, validate_sample_count
from .timing import SamplerTimer

_ROUND_COUNT = 3
# Slower samplers generate fewer images, to keep the run short.
_BATCHES_PER_ROUND = {"paper": 1, "stock": 4, "ours": 12}
# A round on a GPU would otherwise end before its PNG encoder processes had started.
_GPU_BATCH_MULTIPLIER = 4
# One GPU-sized batch of the paper's sampler would take a CPU a quarter of an hour.
_MAX_CPU_BATCH_SIZE = 8


class SamplerSpeed(TypedDict):
    """Network evaluations (`passes`) per image, and the median of the `rounds`' throughputs."""

    name: str
    passes: int
    images_per_second: float
    rounds: list[float]


class UnfilteredSpeed(TypedDict):
    """The throughput of the three samplers without filters."""

    speedup_vs_paper: float
    speedup_vs_stock: float
    samplers: dict[str, SamplerSpeed]


class FilteredSpeed(TypedDict):
    """The cost of our stages. The `accepted_*` values are None if the filters reject too much."""

    milliseconds: dict[str, float]
    filters_vs_stock: float
    accepted_per_second: float | None
    accepted_fraction: float | None


class QualityResult(QualityComparison):
    """Adds the images per seed, and the feature extractor."""

    n: int
    extractor: str


class SpeedTable(UnfilteredSpeed, FilteredSpeed):
    """The content of `table.json`."""

    hardware: str
    device: str | None
    threads: int
    size: int
    pairs: bool
    batch_size: int
    quality: QualityResult | None


class SpeedResult(SpeedTable):
    """Adds the path of the report."""

    path: str


@translate_out_of_memory("use a smaller --size")
def run_speed_benchmark(
    *sources: DataSource,
    model: PathLike | None = None,
    recipe: PathLike | None = None,
    pairs: bool = False,
    size: int | None = None,
    stock_steps: int | None = None,
    quality: bool = False,
    n: int = 1000,
    real: DataSource | None = None,
    extractor: str = INCEPTION,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> SpeedResult:
    """Time three samplers on one model, from noise to written shards.

    Args:
        *sources: Train a model on this data first.
        model: The model to time. Default: the latest, else the starter.
        recipe: Train a model with this recipe first.
        pairs: Time images with vessel masks.
        size: Output resolution in pixels. Default: the model's.
        stock_steps: Steps of the stock solver. Default: 6; `quality` searches for the fewest.
        quality: Also score each sampler against `real`.
        n: Images to score per sampler and seed.
        real: The reference photographs. Default: the model's training data.
        extractor: The feature extractor for `quality`.
        out: The report directory.
        workspace: The workspace directory.

    Returns:
        `speedup_vs_paper`, `speedup_vs_stock`, and the measurements behind them.

    Raises:
        UserError: If options conflict or are out of range.
    """
    validate_sample_count(n)
    storage = Workspace(workspace)
    if recipe is not None or sources:
        if model is not None:
            raise UserError("--model cannot be combined with sources or --recipe.")
        model = run_training(*sources, recipe=recipe, workspace=storage.root)["path"]
    model_path = resolve_model(storage, model)
    config, manifest = read_model(model_path)
    device_context = select_device(config.precision)
    if not device_context.is_cuda:
        config = config.with_overrides({"batch_size": min(config.batch_size, _MAX_CPU_BATCH_SIZE)})
    validate_pair_support(config, model_path, pairs)
    size = resolve_output_resolution(config, size)
    checkpoint = Checkpoint(model_path, config, device_context)
    stock = build_stock_recipe(config, DEFAULT_STOCK_STEPS if stock_steps is None else stock_steps)

    inputs = [manifest.files, pairs, size, str(device_context)]
    with open_report(storage, "speed", inputs, out) as report:
        quality_result: QualityResult | None = None
        if quality:
            dataset = resolve_reference_dataset(storage, real, config.size, manifest)
            if config.is_graded:
                config.classes.check_matches(dataset.classes, dataset.path)
            reference = ReferenceDataset.open(dataset, config.size, config.is_graded)
            features = FeatureExtractor(extractor, device_context)
            evaluator = QualityEvaluator(reference, features, storage)
            key = compute_fingerprint([n, extractor, dataset.manifest.files])[:16]
            cache_directory = report.directory / "scores" / key
            score = _build_score_function(checkpoint, evaluator, pairs, n, cache_directory)
            stock, comparison = compare_quality(config, score, stock_steps)
            quality_result = {**comparison, "n": n, "extractor": extractor}

        recipes = {"paper": build_paper_recipe(config), "stock": stock, "ours": config}
        timers = {
            name: SamplerTimer(
                replace(checkpoint, recipe=sampler), FilterPipeline.empty(), pairs, size
            )
            for name, sampler in recipes.items()
        }
        batch_size = config.batch_size * (_GPU_BATCH_MULTIPLIER if device_context.is_cuda else 1)
        unfiltered_speed = _time_unfiltered(timers, batch_size, report.directory)
        filters = FilterPipeline.load(checkpoint, manifest, pairs=pairs, generated=True)
        filtered_timer = SamplerTimer(checkpoint, filters, pairs, size)
        table: SpeedTable = {
            "hardware": str(device_context),
            "device": torch.cuda.get_device_name() if device_context.is_cuda else None,
            "threads": torch.get_num_threads(),
            "size": size,
            "pairs": pairs,
            "batch_size": config.batch_size,
            **unfiltered_speed,
            **_time_filtered(filtered_timer, timers["stock"], batch_size, report.directory),
            "quality": quality_result,
        }
        report.save(table)
    return {"path": str(report.directory), **table}


def _build_score_function(
    checkpoint: Checkpoint, evaluator: QualityEvaluator, pairs: bool, count: int, directory: Path
) -> ScoreFunction:
    """Return a function that scores a sampler, and caches the result in `directory`."""

    def score_sampler(recipe: Recipe, seed: int) -> QualityMetrics:
        def compute_metrics() -> QualityMetrics:
            log_info(f"Scoring {describe_sampler(recipe)}, seed {seed}")
            generator = ImageGenerator.for_synthetic_set(replace(checkpoint, recipe=recipe), pairs)
            return evaluator(generator, count, seed)

        key = compute_fingerprint([recipe.describe_sampler(), seed])[:16]
        return load_or_compute_json(directory / f"{key}.json", QualityMetrics, compute_metrics)

    return score_sampler


def _time_unfiltered(
    timers: Mapping[str, SamplerTimer], batch_size: int, directory: Path
) -> UnfilteredSpeed:
    """Interleave the samplers, so that a transient slowdown of the machine affects all of them."""
    for name in ("stock", "ours"):  # The paper's sampler runs the same kernels as the stock one.
        timers[name].sampler.warm_up(0.0)
    rates: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(1, _ROUND_COUNT + 1):
        log_info(f"Timing the samplers, round {number} of {_ROUND_COUNT}")
        for name, timer in timers.items():
            count = _BATCHES_PER_ROUND[name] * batch_size
            rates[name].append(count / timer.time_writing(count, directory)[0])
    medians = {name: median(values) for name, values in rates.items()}
    return {
        "speedup_vs_paper": round(medians["ours"] / medians["paper"], 2),
        "speedup_vs_stock": round(medians["ours"] / medians["stock"], 2),
        "samplers": {
            name: {
                "name": describe_sampler(timer.checkpoint.recipe),
                "passes": timer.count_network_evaluations(),
                "images_per_second": round(medians[name], 3),
                "rounds": [round(rate, 3) for rate in rates[name]],
            }
            for name, timer in timers.items()
        },
    }


def _time_filtered(
    ours: SamplerTimer, stock: SamplerTimer, batch_size: int, directory: Path
) -> FilteredSpeed:
    log_info("Timing each stage, and then accepted images")
    ours.sampler.warm_up(0.0)
    stages, stock_stages = (
        timer.time_stages(_BATCHES_PER_ROUND["stock"] * batch_size) for timer in (ours, stock)
    )
    stock_milliseconds = stock_stages["denoiser"] + stock_stages["decoder"]
    result: FilteredSpeed = {
        "milliseconds": stages,
        "filters_vs_stock": round(stages["filters"] / stock_milliseconds, 3),
        "accepted_per_second": None,
        "accepted_fraction": None,
    }
    count = _BATCHES_PER_ROUND["ours"] * batch_size
    try:
        seconds, candidate_count = ours.time_writing(count, directory)
    except LowAcceptanceRateError as error:
        log_info(str(error))
    else:
        result["accepted_per_second"] = round(count / seconds, 3)
        result["accepted_fraction"] = round(count / candidate_count, 3)
    return result
