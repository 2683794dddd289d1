"""Red and bright lesion masks, scored at the training resolution inside the field of view."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...config.components import LesionSegmenterConfig
from ...config.recipe import Recipe
from ...datasets.fundus_dataset import FundusDataset
from ...datasets.images import DecodedImage, collate_images
from ...datasets.lesion_masks import decode_generated_lesion_mask, decode_lesion_annotation
from ...datasets.pixel_cache import TemporaryDatasetBuilder
from ...metrics.segmentation import (
    compute_average_precision,
    compute_confusion_counts,
    compute_probability_histograms,
    compute_segmentation_metrics,
)
from ...model.checkpoint import Checkpoint
from ...model.mask_prediction import LesionPredictor
from ...storage.manifests import DataManifest
from ...storage.shards import Sample
from ...transforms.fov import get_aperture_mask
from .target import SegmentationTarget

_CLASS_NAMES = "red", "bright"


class LesionTarget(SegmentationTarget):
    """For each class, a test image's counts are (TN, FP, FN, TP) and two probability histograms."""

    name, component, class_count = "lesions", "lesion_segmenter", len(_CLASS_NAMES)
    override_keys = "lesion_segmenter", "seed"
    primary_metric, primary_title, plot_filename = "aupr", "AUPR", "aupr.png"
    example_source = "IDRiD's segmentation set"

    def count_annotations(self, manifest: DataManifest) -> dict[str, int]:
        return manifest.lesion_masks or {}

    def is_annotated(self, sample: Sample) -> bool:
        return bool(sample.columns.get("lesion_mask"))

    def get_resolution(self, recipe: Recipe, data_resolution: int) -> int:
        return min(
            recipe.get_component(self.component, LesionSegmenterConfig).size, data_resolution
        )

    def get_default_sizes(self, recipe: Recipe) -> set[int]:
        return {recipe.get_pairs().size if recipe.upscaler else recipe.size}

    def load_dataset(
        self,
        images: Iterable[DecodedImage],
        image_count: int,
        resolution: int,
        cache_directory: Path,
        labeller: Checkpoint | None = None,
    ) -> FundusDataset:
        builder = TemporaryDatasetBuilder(image_count, resolution, cache_directory)
        predictor = LesionPredictor(labeller) if labeller else None

        def get_masks(image: DecodedImage) -> np.ndarray:
            if labeller is None or predictor is None:
                return _decode_masks(image, resolution)
            # Grade 0 has no lesions, as in the labels that the generator was trained on.
            if image.columns["label"] == 0:
                return np.zeros((self.class_count, resolution, resolution), bool)
            batch = collate_images([image], labeller.device_context.device)
            labelled = batch.with_lesion_masks(predictor(batch).float())
            return labelled.list_masks()[-1][0].cpu().numpy() > 0.5

        masks = [np.packbits(get_masks(image), -1) for image in builder.iter_and_store(images)]
        return builder.build().drop_grades().with_lesion_masks(torch.from_numpy(np.stack(masks)))

    def count_pixels(
        self, probabilities: Tensor, thresholds: list[float], image: DecodedImage
    ) -> np.ndarray:
        resolution, counts = probabilities.shape[-1], []
        is_inside = get_aperture_mask(image.aperture, resolution)
        predicted = probabilities[0].numpy()[:, is_inside]
        annotated = _decode_masks(image, resolution)[:, is_inside]
        for values, targets, threshold in zip(predicted, annotated, thresholds, strict=True):
            counts.append(compute_confusion_counts(values >= threshold, targets))
            counts.append(compute_probability_histograms(values, targets).ravel())
        return np.concatenate(counts)

    def compute_metrics(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        by_class = np.stack(np.split(counts, self.class_count, -1))
        histograms = by_class[..., 4:].reshape(*by_class.shape[:-1], 2, -1)
        metrics = {
            "aupr": compute_average_precision(histograms),
            "dice": compute_segmentation_metrics(by_class[..., :4])["f1"],
        }
        return {name: values.mean(0) for name, values in metrics.items()} | {
            f"{name}_{class_name}": values[index]
            for name, values in metrics.items()
            for index, class_name in enumerate(_CLASS_NAMES)
        }


def _decode_masks(image: DecodedImage, resolution: int) -> np.ndarray:
    """Return the boolean masks (2, resolution, resolution) of a prepared or generated image."""
    if image.lesion_png:
        return decode_generated_lesion_mask(image.lesion_png, resolution)
    return decode_lesion_annotation(image.columns["lesion_mask"], resolution)
