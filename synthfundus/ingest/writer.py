"""Writing of prepared data: shards, the contact sheet and the rejection log."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from datasets import List, Value

from ..runtime.grades import UNGRADED, LabelScale
from ..runtime.logging import track_progress
from ..storage.atomic_io import write_atomically
from ..storage.contact_sheets import (
    COLUMN_COUNT,
    group_samples_by_grade,
    overlay_vessel_mask,
    write_contact_sheet,
)
from ..storage.manifests import DataManifest, SourceCredit
from ..storage.png import decode_png
from ..storage.shards import SPLITS, Sample, build_features, write_splits
from .image_store import ImageStore
from .records import Rejection, SourceRecord
from .selection import Assignment

REJECTION_LOG_FILENAME = "rejected.csv"
CONTACT_SHEET_FILENAME = "contact_sheet.png"

_COLUMNS = {
    "quality": Value("float32"),
    "aperture": List(Value("float64"), 4),
    "group": Value("int64"),
    "source": Value("string"),
    "file": Value("string"),
}
# The FOV's centre and radii in the decoded photograph, and its vessel annotation at that size.
_FOV_COLUMN, _VESSEL_COLUMN = {"field": List(Value("float64"), 4)}, {"tracing": Value("binary")}
_LESION_COLUMN = {"lesion_mask": Value("binary")}


@dataclass(frozen=True)
class DatasetWriter:
    """Writes the kept photographs to `directory`.

    Attributes:
        directory: The output directory.
        store: The preprocessed images.
        records: The records of the store, by index, with only their valid masks.
        assignments: The assignment of each kept record, by index.
        credits: The credit of each origin.
        has_vessel_masks: Whether the shards have vessel mask columns.
        classes: The label scale.
    """

    directory: Path
    store: ImageStore
    records: Sequence[SourceRecord]
    assignments: Mapping[int, Assignment]
    credits: Mapping[Path, SourceCredit]
    has_vessel_masks: bool
    classes: LabelScale

    def write_shards(self) -> list[Path]:
        """Write every split and return the shards' paths."""
        columns = dict(_COLUMNS)
        if self.has_vessel_masks or self._has_lesion_masks:
            columns |= _FOV_COLUMN
        columns |= _VESSEL_COLUMN if self.has_vessel_masks else {}
        columns |= _LESION_COLUMN if self._has_lesion_masks else {}
        indices = [index for indices in self._indices_by_split.values() for index in indices]
        with track_progress("Writing shards") as update_progress:

            def iter_samples() -> Iterator[Sample]:
                for count, index in enumerate(indices, 1):
                    update_progress(count, len(indices))
                    yield self._load_sample(index)

            return write_splits(
                self.directory,
                {split: len(indices) for split, indices in self._indices_by_split.items()},
                iter_samples(),
                build_features(columns, self.has_vessel_masks, self.classes),
            )

    def write_contact_sheet(self) -> None:
        """Write examples of each grade, of the masks and of the lowest quality."""
        indices = self._indices_by_split.get("train") or list(self.assignments)

        def load_first(predicate: Callable[[int], object]) -> list[Sample]:
            return list(map(self._load_sample, list(filter(predicate, indices))[:COLUMN_COUNT]))

        rows: dict[str, list[np.ndarray]] = {}
        for label in (UNGRADED, *self.classes.grades):
            samples = load_first(lambda index: self.assignments[index].label == label)  # noqa: B023
            rows |= group_samples_by_grade(samples, self.classes)
        rows["masks"] = [
            overlay_vessel_mask(sample.decode_image(), decode_png(sample.mask or b""))
            for sample in load_first(self._has_vessel_mask)
        ]
        rows["lesion masks"] = [
            overlay_vessel_mask(s.decode_image(), 255 * (decode_png(s.columns["lesion_mask"]) > 0))
            for s in load_first(self._has_lesion_mask)
        ]
        worst = sorted(indices, key=self.store.get_quality)[:COLUMN_COUNT]
        rows["lowest quality kept"] = [self._load_sample(index).decode_image() for index in worst]
        rows = {caption: images for caption, images in rows.items() if images}
        write_contact_sheet(self.directory / CONTACT_SHEET_FILENAME, rows)

    def build_manifest(self, resolution: int, rejections: Mapping[Path, Rejection]) -> DataManifest:
        """Return the manifest's content."""

        def count_by_split(predicate: Callable[[int], bool]) -> dict[str, int]:
            return {s: sum(map(predicate, self._indices_by_split.get(s, ()))) for s in SPLITS}

        label_counts = Counter((item.split, item.label) for item in self.assignments.values())
        kept_counts: Counter[tuple[str, str, str]] = Counter()
        for credit in self.credits.values():  # A public data set may come as several sources.
            kept_counts[credit.name, credit.terms, credit.credit] += credit.kept
        unsplit = (self.records[i] for i in self.assignments if not self.records[i].split)
        ungraded = {split: label_counts[split, UNGRADED] for split in SPLITS}
        has_masks = self.has_vessel_masks or self._has_lesion_masks
        return DataManifest(
            size=resolution,
            classes=self.classes,
            kept=len(self.assignments),
            rejected=len(rejections),
            rejections=dict(Counter(rejection.reason for rejection in rejections.values())),
            counts={
                split: [label_counts[split, grade] for grade in self.classes.grades]
                for split in SPLITS
            },
            sources=[
                SourceCredit(name=name, terms=terms, credit=credit, kept=kept_count)
                for (name, terms, credit), kept_count in kept_counts.items()
            ],
            auto_split_sources=sorted({self.credits[record.origin].name for record in unsplit}),
            ungraded=ungraded if has_masks or any(ungraded.values()) else None,
            pairs=count_by_split(self._has_vessel_mask) if self.has_vessel_masks else None,
            lesion_masks=count_by_split(self._has_lesion_mask) if self._has_lesion_masks else None,
        )

    @cached_property
    def _indices_by_split(self) -> dict[str, list[int]]:
        indices_by_split: dict[str, list[int]] = {}
        for index, assignment in self.assignments.items():
            indices_by_split.setdefault(assignment.split, []).append(index)
        # Rows are shuffled, so that any range of them mixes sources and grades.
        return {
            split: [indices[i] for i in np.random.default_rng(0).permutation(len(indices))]
            for split, indices in indices_by_split.items()
        }

    @cached_property
    def _has_lesion_masks(self) -> bool:
        return any(map(self._has_lesion_mask, self.assignments))

    def _has_lesion_mask(self, index: int) -> bool:
        return self.assignments[index].lesion_index is not None

    def _has_vessel_mask(self, index: int) -> bool:
        return self.records[index].vessel_annotation is not None

    def _load_sample(self, index: int) -> Sample:
        record, assignment = self.records[index], self.assignments[index]
        png_files, fov = self.store.get_png_files(index), self.store.get_fov(index)
        columns = {
            "quality": self.store.get_quality(index),
            "aperture": list(fov.aperture),
            "group": assignment.group,
            "source": self.credits[record.origin].name,
            "file": record.get_relative_name(record.origin),
            "field": [fov.x, fov.y, fov.radius_x, fov.radius_y],
            "tracing": png_files.get("tracing"),
        }
        if (lesion_index := assignment.lesion_index) is not None:
            columns["lesion_mask"] = self.store.get_png_files(lesion_index)["lesion_mask"]
        return Sample(png_files["image"], assignment.label, columns, png_files.get("mask"))


def write_rejection_log(directory: Path, rejections: Mapping[Path, Rejection]) -> None:
    """Write `rejected.csv` to `directory`, sorted by file."""
    # Each cell starts with an absolute path or a fixed word, so no spreadsheet reads a formula.
    rows = sorted((str(path), *rejection) for path, rejection in rejections.items())
    with (
        write_atomically(directory / REJECTION_LOG_FILENAME) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="replace") as file,
    ):
        csv.writer(file).writerows([("file", "reason", "detail"), *rows])
