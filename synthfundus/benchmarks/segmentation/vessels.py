"""Vessel masks, scored at each photograph's native resolution inside its field of view."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...config.recipe import Recipe
from ...datasets.fundus_dataset import FundusDataset
from ...datasets.images import ANNOTATION_OUTSIDE, ANNOTATION_VESSEL, DecodedImage
from ...datasets.pixel_cache import TemporaryDatasetBuilder
from ...datasets.vessel_pairs import pack_vessel_masks
from ...metrics.segmentation import compute_confusion_counts, compute_segmentation_metrics
from ...model.checkpoint import Checkpoint
from ...model.components import load_segmenter
from ...model.mask_prediction import MaskPredictor
from ...storage.manifests import DataManifest, ModelManifest
from ...storage.png import decode_png
from ...storage.shards import Sample
from ...transforms.batch import undo_fov_crop
from .target import SegmentationTarget


class VesselTarget(SegmentationTarget):
    """One class. A test image's counts are (TN, FP, FN, TP)."""

    name, component, class_count = "vessels", "segmenter", 1
    override_keys = "segmenter", "seed", "pairs.size"
    primary_metric, primary_title, plot_filename = "f1", "F1 (Dice)", "dice.png"
    example_source = "DRIVE"

    def count_annotations(self, manifest: DataManifest) -> dict[str, int]:
        return manifest.pairs or {}

    def is_annotated(self, sample: Sample) -> bool:
        return bool(sample.mask)

    def get_resolution(self, recipe: Recipe, data_resolution: int) -> int:
        return recipe.get_pairs().size

    def get_default_sizes(self, recipe: Recipe) -> set[int]:
        full_size = recipe.get_pairs().size
        return {max(recipe.size, full_size // 2), full_size}

    def list_labeller_sources(self, model: ModelManifest) -> list[str] | None:
        return model.pairs.masks.sources if model.pairs else None

    def load_dataset(
        self,
        images: Iterable[DecodedImage],
        image_count: int,
        resolution: int,
        cache_directory: Path,
        labeller: Checkpoint | None = None,
    ) -> FundusDataset:
        builder = TemporaryDatasetBuilder(image_count, resolution, cache_directory)
        predictor, device = None, torch.device("cpu")
        if labeller:
            predictor = MaskPredictor(load_segmenter(labeller), labeller.device_context)
            device = labeller.device_context.device
        masks = pack_vessel_masks(builder.iter_and_store(images), image_count, predictor, device)
        return builder.build().drop_grades().with_vessel_masks(masks)

    def count_pixels(
        self, probabilities: Tensor, thresholds: list[float], image: DecodedImage
    ) -> np.ndarray:
        annotation = decode_png(image.columns["tracing"])
        native = undo_fov_crop(probabilities, image.columns["field"], annotation.shape)
        is_inside = annotation != ANNOTATION_OUTSIDE
        # Probabilities outside the crop are 0, so vessels there are false negatives.
        predictions = native[is_inside] >= max(thresholds[0], 1e-6)
        return compute_confusion_counts(predictions, annotation[is_inside] == ANNOTATION_VESSEL)

    def compute_metrics(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        return compute_segmentation_metrics(counts)
