"""Export of a shareable model: fp16 weights, without the data that identifies training images."""

import shutil
from pathlib import Path

import torch

from ..filters.copy_search import DESCRIPTOR_KEY
from ..filters.pipeline import FilterPipeline, find_failures
from ..filters.quality import GAUSSIAN_NAME, FeatureDistanceFilter, is_low_rank
from ..generation.unfiltered import sample_unfiltered
from ..ingest.deduplication import SAME_EYE_THRESHOLD
from ..model.card import finalize_model
from ..model.checkpoint import Checkpoint
from ..model.generator import ImageGenerator
from ..model.lineage import COPY_INDEX, is_published
from ..model.statistics import STATISTICS_NAME, TrainingStatistics
from ..runtime.device import select_device
from ..runtime.errors import UserError
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import CopyRate, ModelManifest
from ..storage.outputs import lock_output_directory, verify_files
from ..storage.recipe_files import RECIPE_FILENAME
from ..storage.tensor_io import TensorDict, load_tensors, save_tensors, write_batch_rows


def export_model(
    source: Path, manifest: ModelManifest, target: Path, copy_sample: int
) -> ModelManifest:
    """Write the shareable form of a model to `target`.

    Args:
        source: The model's directory.
        manifest: Its manifest, with the export's `license` and `repo`.
        target: The output directory.
        copy_sample: The number of images on which to measure the copy rate, unless the model is
            already a published one.

    Returns:
        The export's manifest.

    Raises:
        UserError: A source file is corrupt, or a weight overflows fp16.
    """
    verify_files(source, manifest)
    with lock_output_directory(target, "model", compute_fingerprint(manifest)) as header:
        if not is_published(manifest):
            copy_rate = _measure_copy_rate(source, manifest, copy_sample)
            manifest = manifest.model_copy(update={"copy_rate": copy_rate})
        shutil.copyfile(source / RECIPE_FILENAME, target / RECIPE_FILENAME)
        for filename in manifest.files.keys() - {RECIPE_FILENAME, f"{COPY_INDEX}.safetensors"}:
            tensors = load_tensors(source / filename)
            if filename == f"{STATISTICS_NAME}.safetensors":
                tensors = TrainingStatistics.from_tensors(tensors).without_rows().to_tensors()
            if filename == f"{GAUSSIAN_NAME}.safetensors" and not is_low_rank(tensors):
                # It identifies training images, and a new threshold would need held-out ones.
                thresholds = manifest.thresholds.copy()
                del thresholds[FeatureDistanceFilter.name]
                manifest = manifest.model_copy(update={"thresholds": thresholds})
                continue
            tensors.pop(DESCRIPTOR_KEY, None)  # The mask index describes the training masks.
            save_tensors(target / filename, _convert_to_fp16(tensors, source / filename))
        return finalize_model(target, header, manifest)


def _measure_copy_rate(source: Path, manifest: ModelManifest, count: int) -> CopyRate:
    """Run the copy filters on `count` unfiltered images."""
    recipe = manifest.recipe
    checkpoint = Checkpoint(source, recipe, select_device(recipe.precision))
    filters = FilterPipeline.load(
        checkpoint, manifest, quality=False, pairs=recipe.pairs is not None
    )
    generator = ImageGenerator.for_synthetic_set(checkpoint)
    scores: TensorDict = {}
    for start, severities, images in sample_unfiltered(generator, count, 0, "Measuring copy rate"):
        write_batch_rows(scores, filters.compute_scores(images, severities), start, count)
    failures = find_failures(scores, filters.thresholds)
    return CopyRate(
        count=count,
        flagged={name: int(failed.sum()) for name, failed in failures.items()},
        same_eye=int((torch.stack([*scores.values()]).amax(0) > SAME_EYE_THRESHOLD).sum()),
        highest=round(float(scores["copies"].max()), 3),
    )


def _convert_to_fp16(tensors: TensorDict, path: Path) -> TensorDict:
    converted = {key: x.half() if x.is_floating_point() else x for key, x in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in converted.values()):
        raise UserError(f"{path} has weights that overflow fp16; retrain the model.")
    return converted
