"""The interface between the segmentation benchmark and one kind of mask."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor

from ...config.recipe import Recipe
from ...datasets.fundus_dataset import FundusDataset
from ...datasets.images import DecodedImage
from ...model.checkpoint import Checkpoint
from ...storage.manifests import DataManifest, ModelManifest
from ...storage.shards import Sample


class SegmentationTarget(ABC):
    """A kind of mask that the benchmark trains on and scores.

    Attributes:
        name: The benchmark's name, and the value of `generate --masks`.
        component: The recipe section of the U-Net that every arm trains.
        override_keys: The recipe keys that the arms read.
        class_count: The U-Net's output channels.
        primary_metric: The metric of the gains and the plot, and `primary_title` its label.
        example_source: A public data set with such masks, for error messages.
    """

    name: ClassVar[str]
    component: ClassVar[str]
    override_keys: ClassVar[tuple[str, ...]]
    class_count: ClassVar[int]
    primary_metric: ClassVar[str]
    primary_title: ClassVar[str]
    plot_filename: ClassVar[str]
    example_source: ClassVar[str]

    @abstractmethod
    def count_annotations(self, manifest: DataManifest) -> dict[str, int]:
        """Return the number of annotated images by split."""

    @abstractmethod
    def is_annotated(self, sample: Sample) -> bool:
        """Return whether a prepared sample has a mask of this kind."""

    @abstractmethod
    def get_resolution(self, recipe: Recipe, data_resolution: int) -> int:
        """Return the resolution at which every arm trains."""

    @abstractmethod
    def get_default_sizes(self, recipe: Recipe) -> set[int]:
        """Return the resolutions at which the model of `recipe` generates by default."""

    def list_labeller_sources(self, model: ModelManifest) -> list[str] | None:
        """Return the sources whose masks trained the model's own segmenter, if it records them."""
        return None

    @abstractmethod
    def load_dataset(
        self,
        images: Iterable[DecodedImage],
        image_count: int,
        resolution: int,
        cache_directory: Path,
        labeller: Checkpoint | None = None,
    ) -> FundusDataset:
        """Cache `images` with their masks. `labeller`'s segmenter labels those without one."""

    @abstractmethod
    def count_pixels(
        self, probabilities: Tensor, thresholds: list[float], image: DecodedImage
    ) -> np.ndarray:
        """Return a vector of counts that can be summed over test images.

        Args:
            probabilities: The prediction (1, classes, resolution, resolution), on the CPU.
            thresholds: The probability threshold of each class.
            image: The annotated test image.
        """

    @abstractmethod
    def compute_metrics(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric (...) of summed `count_pixels` vectors (..., length)."""
