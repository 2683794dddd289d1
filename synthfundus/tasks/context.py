"""What the components of one training run share: the data, the caches and the time budget."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

from torch import Tensor, nn

from ..config.recipe import Recipe
from ..datasets.fundus_dataset import DatasetSplits
from ..datasets.lesion_masks import load_lesion_masks
from ..datasets.prepared import PreparedDataset
from ..datasets.vessel_pairs import VesselPairDataset
from ..model.checkpoint import Checkpoint
from ..model.components import load_segmenter
from ..model.generator import SampleRequest
from ..model.mask_prediction import LesionPredictor, MaskPredictor
from ..networks.backbones import BackboneConfig, build_backbone
from ..runtime.device import DeviceContext
from ..runtime.logging import log_info
from ..runtime.profiling import time_section
from ..runtime.seeding import derive_seed, fork_seeded_rng
from ..storage.tensor_io import (
    TensorDict,
    load_or_compute_tensors,
    load_tensors,
    save_tensors_if_missing,
)
from ..training.loop import TrainingRun

# Timing labels that a dry run extrapolates: passes over all photographs, and the final calibration.
DATASET_PASS_SECTION, CALIBRATION_SECTION = "dataset pass", "calibration"
# Caps on the training and held-out photographs that statistics and validation use.
MAX_REFERENCE_IMAGES, MAX_VALIDATION_IMAGES = 2000, 128


@dataclass(frozen=True)
class SamplingRounds:
    """Data generation that is repeated a fixed number of times or until its time is spent.

    Attributes:
        key: The dotted recipe key of the count.
        get_fixed_count: Reads that key; None leaves the count to the time budget.
        allowed_counts: The counts that the time budget may choose.
        time_fraction: The fraction of the component's time that the rounds may use.
        cache_name: The prefix of each round's cache file and seed, if rounds are cached.
        covers_dataset: Whether each round processes every training photograph.
    """

    key: str
    get_fixed_count: Callable[[Recipe], int | None]
    allowed_counts: range
    time_fraction: float
    cache_name: str = ""
    covers_dataset: bool = False


@dataclass(frozen=True)
class TrainingContext:
    """The inputs from which each component builds its network and task.

    Attributes:
        checkpoint: The model being trained.
        run: The run's directory, seed, device and time budget.
        dataset: The prepared data.
        splits: Its photographs at the recipe's resolution, without vessel masks.
        base_checkpoint: The model being fine-tuned, if any.
        annotated_splits: If `splits` has model-labelled grades, the same without those.
        inherited_thresholds: Filter thresholds that are not calibrated again, by filter name.
    """

    checkpoint: Checkpoint
    run: TrainingRun
    dataset: PreparedDataset
    splits: DatasetSplits
    base_checkpoint: Checkpoint | None = None
    annotated_splits: DatasetSplits | None = None
    inherited_thresholds: dict[str, float] = field(default_factory=dict)

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        run: TrainingRun,
        dataset: PreparedDataset,
        base_checkpoint: Checkpoint | None = None,
    ) -> Self:
        """Decode the photographs into the run's pixel cache and return the context."""
        recipe = checkpoint.recipe
        with time_section(DATASET_PASS_SECTION):
            splits = dataset.load_splits(recipe.size, run.directory, recipe.validation_fraction)
        if not recipe.is_graded:
            splits = DatasetSplits(*(split.drop_grades() for split in splits))
        return cls(checkpoint, run, dataset, splits, base_checkpoint)

    @property
    def recipe(self) -> Recipe:
        """The recipe being trained."""
        return self.checkpoint.recipe

    @property
    def device_context(self) -> DeviceContext:
        """The training device and precision."""
        return self.run.device_context

    @cached_property
    def pair_dataset(self) -> VesselPairDataset:
        """The data at the resolution of the vessel masks. Requires a pair recipe."""
        return VesselPairDataset(self.dataset, self.recipe.get_pairs().size)

    @cached_property
    def vessel_masks(self) -> Tensor:
        """Every photograph's bit-packed mask: its annotation, or else a model-labelled one."""

        def label_vessels() -> TensorDict:
            if unlabelled_count := int((~self.pair_dataset.is_annotated).sum()):
                log_info(f"Labelling the vessels of {unlabelled_count:,} photographs")
            predictor = MaskPredictor(load_segmenter(self.checkpoint), self.device_context)
            return {"masks": self.pair_dataset.load_masks(predictor, self.device_context.device)}

        with time_section(DATASET_PASS_SECTION):
            return load_or_compute_tensors(self.get_cache_path("vessels"), label_vessels)["masks"]

    @cached_property
    def lesion_masks(self) -> Tensor:
        """Every photograph's bit-packed lesion masks: annotated, or else model-labelled."""

        def label_lesions() -> TensorDict:
            log_info("Labelling the lesions of the photographs")
            predictor, device = LesionPredictor(self.checkpoint), self.device_context.device
            return {
                "masks": load_lesion_masks(self.dataset, predictor.resolution, predictor, device)
            }

        with time_section(DATASET_PASS_SECTION):
            return load_or_compute_tensors(self.get_cache_path("lesions"), label_lesions)["masks"]

    def load_labelled_splits(self, resolution: int | None = None) -> DatasetSplits:
        """Return `splits` with the masks that the recipe generates, by default at its `size`."""
        splits = self.splits
        if resolution and resolution != self.recipe.size:
            fraction = self.recipe.validation_fraction
            pixels = self.dataset.load_splits(resolution, self.run.directory, fraction).train.pixels
            splits = DatasetSplits(*(replace(x, pixels=pixels, gpu_pixels=None) for x in splits))
        if self.recipe.pairs:
            splits = splits.with_vessel_masks(self.vessel_masks)
        return splits.with_lesion_masks(self.lesion_masks) if self.recipe.has_lesions else splits

    def load_pair_splits(self, row_mask: Tensor, packed_masks: Tensor) -> DatasetSplits:
        """Return the rows in `row_mask` at the resolution of the vessel masks."""
        return self.dataset.load_annotated_splits(
            self.pair_dataset.resolution,
            self.run.directory,
            self.recipe.validation_fraction,
            row_mask,
        ).with_vessel_masks(packed_masks)

    def load_pretrained_backbone(self, config: BackboneConfig) -> nn.Module:
        """Return a backbone with timm's pretrained weights, frozen and on the device."""
        return self.device_context.prepare_for_inference(build_backbone(config, pretrained=True))

    def get_cache_path(self, name: str) -> Path:
        """Return the path of a tensor cache that is deleted when training completes."""
        return self.run.directory / f"{name}.cache.safetensors"

    def run_rounds(
        self, rounds: SamplingRounds, deadline: float, run_round: Callable[[int], object]
    ) -> int:
        """Call `run_round` with each round's index and return the number of rounds."""
        seconds = rounds.time_fraction * (deadline - time.monotonic())
        fixed_count = rounds.get_fixed_count(self.recipe)
        return self.run.time_budget.run_rounds(
            rounds.key, fixed_count, seconds, rounds.allowed_counts, run_round
        )

    def load_or_compute_rounds(
        self, rounds: SamplingRounds, deadline: float, compute_round: Callable[[int], TensorDict]
    ) -> list[TensorDict]:
        """Return each round's tensors, computing those that are not cached with their own seeds."""

        def get_round_path(index: int) -> Path:
            return self.get_cache_path(f"{rounds.cache_name}{index}")

        def save_round(index: int) -> None:
            with fork_seeded_rng(self.run.seed, rounds.cache_name, index):
                save_tensors_if_missing(get_round_path(index), partial(compute_round, index))

        round_count = self.run_rounds(rounds, deadline, save_round)
        return [load_tensors(get_round_path(i), memory_map=True) for i in range(round_count)]

    def build_requests(self, indices: Iterable[int]) -> list[SampleRequest]:
        """Return reproducible sample requests that cycle through the grades."""
        return [
            SampleRequest(
                index % len(self.recipe.classes),
                derive_seed(self.run.seed, "noise", index),
                derive_seed(self.run.seed, "shot", index),
            )
            for index in indices
        ]
