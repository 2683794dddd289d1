"""The training, validation, test and synthetic images of the grading benchmark."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from ...datasets.fundus_dataset import FundusDataset
from ...datasets.images import DecodedImage, decode_samples
from ...datasets.pixel_cache import TemporaryDatasetBuilder
from ...datasets.prepared import PreparedDataset
from ...datasets.sources import ImageSource
from ...runtime.errors import UserError
from ...runtime.grades import UNGRADED, LabelScale
from ...storage.checksums import compute_fingerprint
from ...storage.shards import get_shard_paths, read_column, read_samples

REAL, SYNTHETIC, OTHER_REAL = "real", "synthetic", "other real"
VALIDATION, HELD_OUT = "validation", "held out"


@dataclass(frozen=True)
class ImagePool:
    """Decoded, graded images with one role in the benchmark.

    Attributes:
        fingerprint: Changes whenever the images do.
        dataset: The pixels, grades and patient ids.
        origins: Each image's source name and file.
    """

    fingerprint: str
    dataset: FundusDataset
    origins: list[tuple[str, str]] = field(default_factory=list)

    @property
    def source_names(self) -> set[str]:
        return {source_name for source_name, _ in self.origins}

    @property
    def has_multiple_grades(self) -> bool:
        return len(self.dataset.grades.unique()) > 1


@dataclass(frozen=True)
class PoolLoader:
    """Decodes pools of one `resolution` and scale into files in `cache_directory`."""

    resolution: int
    cache_directory: Path
    classes: LabelScale

    def load_real(
        self, dataset: PreparedDataset, *splits: str, row_mask: np.ndarray | None = None
    ) -> ImagePool:
        """Load the graded images of `splits` (default: all) that `row_mask` selects."""
        self.classes.check_matches(dataset.classes, dataset.path)
        paths = get_shard_paths(dataset.path, dataset.manifest, *splits)
        is_selected = np.array(read_column(paths, "label")) != UNGRADED
        if row_mask is not None:
            is_selected &= row_mask
        rows = is_selected.nonzero()[0].tolist()
        images = decode_samples(compress(read_samples(paths), is_selected), self.resolution)
        fingerprint = compute_fingerprint([dataset.manifest.files, splits, rows, self.resolution])
        return self._build_pool(fingerprint, images, len(rows))

    def load_training_and_validation(self, dataset: PreparedDataset) -> tuple[ImagePool, ImagePool]:
        """Split as `train` does, so that no generator was trained on the validation pool.

        Raises:
            UserError: If either pool has fewer than two grades.
        """
        is_held_out = dataset.get_held_out_mask(None).numpy()
        training, validation = (
            self.load_real(dataset, "train", "validation", row_mask=row_mask)
            for row_mask in (~is_held_out, is_held_out)
        )
        if not (training.has_multiple_grades and validation.has_multiple_grades):
            raise UserError(
                f"{dataset.path} needs at least two grades in both its training and validation "
                "images; add photographs."
            )
        return training, validation

    def load_tests(
        self, dataset: PreparedDataset, external_datasets: Sequence[PreparedDataset]
    ) -> dict[str, ImagePool]:
        """Load the test split and all of each external set, under names that contain no path.

        Raises:
            UserError: If there is no test set, or an external one has fewer than two grades.
        """
        test_split = self.load_real(dataset, "test")
        pools = {HELD_OUT: test_split} if test_split.has_multiple_grades else {}
        for number, external_dataset in enumerate(external_datasets, 1):
            pool = self.load_real(external_dataset)
            if not pool.has_multiple_grades:
                raise UserError(f"--test {external_dataset.path} needs at least two grades.")
            pools[f"external {number} ({' + '.join(sorted(pool.source_names))})"] = pool
        if not pools:
            raise UserError(f"{dataset.path} has no test split with two grades; add a --test.")
        return pools

    def load_synthetic(self, source: ImageSource) -> ImagePool:
        """Load every image of a graded synthetic set.

        Raises:
            UserError: If `source` is ungraded, or has another label scale.
        """
        if not source.has_grades:
            raise UserError(f"{source.path} has no grades; --synthetic needs a graded set.")
        self.classes.check_matches(source.classes, source.path)
        fingerprint = compute_fingerprint([source.fingerprint, self.resolution])
        images = source.iter_images(self.resolution)
        return self._build_pool(fingerprint, images, sum(source.grade_counts))

    def _build_pool(
        self, fingerprint: str, images: Iterable[DecodedImage], capacity: int
    ) -> ImagePool:
        builder = TemporaryDatasetBuilder(capacity, self.resolution, self.cache_directory)
        origins = [
            (image.columns.get("source", ""), image.columns.get("file", ""))
            for image in builder.iter_and_store(images)
        ]
        return ImagePool(fingerprint, builder.build(), origins)
