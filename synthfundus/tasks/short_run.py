"""A temporary run of a recipe's full-size networks, for a few steps on a few photographs."""

import gc
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import torch

from ..config.recipe import Recipe
from ..datasets.lesion_masks import find_annotated_rows
from ..datasets.prepared import PreparedDataset
from ..datasets.vessel_pairs import VesselPairDataset
from ..model.checkpoint import Checkpoint
from ..runtime import distributed
from ..runtime.device import DeviceContext, select_device
from ..runtime.grades import UNGRADED
from ..runtime.profiling import time_section
from ..storage.checksums import compute_checksums
from ..storage.shards import read_column, read_features, read_samples, write_shard
from ..training.loop import TrainingRun, get_steps_key
from ..transforms.acquisition import measure_acquisition
from ..transforms.batch import ImageBatch
from .context import SamplingRounds, TrainingContext
from .fine_tuning import BaseCheckpoint
from .registry import list_specs
from .trainer import RUN_DIRECTORY, open_training_context

STEP_COUNT, ROUND_COUNT = 4, 2
# The timing label of the whole short run.
TOTAL_SECTION = "total"
# Photographs per stratum: a grade, with or without a mask, at high or low resolution.
_SAMPLES_PER_STRATUM = {"train": 12, "validation": 3}


def run_on_sample[Result](
    recipe: Recipe,
    dataset: PreparedDataset,
    base: BaseCheckpoint | None,
    cache_directory: Path,
    function: Callable[[TrainingContext], Result],
) -> Result:
    """Call `function` with a context for a stratified sample of `dataset` and shortened counts.

    The context's files are in `cache_directory`, and are deleted when `function` returns.
    """
    device_context = select_device(recipe.precision)
    with distributed.enter_on_main_process(_create_temporary_directory(cache_directory)) as root:
        sample = distributed.run_on_main_process(
            lambda: _write_stratified_sample(recipe, dataset, root / "data")
        )
        _warm_up_device(device_context, recipe.size)
        checkpoint = Checkpoint(root / "model", _shorten_recipe(recipe), device_context)
        run_directory = checkpoint.path / RUN_DIRECTORY
        run = TrainingRun.without_budget(run_directory, recipe.seed, device_context)
        with time_section(TOTAL_SECTION):
            result = function(open_training_context(checkpoint, run, sample, base))
        gc.collect()  # Unmaps the caches: Windows cannot delete a memory-mapped file.
        distributed.barrier()
    return result


def list_rounds(recipe: Recipe) -> dict[str, SamplingRounds]:
    """Return the rounds that `recipe` runs, by recipe key."""
    rounds = (spec.rounds for spec in list_specs(recipe) if spec.rounds)
    return {spec.key: spec for spec in rounds if spec.key in recipe.budgeted_keys}


@contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as directory:
        yield Path(directory)


def _warm_up_device(device_context: DeviceContext, resolution: int) -> None:
    """Initialize the device now, so that its start-up time is not extrapolated per image."""
    pixels = torch.zeros(1, resolution, resolution, 3, dtype=torch.uint8)
    measure_acquisition(ImageBatch(pixels.to(device_context.device), torch.ones(1, 4)))


def _shorten_recipe(recipe: Recipe) -> Recipe:
    overrides = dict.fromkeys(list_rounds(recipe), ROUND_COUNT * distributed.get_world_size())
    for spec in list_specs(recipe):
        overrides[get_steps_key(spec.name)] = STEP_COUNT
        overrides |= {f"{spec.name}.{key}": value for key, value in spec.dry_run_overrides.items()}
    return recipe.with_overrides(overrides)


def _write_stratified_sample(
    recipe: Recipe, dataset: PreparedDataset, directory: Path
) -> PreparedDataset:
    labels, train_count = read_column(dataset.trainval_shards, "label"), dataset.get_split_size()
    splits = ["train" if row < train_count else "validation" for row in range(len(labels))]
    columns = [splits, labels, find_annotated_rows(dataset).tolist()]
    if recipe.pairs:
        pairs = VesselPairDataset(dataset, recipe.pairs.size)
        columns += [pairs.is_annotated.tolist(), pairs.is_high_resolution.tolist()]
    stratum_sizes, row_mask = Counter[tuple](), []
    for stratum in zip(*columns, strict=True):
        stratum_sizes[stratum] += 1
        row_mask.append(stratum_sizes[stratum] <= _SAMPLES_PER_STRATUM[stratum[0]])
    files, start = [], 0
    for shard in dataset.trainval_shards:
        shard_mask = row_mask[start : (start := start + len(read_column([shard], "label")))]
        if any(shard_mask):
            files.append(directory / shard.name)
            samples = compress(read_samples([shard]), shard_mask)
            write_shard(files[-1], samples, read_features(shard))
    counts = Counter(compress(zip(splits, labels, strict=True), row_mask))
    changes = {
        "files": compute_checksums(directory, files),
        "counts": {
            x: [counts[x, grade] for grade in dataset.classes.grades] for x in _SAMPLES_PER_STRATUM
        },
        "ungraded": {split: counts[split, UNGRADED] for split in _SAMPLES_PER_STRATUM},
    }
    return PreparedDataset(directory, dataset.manifest.model_copy(update=changes))
