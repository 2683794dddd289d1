"""The values that the stages of ingestion pass to each other."""

import os
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple


class Rejection(NamedTuple):
    """Why a file is not used: the `reason` and `detail` columns of `rejected.csv`."""

    reason: str
    detail: str = ""


class VesselAnnotation(NamedTuple):
    """The files of a photograph's vessel mask and of its optional field-of-view mask."""

    vessel_path: Path
    fov_path: Path | None = None


class Lesion(IntEnum):
    """The class ids of a lesion mask, in which 0 means no lesion."""

    MICROANEURYSM = 1
    HEMORRHAGE = 2
    HARD_EXUDATE = 3
    SOFT_EXUDATE = 4


# The binary mask file of each lesion class that a photograph shows.
LesionAnnotation = tuple[tuple[Lesion, Path], ...]


@dataclass(frozen=True, slots=True)
class SourceRecord:
    """One photograph's file and its resolved metadata.

    Attributes:
        path: The image file.
        origin: The root directory of its data set, within which patient ids are unique.
        grade: Its index in the label scale.
        patient: Its patient's normalized id.
        split: Its official split, or None if `prepare` assigns one.
        rejection_reason: Why it cannot be used, if that is known without decoding it.
        vessel_annotation: Its vessel mask.
        lesion_annotation: Its lesion masks.
        public_dataset: The name of the public data set that it belongs to.
        original_name: A name that it shares with its augmented copies.
    """

    path: Path
    origin: Path
    grade: int | None = None
    patient: str | None = None
    split: str | None = None
    rejection_reason: str | None = None
    vessel_annotation: VesselAnnotation | None = None
    lesion_annotation: LesionAnnotation = ()
    public_dataset: str | None = None
    original_name: str | None = None

    @property
    def mask_paths(self) -> list[Path]:
        """The files of all of its masks."""
        lesion_paths = (path for _, path in self.lesion_annotation)
        return [*filter(None, self.vessel_annotation or ()), *lesion_paths]

    def describe_inputs(self) -> str:
        """Return text that changes whenever the metadata, the image file or a mask file changes."""
        metadata = self.origin, self.grade, self.patient, self.split, self.rejection_reason
        files = [(path, *_get_size_and_mtime(path)) for path in (self.path, *self.mask_paths)]
        return ascii((*metadata, self.public_dataset, files))

    def get_relative_name(self, directory: Path) -> str:
        """Return the path relative to `directory`, as text that is valid UTF-8."""
        return os.fsencode(self.path.relative_to(directory).as_posix()).decode(errors="replace")


def _get_size_and_mtime(path: Path) -> tuple[int, int]:
    status = path.stat() if path.exists() else path.lstat()
    return status.st_size, status.st_mtime_ns
