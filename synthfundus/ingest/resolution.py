"""Resolution of each photograph's grade, patient, split and masks from all the evidence.

Explicit options come first, then tables and DICOM tags, then file and directory names. Evidence
that contradicts a grade stops the run.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ..runtime.errors import UserError
from ..runtime.grades import LabelScale
from ..runtime.logging import log_info, track_progress
from .filename_rules import get_dataset_root, get_directory_split, parse_split, split_words
from .grade_directories import DirectoryGrade, GradeDirectories
from .grade_scales import ICDR_SCALE, GradeScale
from .image_io import read_dicom_patient
from .label_tables import LabelRow, LabelTable, TableOptions, parse_patient_id
from .mask_pairing import MaskPairing, pair_masks
from .patient_ids import (
    PatientId,
    infer_original_names,
    infer_patients,
    infer_patients_from_names,
    match_patient_pattern,
)
from .preprocessing import has_vessel_trees
from .public_datasets import identify_dataset, identify_vessel_pair
from .records import Rejection, SourceRecord

GradesFrom = Literal["tables", "directories"] | int
_DIRECTORY_NAMES = "directory names"


@dataclass(frozen=True)
class LabelOptions:
    """The user's options for labels.

    Attributes:
        labels: The only table that gives grades.
        table: The columns and the scale of tables.
        grades_from: What gives grades: tables, directories, or one directory depth from 1.
        patient_pattern: A regular expression that finds the patient in an image's path.
        decode_masks: Whether to check that a sample of the vessel masks shows vessels.
        keep_unlabelled: Whether to accept a source that has neither grades nor masks.
    """

    labels: Path | None = None
    table: TableOptions = field(default_factory=TableOptions)
    grades_from: GradesFrom | None = None
    patient_pattern: re.Pattern[str] | None = None
    decode_masks: bool = True
    keep_unlabelled: bool = False

    @classmethod
    def for_classes(cls, labels: Path | None, classes: LabelScale) -> "LabelOptions":
        """Return the default options for labels that are the names or numbers of `classes`."""
        return cls(labels, TableOptions(scale=GradeScale(classes=classes)))


class TableMatch(NamedTuple):
    """A row that describes an image, and its table."""

    table: LabelTable
    row: LabelRow


@dataclass
class Subset:
    """The images that one directory's tables describe, or that no table describes.

    Attributes:
        directory: The directory, below which names are evidence.
        root: The directory of the whole data set, which is the parent if `directory` is one split.
        source_root: The same for the source that the user passed.
        images: Photographs and masks.
        grade_tables: The tables that give grades to some of the images.
    """

    directory: Path
    root: Path
    source_root: Path
    images: list[Path]
    grade_tables: list[LabelTable]


class Provenance(NamedTuple):
    """Descriptions of the evidence for one photograph's grade, patient and split."""

    grade: str | None
    patient: str | None
    split: str | None


class Resolution(NamedTuple):
    """A photograph's record, its provenance, and the directory whose official splits it shares."""

    record: SourceRecord
    provenance: Provenance
    split_root: Path


class SubsetResolver:
    """Resolves the photographs of one `subset`.

    Attributes:
        skipped: Mask files that no photograph uses, with the reason.
        labels: How often each label occurs, by a description of its column or directories.
    """

    def __init__(
        self, subset: Subset, matches: dict[Path, list[TableMatch]], options: LabelOptions
    ) -> None:
        self.subset, self.matches, self.options = subset, matches, options
        self.skipped: dict[Path, Rejection] = {}
        self.labels: dict[str, Counter[str]] = defaultdict(Counter)
        self.pairing = self._pair_masks()
        self.photographs = [image for image in subset.images if image not in self.pairing.masks]
        table_paths = [table.path for table in subset.grade_tables]
        self.dataset = identify_dataset(subset.root, self.photographs, table_paths)
        self.scale = options.table.scale
        if self.dataset and self.dataset.grades and self.scale == ICDR_SCALE:
            self.scale = GradeScale.parse(self.dataset.grades)

    def resolve(self) -> list[Resolution]:
        """Return the resolution of every photograph.

        Raises:
            UserError: A label is invalid, or two sources of a grade disagree.
        """
        declared_patients = self._find_declared_patients()
        named_patients = infer_patients_from_names(self.photographs)
        known_patients = named_patients | {i: p.value for i, p in declared_patients.items()}
        directory_grades = self._find_directory_grades(known_patients)
        for table in self.subset.grade_tables:
            self._check_table(table, has_grade_directories=bool(directory_grades))
        grade_depths = {image: found.depth for image, found in directory_grades.items()}
        patients = _merge_patients(
            declared_patients,
            infer_patients(self.subset.directory, self.photographs, named_patients, grade_depths),
        )
        original_names = infer_original_names(self.photographs)
        resolutions = [
            self._resolve_photograph(
                image, directory_grades.get(image), patients.get(image), original_names.get(image)
            )
            for image in self.photographs
        ]
        if self.pairing.masks and not self.labels:
            resolutions = [_rename_rejection(item, "no_grade", "no_mask") for item in resolutions]
        return _assign_vessel_dataset_origins(resolutions)

    def _resolve_photograph(
        self,
        image: Path,
        directory_grade: DirectoryGrade | None,
        patient: PatientId | None,
        original_name: str | None,
    ) -> Resolution:
        grades, grade_evidence = self._resolve_grade(image, directory_grade)
        splits, split_evidence = self._resolve_split(image)
        vessels, lesions = self.pairing.vessels.get(image), self.pairing.lesions.get(image, ())
        grade, rejection_reason = next(iter(grades)), None
        if len(grades) > 1 or len(splits) > 1:
            grade, rejection_reason = None, "conflicting_labels"
        elif grade is None and not vessels and not lesions:
            rejection_reason = "no_grade"
        record = SourceRecord(
            image,
            self.subset.root if self.dataset else self.subset.source_root,
            grade,
            patient.value if patient else None,
            min(splits, default=None),
            rejection_reason,
            vessels,
            lesions,
            self.dataset.name if self.dataset else None,
            original_name,
        )
        provenance = Provenance(
            None if grade is None else grade_evidence,
            patient.evidence if patient else None,
            split_evidence,
        )
        return Resolution(record, provenance, self.subset.root)

    def _resolve_grade(
        self, image: Path, directory: DirectoryGrade | None
    ) -> tuple[set[int | None], str]:
        """Return the grades that the evidence gives, of which one table may give several."""
        matches = [match for match in self.matches.get(image, ()) if match.table.grade_column]
        if not matches:
            if directory:
                self.labels[_DIRECTORY_NAMES][directory.name] += 1
            return {directory.grade if directory else None}, _DIRECTORY_NAMES
        # A blank cell only says that its own table lacks the grade.
        matches = [match for match in matches if match.row.label] or matches
        (table, row), *others = matches
        grade = self.scale.get_grade(row.label)
        claim = f"{image} has the label {row.label!r} in line {row.line_number} of {table.path}"
        if directory and grade not in (None, directory.grade):
            raise UserError(
                f"{claim}, but it is in the directory {directory.name!r}; select one with "
                "`prepare --grades-from tables` or `--grades-from directories`."
            )
        for other in others:
            if other.table.path != table.path and self.scale.get_grade(other.row.label) != grade:
                raise UserError(
                    f"{claim}, but {other.row.label!r} in line {other.row.line_number} of "
                    f"{other.table.path}; select one table with `prepare --labels`."
                )
        return {self.scale.get_grade(match.row.label) for match in matches}, table.grade_evidence

    def _resolve_split(self, image: Path) -> tuple[set[str], str | None]:
        """Return the splits that tables give. Directory names count once all images are known."""
        splits = {}
        for table, row in self.matches.get(image, ()):
            if split := row.split or _get_held_out_split(table):
                splits[split] = table.name
        return set(splits), next(iter(splits.values()), None)

    def _find_declared_patients(self) -> dict[Path, PatientId]:
        by_pattern, by_table, by_tag = {}, {}, {}
        pattern = self.options.patient_pattern
        with track_progress("Reading patient ids") as update_progress:
            for count, image in enumerate(self.photographs, 1):
                if pattern and (patient := match_patient_pattern(pattern, self.subset.root, image)):
                    by_pattern[image] = patient
                for table, row in reversed(self.matches.get(image, ())):
                    if row.patient:
                        by_table[image] = PatientId(row.patient, table.patient_evidence)
                if (tag := read_dicom_patient(image)) and (value := parse_patient_id(tag)):
                    by_tag[image] = PatientId(value, "DICOM PatientID")
                update_progress(count, len(self.photographs))
        return _merge_patients(by_pattern, _merge_patients(by_table, by_tag))

    def _find_directory_grades(self, patients: dict[Path, str]) -> dict[Path, DirectoryGrade]:
        selection = self.options.grades_from
        if selection == "tables" or self.options.labels:
            return {}
        depth = selection - 1 if isinstance(selection, int) else None
        directories = GradeDirectories(
            self.subset.directory, self.photographs, self.scale, patients, depth
        )
        has_tables = bool(self.subset.grade_tables)
        grades = directories.find_grades(self.photographs, only_certain=has_tables)
        headers = (header for table in self.subset.grade_tables for header in table.headers)
        if any(re.search(r"(?i)fold(?!er)", header) for header in headers):
            grades = {image: found for image, found in grades.items() if not found.name.isdigit()}
        annotated_count = len(self.pairing.vessels.keys() | self.pairing.lesions.keys())
        try:
            if not has_tables:
                directories.check_ungraded(grades, self.photographs)
        except UserError:
            if annotated_count < len(self.photographs) / 2:
                raise
            return {}  # Pairs are also sorted by case number or by disease.
        return grades

    def _check_table(self, table: LabelTable, has_grade_directories: bool) -> None:
        """Check every label, since one outside the scale puts all the others in doubt."""
        if table.error:
            raise UserError(table.error)
        labels = Counter(row.label for row in table.rows)
        if invalid := {label for label in labels if not self.scale.is_valid(label)}:
            row = next(row for row in table.rows if row.label in invalid)
            remedy = (
                f"use 0 to {self.scale.classes.max_grade}, leave it empty to skip the image, or "
            )
            remedy += self.scale.remedy
            if self.scale.labels:
                remedy = "it is not in --grades, so the sources may differ in scale; correct either"
            if has_grade_directories:
                remedy += "; `--grades-from directories` ignores the table's grades"
            raise UserError(
                f"Line {row.line_number} of {table.path} has the grade {row.label!r}; {remedy}."
            )
        self.labels[table.grade_column or ""] += labels

    def _pair_masks(self) -> MaskPairing:
        images = self.subset.images
        graded = {i for i in images if any(m.table.grade_column for m in self.matches.get(i, ()))}
        pairing = pair_masks(self.subset.directory, images, graded)
        if pairing.vessels and self.options.decode_masks and not has_vessel_trees(pairing.vessels):
            paths = [annotation.vessel_path for annotation in pairing.vessels.values()]
            log_info(f"Skipping {len(paths):,} masks that show no vessel tree, such as {paths[0]}")
            rejection = Rejection("not_vessels", "masks of its kind show no vessel tree")
            self.skipped |= dict.fromkeys(paths, rejection)
            pairing.vessels = {}
        used = {path for annotation in pairing.vessels.values() for path in annotation}
        used |= {path for annotation in pairing.lesions.values() for _, path in annotation}
        unused = Rejection("unused_mask", "it shows another structure, or is a later observer's")
        self.skipped |= dict.fromkeys(pairing.unpaired, Rejection("unpaired_mask"))
        self.skipped |= dict.fromkeys(pairing.masks - used - self.skipped.keys(), unused)
        return pairing


def resolve_official_splits(resolutions: Sequence[Resolution]) -> list[Resolution]:
    """Apply split directories, where tables or directories hold some images out of training.

    Kaggle keeps every labelled image in a directory named `train`, which is no official split.

    Raises:
        UserError: A usable photograph is outside the split directories of its data set.
    """
    splits = [
        item.record.split or get_directory_split(item.split_root, item.record.path)
        for item in resolutions
    ]
    divided_roots, roots_with_train_directory = set(), set()
    for (record, _, root), split in zip(resolutions, splits, strict=True):
        if not record.rejection_reason and (record.split or split not in (None, "train")):
            divided_roots.add(root)
        if split == "train" and not record.split:
            roots_with_train_directory.add(root)
    results = []
    for (record, provenance, root), split in zip(resolutions, splits, strict=True):
        if root in divided_roots and not record.split:
            if not split and not record.rejection_reason and root in roots_with_train_directory:
                raise UserError(
                    f"{record.path} is outside the training, validation and test directories of "
                    "its data set; move it into one, or out of the source."
                )
            record = replace(record, split=split or "train")
            provenance = provenance._replace(split=_DIRECTORY_NAMES if split else "not held out")
        results.append(Resolution(record, provenance, root))
    return results


def _get_held_out_split(table: LabelTable) -> str | None:
    """Return the split that a table's file name gives to its rows, other than training."""
    split = parse_split(table.path.stem)
    if split in (None, "train") or not (table.grade_column or len(table.headers) == 1):
        return None
    # Cross-validation holds every image out in one of its folds.
    return None if "fold" in split_words(f"{table.path.parent.name} {table.path.stem}") else split


def _merge_patients(
    preferred: dict[Path, PatientId], fallback: dict[Path, PatientId]
) -> dict[Path, PatientId]:
    """Add `fallback` ids, translated where they correspond to exactly one `preferred` id."""
    translations = defaultdict(set)
    for image in preferred.keys() & fallback.keys():
        translations[fallback[image].value].add(preferred[image].value)
    patients = dict(preferred)
    for image, (value, evidence) in fallback.items():
        if image not in patients:
            values = translations.get(value, ())
            patients[image] = PatientId(min(values) if len(values) == 1 else value, evidence)
    return patients


def _rename_rejection(item: Resolution, reason: str, new_reason: str) -> Resolution:
    if item.record.rejection_reason != reason:
        return item
    return item._replace(record=replace(item.record, rejection_reason=new_reason))


def _assign_vessel_dataset_origins(resolutions: list[Resolution]) -> list[Resolution]:
    """Give each public set of vessel pairs a separate origin and its customary split."""
    members = {}
    paths_by_dataset: dict[str, list[Path]] = defaultdict(list)
    for index, (record, _, _) in enumerate(resolutions):
        mask = record.vessel_annotation
        if mask and (member := identify_vessel_pair(record.path, mask.vessel_path)):
            members[index] = member
            paths_by_dataset[member.dataset] += record.path, mask.vessel_path
    origins = {
        name: get_dataset_root(Path(os.path.commonpath(paths)))
        for name, paths in paths_by_dataset.items()
    }
    for index, member in members.items():
        record, provenance, _ = resolutions[index]
        origin, split, evidence = origins[member.dataset], record.split, provenance.split
        if not split:
            split = get_directory_split(origin, record.path)
            evidence = _DIRECTORY_NAMES if split else f"the customary split of {member.dataset}"
        record = replace(
            record, origin=origin, public_dataset=member.dataset, split=split or member.split
        )
        resolutions[index] = Resolution(record, provenance._replace(split=evidence), origin)
    return resolutions
