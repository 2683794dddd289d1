"""The interface through which commands read a collection of images, and its shard reader."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..runtime.grades import LabelScale
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import SetManifest
from ..storage.shards import Sample, get_shard_paths, read_samples
from .images import DecodedImage, decode_samples


class ImageSource(ABC):
    """A generated set, or a directory of images from another generator.

    Attributes:
        path: The source's directory.
        manifest: The manifest of a generated set, or None for a plain directory.
        resolution: The width and height of the images that `iter_samples` yields.
        classes: The label scale.
        grade_counts: The number of images of each grade.
        has_masks: Whether the images have vessel masks.
        has_grades: Whether the images have grades.
        skipped: The number of files that the last `iter_images` call omitted, by reason.
    """

    path: Path
    manifest: SetManifest | None
    resolution: int
    classes: LabelScale
    grade_counts: list[int]
    has_masks: bool
    has_grades: bool
    skipped: Counter[str]

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes whenever the images or their labels change."""

    @abstractmethod
    def get_name(self, index: int) -> str:
        """Return a name by which a user can find the image at `index`."""

    @abstractmethod
    def iter_images(self, resolution: int) -> Iterator[DecodedImage]:
        """Yield every usable image, decoded at `resolution`."""

    @abstractmethod
    def iter_samples(self, indices: Sequence[int]) -> Iterator[Sample]:
        """Yield the images at `indices`, which must ascend, as shard samples."""


class ShardSource(ImageSource):
    """A generated set in Parquet shards."""

    manifest: SetManifest

    def __init__(self, path: Path, manifest: SetManifest) -> None:
        self.path, self.manifest, self.resolution = path, manifest, manifest.size
        self.classes = manifest.classes
        self.grade_counts = manifest.counts + [0] * (len(self.classes) - len(manifest.counts))
        self.has_masks, self.has_grades = manifest.paired, manifest.graded
        self.skipped = Counter()

    @property
    def fingerprint(self) -> str:
        # Not the whole manifest, which `evaluate` adds its findings to.
        manifest = self.manifest
        return compute_fingerprint([manifest.fingerprint, manifest.files, manifest.fid_gate])

    def get_name(self, index: int) -> str:
        return f"row {index}"

    def iter_images(self, resolution: int) -> Iterator[DecodedImage]:
        return decode_samples(self._read_samples(), resolution)

    def iter_samples(self, indices: Sequence[int]) -> Iterator[Sample]:
        selected = set(indices)
        return (sample for index, sample in enumerate(self._read_samples()) if index in selected)

    def _read_samples(self) -> Iterator[Sample]:
        return read_samples(get_shard_paths(self.path, self.manifest))
