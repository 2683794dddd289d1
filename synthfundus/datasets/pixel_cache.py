"""Decoded images in a memory-mapped file: raw uint8 (rows, resolution, resolution, 3)."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from ..runtime import distributed
from ..storage.atomic_io import write_array_rows, write_atomically
from ..transforms.fov import Aperture
from .fundus_dataset import FundusDataset
from .images import DecodedImage


def load_or_create_pixel_cache(
    path: Path, row_count: int, resolution: int, decoded_rows: Iterable[tuple[int, np.ndarray]]
) -> np.ndarray:
    """Map the cache at `path`, which the main process first writes if it is missing.

    Args:
        path: The cache file, shared by all ranks.
        row_count: The number of rows. Those that are never written stay sparse on disk.
        resolution: The side length of the images.
        decoded_rows: Lazy (row, pixels) pairs, consumed only if the file is missing.
    """

    def create_cache() -> None:
        if not path.exists():
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                _allocate_rows(file, row_count, resolution)
                write_array_rows(file, decoded_rows, 0)

    distributed.run_on_main_process(create_cache)
    return _map_pixels(path, resolution)


class TemporaryDatasetBuilder:
    """Collects up to `capacity` images in a cache file that is deleted with its last reader."""

    def __init__(self, capacity: int, resolution: int, cache_directory: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=cache_directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        _allocate_rows(self._file, capacity, resolution)
        self._resolution = resolution
        self._apertures: list[Aperture] = []
        self._labels: list[tuple[int, int]] = []

    def iter_and_store(self, images: Iterable[DecodedImage]) -> Iterator[DecodedImage]:
        """Store each image and then yield it."""
        for row, image in enumerate(images, len(self._labels)):
            write_array_rows(self._file, [(row, image.pixels)], 0)
            self._apertures.append(image.aperture)
            self._labels.append((image.grade, image.columns.get("group", row)))
            yield image

    def build(self) -> FundusDataset:
        """Return the images stored so far."""
        grades, groups = torch.tensor(self._labels, dtype=torch.long).view(-1, 2).T
        apertures = torch.tensor(self._apertures, dtype=torch.float64)
        pixels = _map_pixels(self._file, self._resolution)
        return FundusDataset(pixels, torch.arange(len(grades)), grades, apertures, groups)


def _allocate_rows(file: BinaryIO, row_count: int, resolution: int) -> None:
    file.truncate(max(row_count, 1) * resolution**2 * 3)  # An empty file cannot be mapped.


def _map_pixels(file: Path | BinaryIO, resolution: int) -> np.ndarray:
    return np.asarray(np.memmap(file, np.uint8, "r")).reshape(-1, resolution, resolution, 3)
