"""The real images that synthetic sets are compared with, and their cached features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..datasets.images import DecodedImage, collate_images, decode_samples
from ..datasets.prepared import PreparedDataset
from ..runtime.errors import UserError
from ..runtime.grades import UNGRADED
from ..runtime.logging import log_info, track_progress
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import DataManifest
from ..storage.outputs import verify_files
from ..storage.shards import Sample, read_column, read_samples
from ..storage.tensor_io import TensorDict, load_or_compute_tensors, write_batch_rows
from ..storage.workspace import Workspace
from ..transforms.batch import ImageBatch
from ..transforms.descriptors import compute_descriptors
from .extractor import FeatureExtractor

# Increment whenever the keys or the meaning of the cached tensors change.
_CACHE_VERSION = 4
_BATCH_SIZE = 16


@dataclass(frozen=True)
class ReferenceDataset:
    """The train and validation splits of a prepared dataset. The test split is never read.

    Attributes:
        dataset: The prepared dataset.
        resolution: The resolution at which images are decoded.
        graded: If true, ungraded images are excluded; otherwise all images form one class.
    """

    dataset: PreparedDataset
    resolution: int
    graded: bool = True

    @classmethod
    def open(
        cls, dataset: PreparedDataset, resolution: int, graded: bool = True
    ) -> "ReferenceDataset":
        """Verify the shards, and cap `resolution` at the dataset's.

        Raises:
            UserError: If a shard is corrupt, or the train split has no usable image.
        """
        manifest, train_size = dataset.manifest, dataset.get_split_size()
        if not (any(manifest.counts["train"]) if graded else train_size):
            qualifier = "graded " if train_size else ""
            raise UserError(
                f"{dataset.path} has no {qualifier}training images; pass other data as --real."
            )
        names = (shard.relative_to(dataset.path).as_posix() for shard in dataset.trainval_shards)
        files = {name: manifest.files[name] for name in names}
        verify_files(dataset.path, manifest.model_copy(update={"files": files}))
        return cls(dataset, min(resolution, dataset.resolution), graded)

    @property
    def path(self) -> Path:
        return self.dataset.path

    @property
    def manifest(self) -> DataManifest:
        return self.dataset.manifest

    @cached_property
    def grades(self) -> Tensor:
        """The grade of each row (N,); all zero unless `graded`."""
        return torch.tensor(self.read_column("label"), dtype=torch.long) * self.graded

    @cached_property
    def groups(self) -> Tensor:
        """The patient group of each row (N,)."""
        return torch.tensor(self.read_column("group"), dtype=torch.long)

    @property
    def grade_count(self) -> int:
        """The number of grades in the label scale."""
        return len(self.manifest.classes)

    def read_column(self, name: str) -> list:
        """Return the values of the shard column `name`, one per row."""
        return list(compress(read_column(self.dataset.trainval_shards, name), self._row_mask))

    def get_held_out_mask(self, fraction: float | None = None) -> Tensor:
        """Return the rows (N,) that training with this validation `fraction` holds out."""
        return self.dataset.get_held_out_mask(fraction)[torch.tensor(self._row_mask)]

    def iter_images(self, rows: Tensor | None = None) -> Iterator[DecodedImage]:
        """Decode all images, or only those at the indices `rows`, in ascending row order."""
        samples: Iterator[Sample] = compress(self._iter_samples(), self._row_mask)
        if rows is not None:
            selected_rows = set(rows.tolist())
            samples = (sample for row, sample in enumerate(samples) if row in selected_rows)
        return decode_samples(samples, self.resolution)

    def iter_pairs(self) -> Iterator[DecodedImage]:
        """Decode the images that have a vessel mask, graded or not."""
        pairs = (sample for sample in self._iter_samples() if sample.mask)
        yield from decode_samples(pairs, self.resolution)

    def include_ungraded(self) -> "ReferenceDataset":
        """Return a view that includes the ungraded images; `self` if none is excluded."""
        return self if all(self._row_mask) else replace(self, graded=False)

    def read_pixels(self, rows: list[int]) -> dict[int, np.ndarray]:
        """Return the (H, W, 3) image of each index in `rows`."""
        sorted_rows = torch.tensor(rows).unique()
        images = zip(sorted_rows.tolist(), self.iter_images(sorted_rows), strict=True)
        return {row: image.pixels for row, image in images}

    def load_features(self, extractor: FeatureExtractor, workspace: Workspace) -> TensorDict:
        """Return `extractor`'s output for every row, cached in `workspace`."""
        device = extractor.device_context.device
        return self._load_or_compute(workspace, extractor.name, extractor, device)

    def load_descriptors(self, workspace: Workspace) -> Tensor:
        """Return the copy-search descriptor of every row (N, D), cached in `workspace`."""

        def compute_batch(images: ImageBatch) -> TensorDict:
            return {"descriptors": compute_descriptors(images.pixels)[:, 0].half()}

        cpu = torch.device("cpu")
        return self._load_or_compute(workspace, "descriptors", compute_batch, cpu)["descriptors"]

    @cached_property
    def _row_mask(self) -> list[bool]:
        labels = read_column(self.dataset.trainval_shards, "label")
        return [label != UNGRADED or not self.graded for label in labels]

    def _iter_samples(self) -> Iterator[Sample]:
        return read_samples(self.dataset.trainval_shards)

    def _load_or_compute(
        self,
        workspace: Workspace,
        cache_key: str,
        compute_batch: Callable[[ImageBatch], TensorDict],
        device: torch.device,
    ) -> TensorDict:
        def compute_all() -> TensorDict:
            row_count = len(self.grades)
            log_info(f"Caching {cache_key} for {row_count:,} real images")
            columns: TensorDict = {}
            with track_progress("Extracting real features") as update_progress:
                for batch in batched(self.iter_images(), _BATCH_SIZE):
                    values = compute_batch(collate_images(batch, device))
                    write_batch_rows(columns, values, batch[0].index, row_count)
                    update_progress(batch[-1].index + 1, row_count)
            return columns

        fingerprint = compute_fingerprint(
            [_CACHE_VERSION, self.manifest.files, self.resolution, cache_key, all(self._row_mask)]
        )
        path = workspace.cache_directory / f"real-{fingerprint[:16]}.safetensors"
        return load_or_compute_tensors(path, compute_all)
