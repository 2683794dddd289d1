"""The resolved segmentation experiment: train one U-Net per arm, and count its test pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ...config.components import SegmenterConfig
from ...datasets.fundus_dataset import FundusDataset
from ...datasets.images import collate_images
from ...datasets.prepared import PreparedDataset
from ...generation.job import GenerationJob, GenerationOptions
from ...ingest.directory_source import open_image_source
from ...metrics.segmentation import select_f1_threshold
from ...model.checkpoint import Checkpoint
from ...model.mask_prediction import MaskPredictor
from ...networks.segmenter import Segmenter
from ...runtime.logging import log_info
from ...runtime.seeding import fork_seeded_rng
from ...storage.checksums import compute_fingerprint
from ...storage.tensor_io import TensorDict, load_or_compute_tensors
from ...storage.workspace import Workspace
from ...tasks.components.segmenter import SegmenterTask
from ...training.loop import TrainingRun, train_network
from .datasets import ImagesBySource, read_unannotated_images
from .table import Arm, ArmComparison, compare_arms
from .target import SegmentationTarget

_THRESHOLD_IMAGE_COUNT = 12


@dataclass(frozen=True)
class SegmentationExperiment:
    """Everything that the arms share.

    Attributes:
        target: The kind of mask.
        checkpoint: The generator.
        config: The U-Net and its schedule.
        seeds: The training seeds. Every arm trains once with each.
        resolution: Every arm trains at this resolution; smaller synthetic pairs are resampled.
        training_images: The real training and validation pairs.
        test_images: The real test pairs.
        control_dataset: Supplies the control arm's unannotated photographs.
        image_count: The number of synthetic pairs, and of the control's photographs.
        filtered: Whether the synthetic pairs pass the quality filters.
    """

    target: SegmentationTarget
    checkpoint: Checkpoint
    config: SegmenterConfig
    seeds: range
    resolution: int
    training_images: ImagesBySource
    test_images: ImagesBySource
    control_dataset: PreparedDataset
    image_count: int
    filtered: bool
    _datasets: dict[Arm, FundusDataset] = field(default_factory=dict)

    def run_arms(self, sizes: Sequence[int], directory: Path) -> ArmComparison:
        """Train every arm, caching its counts and synthetic set in `directory`."""
        arms = [
            Arm(real, size) for real in (*self.training_images, None) for size in (None, *sizes)
        ]
        if not read_unannotated_images(self.control_dataset, self.target, self.resolution, 1):
            log_info("No control arm: the model's photographs are missing, or all have masks.")
            arms.remove(Arm())
        results: dict[Arm, list[TensorDict]] = {arm: [] for arm in arms}
        for number, arm in enumerate(arms, 1):
            log_info(f"Arm {number} of {len(arms)}: {arm.name}")
            for seed in self.seeds:
                run_directory = directory / "arms" / f"{compute_fingerprint(arm)[:12]}-{seed}"
                train = partial(self._train_and_count, arm, seed, run_directory, directory)
                path = run_directory.with_suffix(".safetensors")
                results[arm].append(load_or_compute_tensors(path, train))
        groups = {
            name: [image.columns["group"] for image in images]
            for name, images in self.test_images.items()
        }
        return compare_arms(results, groups, self.target)

    def _train_and_count(
        self, arm: Arm, seed: int, run_directory: Path, cache_directory: Path
    ) -> TensorDict:
        components = [Arm(arm.real), Arm(size=arm.size)] if arm.kind == "both" else [arm]
        for component in components:
            if component not in self._datasets:
                self._datasets[component] = self._load_dataset(component, cache_directory)
        datasets = [self._datasets[component] for component in components]
        device_context = self.checkpoint.device_context
        with fork_seeded_rng(seed, "segmenter"):  # Every arm starts from the same weights.
            network = device_context.prepare_for_inference(
                Segmenter(self.config.shape, self.target.class_count)
            )
        task = SegmenterTask(self.config, device_context, datasets)
        run = TrainingRun.without_budget(run_directory, seed, device_context)
        train_network("segmenter", network, task, self.config.schedule, run, 0, task.epoch_size)
        predictor = MaskPredictor(network, device_context)
        thresholds = _select_thresholds(predictor, datasets)
        tensors = {"thresholds": torch.tensor(thresholds, dtype=torch.float64)}
        for name, images in self.test_images.items():
            counts = []
            for image in images:
                probabilities = predictor(collate_images([image], device_context.device)).cpu()
                counts.append(self.target.count_pixels(probabilities, thresholds, image))
            tensors[f"test.{name}"] = torch.from_numpy(np.stack(counts))
        return tensors

    def _load_dataset(self, arm: Arm, cache_directory: Path) -> FundusDataset:
        load = partial(
            self.target.load_dataset, resolution=self.resolution, cache_directory=cache_directory
        )
        if arm.real:
            return load(self.training_images[arm.real], len(self.training_images[arm.real]))
        if arm.size is None:
            images = read_unannotated_images(
                self.control_dataset, self.target, self.resolution, self.image_count
            )
            return load(images, len(images), labeller=self.checkpoint)
        options = GenerationOptions(
            model=self.checkpoint.path,
            masks=self.target.name,
            n=self.image_count,
            size=arm.size,
            no_filter=not self.filtered,
        )
        generated = GenerationJob.resolve(options, Workspace(cache_directory)).run()
        source = open_image_source(generated.directory)
        return load(source.iter_images(self.resolution), self.image_count)


def _select_thresholds(predictor: MaskPredictor, datasets: Sequence[FundusDataset]) -> list[float]:
    """Return each class's threshold with the best F1 on a sample of the training `datasets`."""
    probabilities, targets = [], []
    for dataset in datasets:
        sample = dataset.select_first(_THRESHOLD_IMAGE_COUNT // len(datasets))
        for images in sample.iter_batches(1, predictor.device_context.device):
            is_inside = images.get_fov_masks()[0, 0] > 0
            (masks,) = images.list_masks()
            probabilities.append(predictor(images)[0][:, is_inside].cpu().numpy())
            targets.append(masks[0][:, is_inside].cpu().numpy() > 0.5)
    return list(map(select_f1_threshold, np.hstack(probabilities), np.hstack(targets)))
