"""The output of `prepare`, as training reads it. Nothing here opens the test split."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED, LabelScale
from ..runtime.threads import map_in_threads
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import DataManifest
from ..storage.outputs import read_manifest
from ..storage.shards import Sample, get_shard_paths, read_column, read_samples
from ..transforms.fov import Aperture, resize_fov_image
from .fundus_dataset import DatasetSplits, FundusDataset
from .pixel_cache import load_or_create_pixel_cache
from .splits import split_groups

# Filter thresholds are quantiles of held-out scores, which need at least this many images.
_MIN_HELD_OUT_COUNT = 5
# A validation split suffices at this fraction of the training split's size, or at this count.
_SUFFICIENT_FRACTION, _SUFFICIENT_COUNT = 0.08, 200
# The fraction of the training patients that supplements a smaller validation split.
_SUPPLEMENT_FRACTION = 0.15
# A segmenter with fewer held-out annotations than this count holds out this fraction of its own.
_MIN_HELD_OUT_ANNOTATION_COUNT, _FALLBACK_HELD_OUT_FRACTION = 2, 0.1


@dataclass(frozen=True)
class PreparedDataset:
    """A prepared data directory and its parsed manifest.

    Row masks and indices refer to the "trainval" rows: the train split, then the validation split.
    """

    path: Path
    manifest: DataManifest

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the manifest at `path`.

        Raises:
            UserError: If `path` does not hold complete prepared data.
        """
        return cls(path, read_manifest(path, DataManifest))

    @property
    def resolution(self) -> int:
        """The side length of the stored images in pixels."""
        return self.manifest.size

    @property
    def classes(self) -> LabelScale:
        """The label scale."""
        return self.manifest.classes

    @property
    def trainval_shards(self) -> list[Path]:
        """The shards of the train split, then those of the validation split."""
        return get_shard_paths(self.path, self.manifest, "train", "validation")

    def get_split_size(self, split: str = "train") -> int:
        """Return the number of graded and ungraded images in `split`."""
        return sum(self.manifest.counts[split]) + (self.manifest.ungraded or {}).get(split, 0)

    def get_held_out_mask(self, held_out_fraction: float | None) -> Tensor:
        """Return a boolean mask of the trainval rows that are held out from training.

        Args:
            held_out_fraction: If given, all trainval patients are split again at this fraction.
                Otherwise the validation split is held out, plus some training patients if it is
                too small.
        """
        shards, train_count = self.trainval_shards, self.get_split_size()
        grades, groups = read_column(shards, "label"), read_column(shards, "group")

        def split_patients(row_count: int, fraction: float) -> Tensor:
            grades_by_group = defaultdict(list)
            for group, grade in zip(groups[:row_count], grades, strict=False):
                grades_by_group[group].append(grade)
            splits = split_groups(grades_by_group, {"train": 1 - fraction, "validation": fraction})
            return torch.tensor([splits.get(group) != "train" for group in groups])

        if held_out_fraction:
            return split_patients(len(grades), held_out_fraction)
        sufficient_count = min(_SUFFICIENT_FRACTION * train_count, _SUFFICIENT_COUNT)
        if len(grades) - train_count >= max(_MIN_HELD_OUT_COUNT, sufficient_count):
            return torch.arange(len(grades)) >= train_count
        # Ungraded vessel datasets are so small that the default fraction can be too few images.
        is_graded = any(self.manifest.counts["train"])
        min_fraction = 0 if is_graded else (_MIN_HELD_OUT_COUNT + 0.5) / train_count
        return split_patients(train_count, max(_SUPPLEMENT_FRACTION, min(min_fraction, 0.4)))

    def check_trainable(
        self, resolution: int, held_out_fraction: float | None, graded: bool = True
    ) -> None:
        """Check that a model of `resolution` can be trained and calibrated on this data.

        Raises:
            UserError: If the resolution is too low, too few images remain to hold some out, or
                `graded` is set and a grade has no training image.
        """
        train_counts = self.manifest.counts["train"]
        for grade in self.classes.grades if graded else ():
            if not train_counts[grade]:
                raise UserError(
                    f"No training image has grade {grade} ({self.classes[grade]}); "
                    "add some, or fine-tune a model with --from."
                )
        if self.resolution < resolution:
            raise UserError(
                f"{self.path} holds {self.resolution}-px images but the recipe needs {resolution}; "
                f"prepare them with --size {resolution}, or add --set size={self.resolution}."
            )
        if not self._has_enough_images(held_out_fraction, graded):
            image_count = sum(train_counts) if graded else self.get_split_size()
            raise UserError(
                f"{image_count} training images are too few to hold some patients out for "
                f"calibration; add more, to at least {40 if graded else 3 * _MIN_HELD_OUT_COUNT}."
            )

    def find_rows_with_value(self, column: str) -> Tensor:
        """Return a boolean mask of the trainval rows in which `column` exists and is not null."""
        shards = self.trainval_shards
        if column not in pq.read_schema(shards[0]).names:
            return torch.zeros(len(read_column(shards, "label")), dtype=torch.bool)
        columns = (pq.read_table(path, columns=[column])[0] for path in shards)
        return torch.from_numpy(np.concatenate([x.is_valid().to_numpy() for x in columns]))

    def load_annotated_splits(
        self,
        resolution: int,
        cache_directory: Path,
        held_out_fraction: float | None,
        row_mask: Tensor,
    ) -> DatasetSplits:
        """Like `load_splits`, but hold out training patients if too few rows are held out."""
        train, held_out = self.load_splits(resolution, cache_directory, held_out_fraction, row_mask)
        if len(held_out) >= _MIN_HELD_OUT_ANNOTATION_COUNT:
            return DatasetSplits(train, held_out)
        groups = train.groups.unique()
        order = np.random.default_rng(0).permutation(len(groups))
        count = round(_FALLBACK_HELD_OUT_FRACTION * len(groups))
        count = min(max(count, _MIN_HELD_OUT_ANNOTATION_COUNT), len(groups) - 1)
        is_held_out = torch.isin(train.groups, groups[order[:count]])
        return DatasetSplits(train.subset(~is_held_out), train.subset(is_held_out))

    def can_train_grader(self, held_out_fraction: float | None) -> bool:
        """Return whether every grade has a training image, with enough graded ones held out."""
        return self._has_enough_images(held_out_fraction, graded=True)

    def _has_enough_images(self, held_out_fraction: float | None, graded: bool) -> bool:
        is_held_out = self.get_held_out_mask(held_out_fraction)
        grades = torch.tensor(read_column(self.trainval_shards, "label"))
        if graded:
            is_held_out, grades = is_held_out[grades != UNGRADED], grades[grades != UNGRADED]
        has_every_class = len(grades[~is_held_out].unique()) >= (len(self.classes) if graded else 1)
        return has_every_class and int(is_held_out.sum()) >= _MIN_HELD_OUT_COUNT

    def load_splits(
        self,
        resolution: int,
        cache_directory: Path,
        held_out_fraction: float | None = None,
        row_mask: Tensor | None = None,
    ) -> DatasetSplits:
        """Decode the trainval images once, into a pixel cache that all ranks share.

        Args:
            resolution: The side length to resize to.
            cache_directory: Where the pixel cache is stored.
            held_out_fraction: See `get_held_out_mask`.
            row_mask: The trainval rows to load; all by default.
        """
        shards = self.trainval_shards
        grades, groups = (torch.tensor(read_column(shards, name)) for name in ("label", "group"))
        apertures = torch.tensor(read_column(shards, "aperture"), dtype=torch.float64)
        selected = torch.ones(len(grades), dtype=torch.bool) if row_mask is None else row_mask
        rows = selected.nonzero()[:, 0].tolist()

        def decode_sample(sample: Sample) -> np.ndarray:
            aperture = Aperture(*sample.columns["aperture"])
            return resize_fov_image(sample.decode_image(), aperture, resolution)

        def iter_decoded_rows() -> Iterator[tuple[int, np.ndarray]]:
            samples = compress(read_samples(shards), selected.tolist())
            yield from zip(rows, map_in_threads(decode_sample, samples), strict=True)

        key = compute_fingerprint([self.manifest.files, resolution, rows])[:8]
        cache_path = cache_directory / f"pixels-{key}.cache.bin"
        pixels = load_or_create_pixel_cache(
            cache_path, len(grades), resolution, iter_decoded_rows()
        )
        dataset = FundusDataset(pixels, torch.arange(len(grades)), grades, apertures, groups)
        is_held_out = self.get_held_out_mask(held_out_fraction)
        return DatasetSplits(
            dataset.subset(selected & ~is_held_out), dataset.subset(selected & is_held_out)
        )
