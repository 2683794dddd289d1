"""`prepare`: photographs to cropped, validated, deduplicated shards, split by patient."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from ..datasets.prepared import PreparedDataset
from ..ingest.attribution import describe_sources, load_terms, save_terms
from ..ingest.dataset_import import DataSource, LabelSource, resolve_label_table
from ..ingest.discovery import ProvenanceCounts
from ..ingest.grade_scales import GradeLabels, GradeScale, parse_classes
from ..ingest.label_tables import TableOptions
from ..ingest.lookup import resolve_source_directories
from ..ingest.patient_ids import compile_patient_pattern
from ..ingest.pipeline import PreparationPlan, Resolutions, plan_preparation, run_preparation
from ..ingest.preprocessing import VALID_RESOLUTIONS
from ..ingest.quality import DEFAULT_MIN_QUALITY
from ..ingest.records import SourceRecord
from ..ingest.resolution import GradesFrom, LabelOptions
from ..runtime.errors import UserError
from ..runtime.paths import PathLike
from ..storage.shards import SPLITS
from ..storage.workspace import Workspace


class PrepareResult(TypedDict):
    """The result of `prepare`. After a dry run, the counts precede all checks of pixels.

    Attributes:
        path: The prepared data, or None after a dry run.
        kept: The number of photographs that are kept.
        rejected: The number of files in `rejected.csv`.
        rejections: That number by reason.
        classes: The class names, in grade order.
        counts: The number of photographs of each grade, by split. A dry run lists those without an
            official split under "automatic".
        sources: The name, terms, credit and kept count of each source.
        provenance: Where the grades, patients and splits came from.
        ungraded: The number of photographs without a grade by split, if there are masks.
        pairs: The number of photographs with a vessel mask by split, if there are any.
        lesion_masks: The same for lesion masks.
    """

    path: str | None
    kept: int
    rejected: int
    rejections: dict[str, int]
    classes: list[str]
    counts: dict[str, list[int]]
    sources: list[dict[str, str | int]]
    provenance: ProvenanceCounts
    ungraded: NotRequired[dict[str, int]]
    pairs: NotRequired[dict[str, int]]
    lesion_masks: NotRequired[dict[str, int]]


def prepare(
    *sources: DataSource,
    labels: LabelSource | None = None,
    grade_column: str | None = None,
    classes: str | Sequence[str] | None = None,
    grades: GradeLabels | None = None,
    grades_from: str | int | None = None,
    patient_column: str | None = None,
    patient_pattern: str | None = None,
    eyeq: PathLike | Sequence[PathLike] = (),
    size: int | None = None,
    min_quality: float | None = None,
    terms: str | None = None,
    dry_run: bool = False,
    out: PathLike | None = None,
    workspace: PathLike | None = None,
) -> PrepareResult:
    """Crop, validate, deduplicate and split photographs that have grades, masks or both.

    Args:
        sources: Directories of photographs or of Parquet or WebDataset shards, Hub dataset ids, or
            `datasets.Dataset` and `DatasetDict` objects.
        labels: A table file or DataFrame of grades, instead of those that `sources` contain.
        grade_column: The grade column's header, or its number from 1 in a table without a header.
        classes: 2 to 10 class names from least to most severe, such as "healthy,referable". Labels
            are those names or their indices. By default the five ICDR grades.
        grades: The labels of each class, such as "1,2,3,4+5,6+7", or "0+1,2+3+4" for two classes.
        grades_from: "tables", "directories" or a directory depth from 1, if they disagree.
        patient_column: The patient column's header, or its number.
        patient_pattern: A regular expression whose first group is the patient in an image's path.
        eyeq: EyeQ quality tables. Only the photographs that they rate Good are kept.
        size: The width and height in pixels. By default 256, or 512 with masks.
        min_quality: The lowest quality score to keep, from 0 up to 1. By default 0.2.
        terms: The licence or terms of your photographs. The workspace remembers them for `sources`.
        dry_run: Whether to report the metadata without decoding images or writing an output.
        out: The output directory. By default a new one in the workspace.
        workspace: The workspace directory.

    Raises:
        UserError: An option is invalid, or the labels are missing, invalid or ambiguous.
    """
    min_quality = DEFAULT_MIN_QUALITY if min_quality is None else min_quality
    _check_arguments(sources, size, min_quality)
    output_workspace = Workspace(workspace)
    label_table = resolve_label_table(output_workspace, labels)
    options = LabelOptions(
        label_table,
        TableOptions(
            grade_column, patient_column, GradeScale.parse(grades, parse_classes(classes))
        ),
        _parse_grades_from(grades_from, label_table),
        compile_patient_pattern(patient_pattern) if patient_pattern else None,
        decode_masks=not dry_run,
    )
    directories = resolve_source_directories(output_workspace, sources)
    eyeq_tables = [eyeq] if isinstance(eyeq, str | os.PathLike) else eyeq
    plan = plan_preparation(
        directories,
        options,
        size or Resolutions(),
        dict.fromkeys(directories, terms) if terms else load_terms(output_workspace, directories),
        min_quality,
        [Path(table).expanduser() for table in eyeq_tables],
    )
    if dry_run:
        return _summarize_plan(plan)
    dataset = run_preparation(plan, output_workspace, out)
    if terms:
        save_terms(output_workspace, plan.terms)
    output_workspace.set_latest("data", dataset.path)
    return _summarize_dataset(dataset, plan.discovery.provenance)


def _check_arguments(sources: Sequence[DataSource], size: int | None, min_quality: float) -> None:
    if not sources:
        raise UserError("There is nothing to prepare; pass at least one directory of photographs.")
    if size is not None and size not in VALID_RESOLUTIONS:
        lowest, highest = VALID_RESOLUTIONS[0], VALID_RESOLUTIONS[-1]
        raise UserError(f"--size must be between {lowest} and {highest}, got {size}.")
    if not 0 <= min_quality < 1:
        raise UserError(f"--min-quality must be at least 0 and below 1, got {min_quality}.")


def _parse_grades_from(value: str | int | None, labels: PathLike | None) -> GradesFrom | None:
    if value is None or value == "tables":
        return None if value is None else "tables"
    if labels:
        raise UserError(f"--grades-from {value} would ignore --labels {labels}; drop one of them.")
    if value == "directories":
        return "directories"
    if not (str(value).isdecimal() and int(value) > 0):
        raise UserError(
            f"--grades-from must be tables, directories or a directory depth from 1, got {value!r}."
        )
    return int(value)


def _summarize_dataset(dataset: PreparedDataset, provenance: ProvenanceCounts) -> PrepareResult:
    manifest = dataset.manifest
    result = PrepareResult(
        path=str(dataset.path),
        kept=manifest.kept,
        rejected=manifest.rejected,
        rejections=manifest.rejections,
        classes=list(manifest.classes),
        counts=manifest.counts,
        sources=[source.model_dump() for source in manifest.sources],
        provenance=provenance,
    )
    if manifest.ungraded is not None:
        result["ungraded"] = manifest.ungraded
    if manifest.pairs is not None:
        result["pairs"] = manifest.pairs
    if manifest.lesion_masks is not None:
        result["lesion_masks"] = manifest.lesion_masks
    return result


def _summarize_plan(plan: PreparationPlan) -> PrepareResult:
    records = plan.discovery.records
    usable = [record for record in records if not record.rejection_reason]
    rejections = Counter(record.rejection_reason for record in records if record.rejection_reason)
    rejections.update(rejection.reason for rejection in plan.discovery.skipped.values())
    by_split = {
        split or "automatic": members
        for split in (*SPLITS, None)
        if (members := [record for record in usable if record.split == split])
    }
    result = PrepareResult(
        path=None,
        kept=len(usable),
        rejected=rejections.total(),
        rejections=dict(rejections),
        classes=list(plan.classes),
        counts={
            split: [
                sum(record.grade == grade for record in members) for grade in plan.classes.grades
            ]
            for split, members in by_split.items()
        },
        sources=[credit.model_dump() for credit in describe_sources(usable, plan.terms).values()],
        provenance=plan.discovery.provenance,
    )

    def count_by_split(predicate: Callable[[SourceRecord], object]) -> dict[str, int]:
        return {s: sum(bool(predicate(r)) for r in members) for s, members in by_split.items()}

    if any(record.mask_paths for record in usable):
        result["ungraded"] = count_by_split(lambda record: record.grade is None)
    if any(record.vessel_annotation for record in usable):
        result["pairs"] = count_by_split(lambda record: record.vessel_annotation)
    if any(record.lesion_annotation for record in usable):
        result["lesion_masks"] = count_by_split(lambda record: record.lesion_annotation)
    return result
