"""An image source for a plain directory, such as another generator's output."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import cast

import numpy as np

from ..datasets.images import DecodedImage, resize_mask
from ..datasets.sources import ImageSource, ShardSource
from ..runtime.errors import UserError
from ..runtime.grades import ICDR, LabelScale
from ..runtime.threads import map_in_threads
from ..storage.checksums import compute_fingerprint
from ..storage.manifests import KIND_DESCRIPTIONS, OutputKind, SetManifest
from ..storage.outputs import get_output_kind, read_manifest, verify_files
from ..storage.png import encode_png
from ..storage.shards import Sample
from ..transforms.fov import crop_to_fov
from .discovery import discover_sources
from .image_io import COUNTERFACTUAL_PNG_KEY
from .mask_io import InvalidMaskError, read_vessel_mask
from .preprocessing import NATIVE_RESOLUTION, VALID_RESOLUTIONS, load_photograph
from .records import Rejection, SourceRecord
from .resolution import LabelOptions

_RESOLUTION_SAMPLE_COUNT = 15


class DirectorySource(ImageSource):
    """The image files of `records` below `path`, cropped as real photographs are."""

    def __init__(
        self, path: Path, records: list[SourceRecord], resolution: int, classes: LabelScale = ICDR
    ) -> None:
        self.path, self.records, self.resolution = path, records, resolution
        self.manifest, self.skipped = None, Counter()
        self.classes = classes
        self.has_masks = any(record.vessel_annotation for record in records)
        self.has_grades = any(record.grade is not None for record in records)
        grades = Counter(r.grade or 0 for r in records if not self._get_rejection_reason(r))
        self.grade_counts = [grades[grade] for grade in self.classes.grades]

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint([record.describe_inputs() for record in self.records])

    def get_name(self, index: int) -> str:
        return self.records[index].get_relative_name(self.path)

    def iter_images(self, resolution: int) -> Iterator[DecodedImage]:
        self.skipped.clear()
        indices = range(len(self.records))
        for result in map_in_threads(lambda index: self._decode_image(index, resolution), indices):
            if isinstance(result, Rejection):
                self.skipped[result.reason] += 1
            else:
                yield result

    def iter_samples(self, indices: Sequence[int]) -> Iterator[Sample]:
        def encode_sample(index: int) -> Sample:
            image = self._decode_image(index, self.resolution)
            if isinstance(image, Rejection):
                raise UserError(f"{self.records[index].path} changed during the run; rerun it.")
            mask = None if image.vessel_mask is None else encode_png(image.vessel_mask)
            return Sample(encode_png(image.pixels), image.grade, image.columns, mask)

        return map_in_threads(encode_sample, indices)

    def _get_rejection_reason(self, record: SourceRecord) -> str | None:
        if record.rejection_reason:
            return record.rejection_reason
        if self.has_masks and not record.vessel_annotation:
            return "no_mask"
        return "no_grade" if self.has_grades and record.grade is None else None

    def _decode_image(self, index: int, resolution: int) -> DecodedImage | Rejection:
        record, vessel_mask = self.records[index], None
        if reason := self._get_rejection_reason(record):
            return Rejection(reason)
        annotation = record.vessel_annotation
        loaded = load_photograph(record.path, NATIVE_RESOLUTION if annotation else resolution)
        if isinstance(loaded, Rejection):
            return loaded
        image, fov = loaded
        if annotation:
            try:
                mask = read_vessel_mask(annotation, record.path, image.size, fov)
            except InvalidMaskError as error:
                return error.rejection
            vessel_mask = resize_mask(mask.crop(fov, self.resolution), resolution)
        return DecodedImage(
            index,
            crop_to_fov(image, fov, resolution),
            fov.aperture,
            record.grade or 0,
            {"severity": float(record.grade or 0)},
            (2 * fov.radius_x / image.width, 2 * fov.radius_y / image.height),
            COUNTERFACTUAL_PNG_KEY in image.info,
            vessel_mask,
        )


def open_image_source(
    path: Path, labels: Path | None = None, get_classes: Callable[[], LabelScale] = lambda: ICDR
) -> ImageSource:
    """Open a generated set, or a directory in any layout that `prepare` reads.

    Args:
        path: The directory.
        labels: The label table of a plain directory.
        get_classes: Returns the label scale of a plain directory. A set records its own.

    Raises:
        UserError: `path` is another kind of output, is corrupt, or has no labelled fundus image.
    """
    kind = get_output_kind(path)
    if kind is None:
        return _open_directory(path, labels, get_classes())
    if kind != "set":
        description = KIND_DESCRIPTIONS.get(cast(OutputKind, kind), kind)
        raise UserError(
            f"{path} is a {description}; pass a generated set, or a directory of synthetic images "
            "by grade."
        )
    manifest = read_manifest(path, SetManifest)
    if labels is not None:
        raise UserError(f"{path} contains its labels; drop --labels.")
    if manifest.format != "parquet":
        raise UserError(f"{path} is a WebDataset export; pass the set that it was exported from.")
    verify_files(path, manifest)
    return ShardSource(path, manifest)


def _open_directory(path: Path, labels: Path | None, classes: LabelScale) -> DirectorySource:
    records = discover_sources([path], LabelOptions.for_classes(labels, classes)).records
    # Files are sorted by grade. After shuffling, any range of them is a representative sample.
    records = [records[index] for index in np.random.default_rng(0).permutation(len(records))]
    max_resolution = VALID_RESOLUTIONS[-1]
    loaded = (load_photograph(r.path, max_resolution) for r in records if not r.rejection_reason)
    sizes = (min(result[0].size) for result in loaded if not isinstance(result, Rejection))
    if not (sample := list(islice(sizes, _RESOLUTION_SAMPLE_COUNT))):
        raise UserError(f"No labelled file in {path} shows a fundus; check the directory.")
    return DirectorySource(path, records, min(median_low(sample), max_resolution), classes)
