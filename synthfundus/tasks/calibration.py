"""The last stage of training: index the training images and calibrate the filters."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..filters.calibration import Calibration, calibrate_image_filters, estimate_calibration_cost
from ..filters.copy_search import build_copy_index
from ..filters.grader_inference import GraderInference
from ..filters.pair_calibration import calibrate_pair_filters
from ..filters.quality import GAUSSIAN_NAME, fit_gaussian
from ..model.checkpoint import DESCRIPTOR_KEY, Checkpoint
from ..model.components import load_autoencoder, load_discriminator, load_grader
from ..model.lineage import COPY_INDEX, MASK_INDEX
from ..runtime.logging import log_info
from ..runtime.seeding import fork_seeded_rng
from ..storage.manifests import MaskRecord, ModelManifest, PairCalibration
from ..storage.outputs import read_manifest
from ..storage.tensor_io import TensorDict, load_tensors, save_tensors
from ..transforms.batch import ImageBatch
from .components.discriminator import FEATURE_CACHE_NAME, MAX_CORRUPTED_IMAGES
from .context import MAX_REFERENCE_IMAGES, MAX_VALIDATION_IMAGES, TrainingContext


def calibrate_filters(context: TrainingContext) -> tuple[Calibration, PairCalibration | None]:
    """Save the copy indexes, and return the calibration of the image and any pair filters."""
    log_info("Calibrating the filters on held-out photographs")
    checkpoint, device = context.checkpoint, context.device_context.device
    train, held_out = context.splits
    index = build_copy_index(train.iter_batches(context.recipe.batch_size, device))
    save_tensors(checkpoint.get_tensor_path(COPY_INDEX), {DESCRIPTOR_KEY: index})
    generated_scores = None
    if context.recipe.is_graded:
        features = load_tensors(context.get_cache_path(FEATURE_CACHE_NAME), device)
        save_tensors(
            checkpoint.get_tensor_path(GAUSSIAN_NAME),
            fit_gaussian(_select_reference_features(context, features)),
        )
        discriminator = load_discriminator(checkpoint, features["real"].shape[1])
        generated_scores = -discriminator(features["held_out_generated"])[:, 0].cpu()
    with fork_seeded_rng(context.run.seed, "calibration"):
        calibration = calibrate_image_filters(
            checkpoint,
            train,
            held_out,
            generated_scores,
            _build_reconstructor(checkpoint),
            context.inherited_thresholds,
        )
    _append_base_index(context, COPY_INDEX)
    return calibration, _calibrate_pair_filters(context) if context.recipe.pairs else None


def estimate_calibration_seconds(context: TrainingContext) -> float:
    """Time the grader and return the approximate duration of the fixed work that ends a run."""
    checkpoint, (train, held_out) = context.checkpoint, context.splits
    if not context.recipe.is_graded:
        return 0
    with fork_seeded_rng(context.run.seed, "timing"):
        network = load_grader(checkpoint)
    grader = GraderInference(network, checkpoint.normalization, context.device_context)
    images = next(train.iter_batches(context.recipe.batch_size, context.device_context.device))
    for _ in range(2):  # The first call includes kernel selection.
        start_time = time.monotonic()
        grader(images).grades.cpu()
    seconds_per_image = (time.monotonic() - start_time) / len(images)
    return seconds_per_image * count_calibration_passes(len(train), len(held_out))


def count_calibration_passes(train_count: int, held_out_count: int) -> float:
    """Return the approximate cost of that work in single-image forward passes of the grader."""
    return (
        min(train_count, MAX_REFERENCE_IMAGES)
        + min(held_out_count, MAX_VALIDATION_IMAGES)
        + min(train_count, MAX_CORRUPTED_IMAGES)
        + estimate_calibration_cost(train_count, held_out_count)
    )


def _select_reference_features(context: TrainingContext, features: TensorDict) -> Tensor:
    """Return the real features, and generated ones for each grade that has no photograph.

    Otherwise the distance filter would reject the lesions of such a grade as outliers.
    """
    start, generated = len(features["held_out_generated"]), features["generated"]
    requests = context.build_requests(range(start, start + len(generated)))
    real_grades = {*context.splits.train.grades.tolist()}
    is_missing = torch.tensor([request.severity not in real_grades for request in requests])
    return torch.cat([features["real"].cpu(), generated.cpu()[is_missing]])


def _calibrate_pair_filters(context: TrainingContext) -> PairCalibration:
    splits, pairs = context.load_labelled_splits(), context.pair_dataset
    with fork_seeded_rng(context.run.seed, "pair calibration"):
        thresholds, audit = calibrate_pair_filters(context.checkpoint, *splits)
    _append_base_index(context, MASK_INDEX)
    sources = pairs.list_annotated_sources()
    if context.base_checkpoint:  # The segmenter is the base model's, and so are its sources.
        base_pairs = read_manifest(context.base_checkpoint.path, ModelManifest).pairs
        assert base_pairs is not None
        sources = base_pairs.masks.sources
    masks = MaskRecord(
        annotated=int(pairs.is_annotated.sum()),
        model_labelled=int((~pairs.is_annotated).sum()),
        sources=sources,
    )
    return PairCalibration(thresholds=thresholds, audit=audit, masks=masks)


def _append_base_index(context: TrainingContext, name: str) -> None:
    """Call only after calibration: the base model may have trained on the held-out images."""
    base = context.base_checkpoint
    if base and (base_descriptors := base.load_descriptors(name)):
        path = context.checkpoint.get_tensor_path(name)
        index = load_tensors(path)
        index[DESCRIPTOR_KEY] = torch.cat([index[DESCRIPTOR_KEY], base_descriptors[0].cpu()])
        save_tensors(path, index)


def _build_reconstructor(checkpoint: Checkpoint) -> Callable[[ImageBatch], ImageBatch] | None:
    """Reconstructions bound the realism of generated images, so the filters must accept them."""
    if checkpoint.recipe.autoencoder is None:
        return None
    autoencoder, normalization = load_autoencoder(checkpoint), checkpoint.normalization

    @torch.no_grad()
    def reconstruct_images(images: ImageBatch) -> ImageBatch:
        normalized, mean_colors = normalization.normalize(images)
        with checkpoint.device_context.autocast():
            reconstructed, _ = autoencoder(normalized, 0.0)
        pixels = normalization.denormalize(reconstructed, mean_colors, images.get_fov_masks())
        return replace(images, pixels=pixels)

    return reconstruct_images
